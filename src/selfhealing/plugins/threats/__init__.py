"""Threats other than a norm ball, which is what a threat without a name means."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, extra, hookimpl


@hookimpl
def register_threats() -> Iterator[Ref]:
    summary = "A square of any content, at any place"
    yield Ref("patch", f"{__name__}.patch:Patch", summary, example={"size": 2})
    summary = "Limits on a table's columns, by name"
    yield Ref("columns", f"{__name__}.column_limits:Columns", summary, heavy=True)
    summary = "Corrupted copies of the test set, as in CIFAR-10-C or ImageNet-C"
    yield Ref("corrupted-sets", f"{__name__}.corrupted:CorruptedSets", summary, heavy=True)
    yield Ref(
        "common-corruptions",
        f"{__name__}.common_corruptions:CommonCorruptions",
        "15 kinds at 5 severities",
        needs=("imagecorruptions",),
        install=extra("corruptions"),
        heavy=True,
    )
