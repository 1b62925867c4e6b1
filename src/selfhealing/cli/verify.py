"""`selfhealing verify`."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.lookup import installed
from selfhealing.api.errors import InputError
from selfhealing.cli.display import print_table, progress

EXAMPLES = 100


def verify(
    claims: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CLAIM...]",
            help="Names, or a .py file of your own claims, controllers or embeddings. "
            "Default: all claims.",
        ),
    ] = None,
    controllers: Annotated[
        list[str] | None,
        typer.Option("--controller", metavar="NAME", help="Check what any controller must meet."),
    ] = None,
    embeddings: Annotated[
        list[str] | None,
        typer.Option("--embedding", metavar="NAME", help="Check what any embedding must meet."),
    ] = None,
    examples: Annotated[int, typer.Option(metavar="N", help="Cases for each check.")] = EXAMPLES,
    seed: Annotated[int, typer.Option(metavar="N", help="Decides every case.")] = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write DIR/theory.html, with plots.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON alone.")] = False,
) -> None:
    """Check the papers' claims numerically. Exits with 1 if any fails."""
    names, parts = _chosen(claims or [], {"controller": controllers, "embedding": embeddings})
    if examples < 1 or seed < 0:
        raise InputError("--examples must be at least 1, and --seed at least 0")
    if out is not None and out.exists() and not out.is_dir():
        raise InputError(f"--out takes a folder, and {out} is a file")

    from selfhealing.harness.runs.source import toml_value
    from selfhealing.theory import runner, summary
    from selfhealing.theory.control.any_part import AnyController, AnyEmbedding

    checks = [partial(runner.verify, name) for name in names]
    for kind, typed in parts:
        claim = (AnyController if kind == "controller" else AnyEmbedding)(toml_value(typed))
        checks.append(partial(runner.verify_part, kind, typed, claim))
    with redirect_stdout(sys.stderr), progress():  # others' claims may print
        outcomes = [check(examples, seed) for check in track(checks, "Checking claims")]
    if as_json:
        typer.echo(summary.as_json(outcomes))
    else:
        for text in filter(None, map(summary.explanation, outcomes)):
            typer.echo(f"{text}\n")
        print_table(summary.overview(outcomes))
    if out is not None:
        from selfhealing.theory.page import write_report

        with redirect_stdout(sys.stderr):
            write_report(out / "theory.html", outcomes, examples, seed)
        typer.echo(f"Report: {out / 'theory.html'}", err=True)
    if any(each.status == "fails" for each in outcomes):
        raise typer.Exit(1)


def _chosen(
    typed: list[str], asked: Mapping[str, list[str] | None]
) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the claims to check, and the kind and name of each part.

    A file stands for its claims and, unless parts are named, for its controllers and embeddings.
    """
    registry, parts = installed(), [(kind, name) for kind in asked for name in asked[kind] or ()]
    files = [Path(name).expanduser() for name in typed if name.lower().endswith(".py")]
    names, parts_named = [], bool(parts)
    for file in files:
        with redirect_stdout(sys.stderr):
            registry.add_file(file)
        own = [
            (kind, name)
            for kind in ("claim", *asked)
            for name, entry in registry.entries[kind].items()
            if entry.origin == file.name
        ]
        if not own:
            causes = [problem for problem in registry.problems if problem.startswith(file.name)]
            raise InputError(
                causes[0] if causes else f"{file} registers no claim, controller or embedding"
            )
        names += [name for kind, name in own if kind == "claim"]
        parts += [(kind, name) for kind, name in own if kind != "claim" and not parts_named]
    named = (name for name in typed if not name.lower().endswith(".py"))
    names += [registry.find("claim", name).ref.name for name in named]
    for problem in registry.problems:
        typer.echo(f"warning: {problem}", err=True)
    return list(dict.fromkeys(names if names or parts else registry.entries["claim"])), parts
