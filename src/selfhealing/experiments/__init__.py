"""The built-in experiments: each TOML file here, under its file name."""

from collections.abc import Iterator
from pathlib import Path

import tomli

from selfhealing.api.hooks import Ref, hookimpl


@hookimpl
def register_experiments() -> Iterator[Ref]:
    for path in sorted(Path(__file__).parent.glob("*.toml")):
        description = tomli.loads(path.read_text("utf-8"))["description"]
        downloads = path.stem.startswith(("table-4", "nli", "photographs"))  # resources or models
        yield Ref(path.stem, str(path), description, heavy=downloads)
