"""Data set plugins, and readers of users' files."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_datasets() -> Iterator[Ref]:
    for name, target, summary in (
        ("digits", "digits:Digits", "scikit-learn's 8×8 digits; needs no download"),
        ("mnist-digits", "mnist:MNIST", "28×28 handwritten digits"),
        ("fashion-mnist", "fashion:FashionMNIST", "28×28 grey pictures of clothes"),
        ("cifar10", "cifar:CIFAR10", "32×32 colour pictures in 10 classes"),
        ("cifar100", "cifar:CIFAR100", "32×32 colour pictures in 100 classes"),
        ("tiny-imagenet", "tiny_imagenet:TinyImageNet", "64×64 pictures in 200 classes"),
        ("imagenette", "imagenette:Imagenette", "Photographs of ten of ImageNet's classes"),
        ("voc", "voc:VOC", "PASCAL VOC, with 20 labels per picture"),
        ("arrays", "arrays:Arrays", "Your .npz, .npy or .safetensors file"),
        ("images", "images:Images", "Your pictures, in a folder per class"),
        ("sample-files", "files:Files", "Your .wav recordings or .npy arrays, one for each sample"),
        ("text-files", "files:TextFiles", "Your .txt files, one for each text"),
        ("idx", "idx:IDX", "Your folder of IDX files, as MNIST comes in"),
        ("sst2", "texts.public:SST2", "Film review sentences, negative or positive"),
        ("snli", "texts.public:SNLI", "Pairs of picture captions, for inference"),
        ("mnli", "texts.public:MNLI", "Pairs of sentences from many genres, for inference"),
        ("anli", "texts.public:ANLI", "Three rounds of pairs written to fool models"),
        ("nli-samples", "texts.public:NLISamples", "1,000 pairs each from SNLI and MNLI"),
        ("texts", "texts.own:OwnTexts", "Your CSV, TSV, Excel, Parquet or JSONL file of texts"),
    ):
        yield Ref(name, f"{__name__}.{target}", summary, heavy=name != "digits")
    target, summary = f"{__name__}.texts.own:HubTexts", "Texts from the Hugging Face hub"
    yield Ref("huggingface-texts", target, summary, ("datasets",), "pip install datasets")
