"""Models: architectures to train here, and loaders of trained ones."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, extra, hookimpl


@hookimpl
def register_models() -> Iterator[Ref]:
    yield Ref("mlp", f"{__name__}.small:MLP", "Fully connected layers")
    yield Ref("cnn", f"{__name__}.small:CNN", "Two convolutions and a hidden layer")
    yield Ref("preact-resnet", f"{__name__}.resnets:PreActResNet", "Depth 18, 34 or 50")
    yield Ref("wide-resnet", f"{__name__}.resnets:WideResNet", "WRN-depth-width")
    yield Ref("resnet20", f"{__name__}.resnet20:ResNet20", "Published for CIFAR-10", heavy=True)
    yield Ref("factory", f"{__name__}.factory:Factory", 'Your own, as "module:factory"')
    target, needs = f"{__name__}.onnx_file:ONNXFile", ("onnx", "onnxruntime")
    yield Ref("onnx", target, "An ONNX file, run by ONNX Runtime", needs, extra("onnx"))
    yield Ref("pt2", f"{__name__}.pt2_file:PT2File", "A file that torch.export.save wrote")
    summary = "Another plugin's model, with mean, std, scores or labels"
    yield Ref("with-conventions", f"{__name__}.published:WithConventions", summary)
    yield Ref(
        "huggingface",
        f"{__name__}.huggingface:HuggingFace",
        "A Hugging Face image classifier",
        needs=("transformers",),
        install=extra("text"),
    )
    target, summary = f"{__name__}.language:LanguageModel", "A Hugging Face text classifier"
    yield Ref("huggingface-text", target, summary, ("transformers",), extra("text"))
    yield Ref("timm", f"{__name__}.timm:Timm", "Any timm model", ("timm",), extra("timm"))
