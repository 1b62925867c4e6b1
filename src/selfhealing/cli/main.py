"""The entry point. A user's error is one line; a bug gets its traceback."""

import sys

import typer

from selfhealing.api.errors import AttackError, InputError
from selfhealing.cli import audit, check, experiments, new, plugins, report, run, verify

app = typer.Typer(
    help="Make a trained PyTorch model correct itself, and measure whether that helped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run)
app.command("audit")(audit.audit)
app.command("list")(experiments.list_experiments)
app.command("show")(experiments.show)
app.command("plugins")(plugins.plugins)
app.command("verify")(verify.verify)
app.command("report")(report.report)
app.command("new")(new.new)
app.command("check")(check.check)


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="selfhealing")
    except (InputError, AttackError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
