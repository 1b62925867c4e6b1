"""`selfhealing export`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from selfhealing.api.errors import InputError
from selfhealing.cli.display import Overwrite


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
    overwrite: Overwrite = False,
) -> None:
    """Write a run's healed model as one file that runs without this package."""
    from selfhealing.harness.healing.export import check_format
    from selfhealing.harness.robustness.shipping import healed_of_run
    from selfhealing.harness.runs.ledger import Ledger

    check_format(file := out or folder / "healed.pt2")
    ledger, inside = Ledger.of(folder), file.resolve().parent == folder.resolve()
    ours = inside and file.name in ledger.files
    if file.exists() and not (ours or overwrite):
        raise InputError(f"{file} exists: choose another --out, or add --overwrite")
    name, healed, example = healed_of_run(folder, defence, setting)
    write_export(healed, file, example, ours, overwrite)
    if inside:  # so that it goes with its run, if the folder is used again
        ledger.add(file.name)
    typer.echo(f"Exported {name}: {file}", err=True)


def write_export(healed: Any, file: Path, example: Any, ours: bool, overwrite: bool) -> None:
    """Export to `file`. One that is there is kept under a number if `ours`, and else refused."""
    from selfhealing.harness.core.storage import write_result
    from selfhealing.harness.healing.export import export as export_to

    with TemporaryDirectory() as drafts:
        export_to(healed, draft := Path(drafts, file.name), example)
        write_result(file, draft.read_bytes(), ours, overwrite)
