"""Registers the faults of a pipeline that a monitor can name."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_causes() -> Iterator[Ref]:
    pictures, tables = f"{__name__}.pictures", f"{__name__}.tables"
    yield Ref("channel-order", f"{pictures}:ChannelOrder", "Swapped channels, such as BGR for RGB")
    yield Ref("orientation", f"{pictures}:Orientation", "A flip, a quarter turn or a half turn")
    yield Ref("inversion", f"{pictures}:Inversion", "A negative picture")
    yield Ref("value-range", f"{pictures}:ValueRange", "0..255 for 0..1, or the reverse")
    summary = "Normalisation that is applied twice or not at all"
    yield Ref("normalisation", f"{pictures}:Normalisation", summary)
    yield Ref("gamma", f"{pictures}:Gamma", "Another gamma, such as linear light for sRGB")
    yield Ref("swapped-columns", f"{tables}:SwappedColumns", "Two columns that changed places")
    yield Ref("unit", f"{tables}:Unit", "A column in another unit")
    yield Ref("dead-columns", f"{tables}:DeadColumns", "Columns that are stuck or missing")
