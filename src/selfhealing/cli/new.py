"""`selfhealing new`."""

from pathlib import Path
from typing import Annotated

import typer

from selfhealing._internal.registry.lookup import plugin_kind
from selfhealing.scaffold import write_package


def new(
    kind: Annotated[str, typer.Argument(help="A kind of plugin, such as attack.")],
    name: Annotated[str, typer.Argument(help="The name that experiments will use.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: selfhealing-NAME.")
    ] = None,
) -> None:
    """Write an installable package with a working plugin and its test."""
    folder = write_package(plugin_kind(kind), name, out)
    typer.echo(f"Wrote {folder}. Next:\n  pip install -e '{folder}[test]'\n  pytest {folder}")
