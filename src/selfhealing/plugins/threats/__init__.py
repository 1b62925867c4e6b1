"""Threats other than a norm ball, which is what a threat without a name means."""

from collections.abc import Iterator

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_threats() -> Iterator[Ref]:
    summary = "A square of any content, at any place"
    yield Ref("patch", f"{__name__}.patch:Patch", summary, example={"size": 2})
