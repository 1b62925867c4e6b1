"""Embeddings: models of where clean states lie."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_embeddings() -> Iterator[Ref]:
    yield Ref("pca", f"{__name__}.pca:PCA", "The leading principal components, centred")
    yield Ref("tucker", f"{__name__}.tucker:Tucker", "One subspace for channels, one for positions")
