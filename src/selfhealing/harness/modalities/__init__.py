"""The built-in modalities. They drive healed models and other plugins, so they live here."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, extra, hookimpl


@hookimpl
def register_modalities() -> Iterator[Ref]:
    yield Ref("tensors", f"{__name__}.tensors.modality:Tensors", "Images, signals and table rows")
    summary = "Texts and pairs of texts"
    target = f"{__name__}.text.modality:TextModality"
    yield Ref("texts", target, summary, ("transformers",), extra("text"))
