"""The robustness kind: the sections of its report."""

from collections.abc import Iterator, Sequence

from selfhealing.harness.core.storage import under
from selfhealing.harness.evaluation.result import SETS_NOTE
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.robustness import figures, stored
from selfhealing.harness.robustness.breakdowns import breakdowns
from selfhealing.harness.robustness.experiment import (
    UNDEFENDED,
    Robustness,
)
from selfhealing.harness.robustness.figures import Row
from selfhealing.harness.robustness.gallery import gallery
from selfhealing.harness.robustness.headline import has_defences, table, title, who, with_threat
from selfhealing.harness.robustness.outputs import EXAMPLES, RECOVERED
from selfhealing.harness.robustness.passages import passage
from selfhealing.harness.robustness.recoveries import recovery_figure
from selfhealing.harness.robustness.run import run_robustness
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import Kind
from selfhealing.harness.runs.pages.parts import Picture, Section, Table
from selfhealing.harness.runs.pages.plots import picture

_MOST_GALLERIES, _MOST_PANELS = 6, 12
_CLEAN = "Clean is accuracy on unperturbed inputs."
_MEANING = (
    f"{_CLEAN} Oblivious is accuracy on examples made against the undefended model. Robust is the "
    "share of samples that survive every attack, those that know the defence included."
)
_UNDEFENDED_MEANING = f"{_CLEAN} Robust is the share of samples that survive every attack."
_BOTH_COPIES = "counts the samples that are right on a corrupted copy as well"
_OVER_SETS = "Over corrupted sets it is the mean plain accuracy."


def _meaning(rows: Sequence[Row], defended: bool) -> tuple[str, str]:
    """Return the title of the first section, and the text that says what its numbers are."""
    if figures.without_threat(rows):
        return rows[0]["measure"].capitalize(), "The data was scored as it is, with no threat."
    sets = [_OVER_SETS] if any("sets" in row for row in rows) else []
    if figures.without_attacker(rows):
        drawn = not all("sets" in row for row in rows)
        text = [f"The second figure {_BOTH_COPIES}.", *sets] if drawn else [SETS_NOTE]
        return "Clean and corrupted inputs", " ".join([_CLEAN, *text])
    text = [_MEANING if defended else _UNDEFENDED_MEANING]
    if any(row["corrupted"] for row in rows):
        text += [f"A corruption has no attacker, and there robust {_BOTH_COPIES}.", *sets]
    return "The three numbers" if defended else "Clean and robust accuracy", " ".join(text)


def sections(runs: Sequence[StoredRun]) -> list[Section]:
    defended = any(has_defences(run.results["rows"]) for run in runs)
    rows = [
        {**row, "name": f"{run.name}: " * (len(runs) > 1) + who(row, defended)}
        for run in runs
        for row in stored.rows_of(run)
    ]
    bars = picture(
        figures.three_numbers(rows), f"Bars show {rows[0]['measure']}, and lines its 95% interval."
    )
    found = [Section(*_meaning(rows, defended), pictures=[bars])]
    found += breakdowns(rows, lambda row: with_threat(row["name"], row))
    if recovered := [figure for run in runs for figure in _recoveries(run, len(runs) > 1)]:
        text = (
            "Pictures that the undefended model gets wrong and the healed one right, with each "
            "answer above. Below are the corrections that acted, with how far each moved a pixel."
        )
        found.append(Section("Corrections", text, pictures=recovered))
    if galleries := [each for run in runs for each in _galleries(run, len(runs) > 1)]:
        text = (
            "Inputs that the model got right and then wrong, with its answers above them. The "
            "change is magnified, and grey is none."
        )
        found.append(Section("Failures", text, pictures=galleries))
    attacked = [row for row in rows if row.get("texts")][:_MOST_GALLERIES]
    if passages := [passage(each, title(row)) for row in attacked for each in row["texts"]]:
        text = "Texts that fooled the healed model. Removed words are struck out."
        found.append(Section("Changed words", text, passages=passages))
    found += _overviews(rows)
    if curved := [row for row in rows if "curve" in row]:
        caption = "From the least perturbation found per sample. The dotted line is the threat's."
        found.append(
            Section("Accuracy against budget", pictures=[picture(figures.curves(curved), caption)])
        )
    if healed := [row for row in rows if "layers" in row]:
        caption = "The distance from the clean state after each site, over that state's norm."
        found.append(
            Section(
                "Error by layer",
                tables=_predictions(healed),
                pictures=[picture(figures.layer_errors(healed[:_MOST_PANELS]), caption)],
            )
        )
    if fits := {row["name"]: row["fit"] for row in rows if "fit" in row}:
        cells = [
            [
                name,
                "; ".join(fit["sites"]),
                f"{fit['share']:.3%}" if "share" in fit else "set by options",
            ]
            for name, fit in fits.items()
        ]
        found.append(
            Section("Embeddings", tables=[Table(["defence", "sites", "share kept"], cells)])
        )
    return found


def _predictions(rows: Sequence[Row]) -> list[Table]:
    cells = []
    for row in (row for row in rows if "predicted" in row["layers"]):
        predicted, measured = (row["layers"][key][-1] for key in ("predicted", "oblivious"))
        figures = (f"{each:.3f}" for each in (predicted, measured, abs(predicted - measured)))
        cells.append([title(row), *figures])
    return [Table(["at the last site", "predicted", "measured", "gap"], cells)] if cells else []


def _overviews(rows: Sequence[Row]) -> Iterator[Section]:
    threatened = [row for row in rows if row["threat"]]
    if (
        has_defences(rows)
        and len({threat_name(row["threat"]) for row in threatened}) > 1
        and len({row["name"] for row in rows}) <= 8
    ):
        caption = "Clean accuracy, and accuracy under each threat."
        radar = picture(figures.radar(threatened), caption)
        yield Section("All threats at once", pictures=[radar])
    swept = {(key, type(value)) for row in rows for key, value in row.get("sweep", {}).items()}
    if len({key for key, _ in swept}) == 1 and all(kind in (int, float) for _, kind in swept):
        along = [row for row in rows if "sweep" in row]
        caption = "The figures along the sweep. Dashed lines are the undefended model's."
        yield Section("Sweep", pictures=[picture(figures.sweep(along), caption)])


def _galleries(run: StoredRun, named: bool) -> Iterator[Picture]:
    record, rows = run.record(EXAMPLES), stored.rows_of(run)
    drawn = [each for each in record.notes if rows[int(each)]["defence"] != UNDEFENDED]
    for index in (drawn or list(record.notes))[:_MOST_GALLERIES]:
        if found := under(f"{index}/", record.tensors):
            name = f"{run.name}: " * named + title(rows[int(index)], has_defences(rows))
            yield picture(gallery(found, **record.notes[index]), name)


def _recoveries(run: StoredRun, named: bool) -> Iterator[Picture]:
    if not (run.folder / RECOVERED).exists():
        return
    record, rows = run.record(RECOVERED), stored.rows_of(run)
    for index in list(record.notes)[:_MOST_GALLERIES]:
        tensors = under(f"{index}/", record.tensors)
        right, tried = tensors["counts"].tolist()
        name = f"{run.name}: " * named + title(rows[int(index)], True)
        caption = f"{name}. Of {tried} failures that were tried, {right} recovered."
        yield picture(recovery_figure(tensors, **record.notes[index]), caption)


KIND = Kind(
    lambda given: Robustness,
    run_robustness,
    table,
    sections,
    stored.describe,
    stored.outcomes,
    stored.scores,
)
