"""The entry point. A user's error is one line; a bug gets its traceback."""

import atexit
import gc
import io
import sys
import warnings
from importlib.metadata import version
from typing import Annotated

import typer

from selfhealing.api.errors import AttackError, InputError
from selfhealing.cli import (
    audit,
    check,
    evaluate,
    experiments,
    export,
    heal,
    monitor,
    new,
    plugins,
    report,
    run,
    save_reference,
    subject,
    verify,
)

_FULL_COLLECTION_EVERY = 100
"""Collections of the middle generation between two full ones. Python's own number is 10."""

app = typer.Typer(
    help="Make a trained PyTorch model correct itself, and measure whether that helped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.command("run")(run.run)
app.command("evaluate", cls=subject.Command)(evaluate.evaluate)
app.command("heal", cls=subject.Command)(heal.heal)
app.command("monitor", cls=subject.Command)(monitor.monitor)
app.command("save-reference", cls=subject.Command)(save_reference.save_reference)
app.command("export")(export.export)
app.command("audit")(audit.audit)
app.command("list")(experiments.list_experiments)
app.command("show")(experiments.show)
app.command("plugins")(plugins.plugins)
app.command("verify")(verify.verify)
app.command("report")(report.report)
app.command("new")(new.new)
app.command("check")(check.check)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"selfhealing {version('selfhealing')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        # Windows gives files and pipes its ANSI code page, which lacks signs that tables use.
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(arguments, prog_name="selfhealing")
    except (InputError, AttackError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)


def in_own_process() -> None:
    """Run `main` as the installed command, which may tune the process's garbage collector.

    Loading torch and SciPy makes a million objects that live to the end. Searching them for
    garbage, while they load and again at the exit, would take a third of a short command's time.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _FULL_COLLECTION_EVERY)
    atexit.register(gc.freeze)
    main()
