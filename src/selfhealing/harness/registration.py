"""The plugins that live in the harness, since they drive healed models and other plugins."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, extra, hookimpl

_HARNESS = "selfhealing.harness"


@hookimpl
def register_modalities() -> Iterator[Ref]:
    yield Ref("tensors", f"{_HARNESS}.tensors.modality:Tensors", "Images, signals and table rows")
    summary = "Texts and pairs of texts"
    target = f"{_HARNESS}.text.modality:TextModality"
    yield Ref("texts", target, summary, ("transformers",), extra("text"))


@hookimpl
def register_methods() -> Iterator[Ref]:
    target = f"{_HARNESS}.text.against_threat:TextThreatMethod"
    summary = "Texts: mends words, corrects states and lets words vote, against an attack"
    yield Ref("text-threat", target, summary, ("transformers",), extra("text"))
    target = f"{_HARNESS}.text.slips.method:TextSlipsMethod"
    summary = "Texts: mends typing errors, lost spaces, letter case and OCR confusions"
    yield Ref("text-slips", target, summary, ("transformers",), extra("text"))


@hookimpl
def register_attacks() -> Iterator[Ref]:
    summary = "Texts: random slips, which no attacker chose"
    yield Ref(
        "slips", f"{_HARNESS}.text.slips.threat:Slips", summary, ("transformers",), extra("text")
    )


@hookimpl
def register_kinds() -> Iterator[Ref]:
    for name, summary in (
        ("robustness", "Heals a model, attacks it, and says whether that helped"),
        ("faults", "Damages a model's weights, and heals it from the original"),
        ("retention", "Compares policies by the users that they keep over time"),
        ("requirements", "Trains a model to meet stated requirements"),
    ):
        yield Ref(name, f"{_HARNESS}.{name}.kind:KIND", summary)
