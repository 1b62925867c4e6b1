"""Registers the plugin. Keep torch out of this file, so that the command starts quickly."""

from collections.abc import Iterator

from selfhealing import Ref, hookimpl


@hookimpl
def register_attacks() -> Iterator[Ref]:
    target = "selfhealing_frank_wolfe.plugin:FrankWolfe"
    yield Ref("frank-wolfe", target, "Steps towards the best corner of the ball")
