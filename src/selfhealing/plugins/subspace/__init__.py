"""The dissertation's method: steering states towards embeddings of clean data."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, extra, hookimpl


@hookimpl
def register_methods() -> Iterator[Ref]:
    summary = "Steers states towards embeddings of clean data"
    yield Ref("subspace", f"{__name__}.method:Subspaces", summary)
    summary = "Texts: PID control towards subspaces of clean tokens"
    target = f"{__name__}.texts:TextSubspaces"
    yield Ref("text-subspace", target, summary, ("transformers",), extra("text"))
