"""The kinds of experiment, and the built-in ones: each TOML file here, under its file name."""

from collections.abc import Iterator
from pathlib import Path

import tomli

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_experiments() -> Iterator[Ref]:
    for path in sorted(Path(__file__).parent.glob("*.toml")):
        description = tomli.loads(path.read_text("utf-8"))["description"]
        downloads = path.stem.startswith(("table-4", "nli"))  # their attacks' resources
        yield Ref(path.stem, str(path), description, heavy=downloads)


@hookimpl
def register_kinds() -> Iterator[Ref]:
    for name, summary in (
        ("robustness", "Heals a model, attacks it, and says whether that helped"),
        ("retention", "Compares policies by the users that they keep over time"),
        ("requirements", "Trains a model to meet stated requirements"),
    ):
        yield Ref(name, f"selfhealing.harness.kinds.{name}.kind:KIND", summary)
