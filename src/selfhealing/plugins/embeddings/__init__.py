"""Embeddings: models of where clean states lie."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_embeddings() -> Iterator[Ref]:
    yield Ref("pca", f"{__name__}.pca:PCA", "The leading principal components, centred")
    yield Ref("tucker", f"{__name__}.tucker:Tucker", "One subspace for channels, one for positions")
    for name, target, summary in (
        ("autoencoder", "autoencoders:Autoencoder", "Two layers, trained on clean states"),
        ("fcn", "autoencoders:FCN", "A fully convolutional autoencoder at the input"),
        ("vgg-fcn", "vgg:VGGFCN", "The dissertation's own FCN, on VGG-16's stages"),
        ("segnet", "autoencoders:SegNet", "SegNet at the input"),
        ("residual", "residual:Residual", "A learned correction, fitted against a threat"),
    ):
        yield Ref(name, f"{__name__}.{target}", summary)
