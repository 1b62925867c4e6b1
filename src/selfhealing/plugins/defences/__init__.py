"""Other people's defences, as baselines for healing."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_defences() -> Iterator[Ref]:
    yield Ref("batch-norm", f"{__name__}.batch_norm:BatchNorm", "Statistics from each test batch")
    yield Ref("tent", f"{__name__}.tent:Tent", "Lowers the entropy of its answers as it runs")
    summary = "Adapts every weight to each picture's random crops"
    yield Ref("memo", f"{__name__}.memo:MEMO", summary, example={"copies": 2})
    yield Ref(
        "fine-tuning",
        f"{__name__}.fine_tuning:FineTuning",
        "Trains every weight, by default under random disturbances",
        example={"trainer": {"epochs": 2}},
    )
    yield Ref(
        "adversarial-fine-tuning",
        f"{__name__}.adversarial:AdversarialFineTuning",
        "Trains every weight on adversarial examples",
        example={"eps": 0.05, "trainer": {"epochs": 1}},
    )
    yield Ref("jpeg", f"{__name__}.jpeg:JPEG", "Compresses each picture before the model sees it")
