"""`selfhealing export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A robustness run's folder.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A .onnx or .pt2 file. The default is RUN/healed.pt2."),
    ] = None,
    defence: Annotated[
        str | None, typer.Option(metavar="NAME", help="The default is the most robust one.")
    ] = None,
    setting: Annotated[
        int | None, typer.Option(metavar="N", help="In a sweep, which setting, from 0.")
    ] = None,
) -> None:
    """Write a run's healed model as one file that runs without this package."""
    from selfhealing.harness.healing import export as exporting
    from selfhealing.harness.kinds.robustness.shipping import healed_of_run

    exporting.check_format(file := out or folder / "healed.pt2")
    name, healed, example = healed_of_run(folder, defence, setting)
    exporting.export(healed, file, example)
    typer.echo(f"Exported {name}: {file}", err=True)
