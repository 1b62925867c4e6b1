"""The robustness kind: its table and the sections of its report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from selfhealing.harness.core.stats import Share
from selfhealing.harness.core.storage import under
from selfhealing.harness.evaluation.result import EXTRAS, SETS_NOTE
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.kinds.robustness import figures
from selfhealing.harness.kinds.robustness.breakdowns import breakdowns
from selfhealing.harness.kinds.robustness.experiment import (
    UNDEFENDED,
    Robustness,
)
from selfhealing.harness.kinds.robustness.figures import NUMBERS, Row
from selfhealing.harness.kinds.robustness.gallery import gallery
from selfhealing.harness.kinds.robustness.outputs import EXAMPLES, hurt
from selfhealing.harness.kinds.robustness.passages import passage
from selfhealing.harness.kinds.robustness.run import run_robustness
from selfhealing.harness.report.parts import Picture, Section, Table
from selfhealing.harness.report.plots import picture
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import Kind, RowSummary

_MOST_GALLERIES, _MOST_PANELS = 6, 12
_CLEAN = "Clean is accuracy on unperturbed inputs."
_MEANING = (
    f"{_CLEAN} Oblivious is accuracy on examples made against the undefended model. Robust is the "
    "share of samples that survive every attack, those that know the defence included."
)
_UNDEFENDED_MEANING = f"{_CLEAN} Robust is the share of samples that survive every attack."
_ABOUT_DEFENCES = ("defence", "oblivious", "overhead")


def _defended(rows: Sequence[Row]) -> bool:
    return any(row["defence"] != UNDEFENDED for row in rows)


def _who(row: Row, defended: bool = True) -> str:
    if not defended:
        return str(row.get("setting", "the model"))
    return f"{row['defence']} ({row['setting']})" if "setting" in row else str(row["defence"])


def _title(row: Row, defended: bool = True) -> str:
    named = [_who(row, defended)] if defended or "setting" in row else []
    return ", ".join([*named, threat_name(row["threat"])])


def _cells(row: Row) -> dict[str, str]:
    setting = "model" if row.get("sweep", {}).keys() == {"model"} else "setting"
    cells = {setting: row.get("setting", ""), "defence": row["defence"]}
    cells["threat"] = threat_name(row["threat"])
    for name in (*NUMBERS, *EXTRAS):
        cells[name.replace("_", " ")] = str(Share(**row[name])) if name in row else ""
    if not row["trusted"]:
        cells["robust"] = f"≤ {row['robust']['value']:.1%}, not trusted"
    cells["planted found"] = str(Share(**row["planted"])) if "planted" in row else ""
    cells["overhead"] = f"{row['overhead']:.2f}×"
    return {**cells, "paper: clean, oblivious": ", ".join(row.get("published", ()))}


def _notes(row: Row) -> Iterator[str]:
    if row["defence"] != UNDEFENDED or not row["trusted"]:
        yield row["verdict"]
    yield from (finding["message"] for finding in row["diagnostics"] if finding["trusted"])
    if row.get("checked") and "union" not in row["threat"]:
        yield row["checked"]
    if "sets" in row:
        yield SETS_NOTE
    if "left_out" in row:
        yield f"{row['left_out']} samples are left out, since their label equals the target."
    if "adversarial" in row:
        yield f"The adversarial inputs are in {row['adversarial']}."


def table(run: StoredRun) -> Table:
    rows = run.results["rows"]
    defended = _defended(rows)
    notes = [f"{_title(row, defended)}: {note}" for row in rows for note in _notes(row)]
    sizes = " or ".join(dict.fromkeys(str(row["clean"]["n"]) for row in rows))
    notes.append(f"Figures are {rows[0]['measure']} on {sizes} test samples, with 95% intervals.")
    cells = [_cells(row) for row in rows]
    columns = [name for name in cells[0] if any(each[name] for each in cells)]
    columns = [name for name in columns if defended or name not in _ABOUT_DEFENCES]
    heading = [f"{key}: {'; '.join(each)}" for key, each in run.results.get("about", {}).items()]
    return Table(columns, [[each[name] for name in columns] for each in cells], notes, heading)


def sections(runs: Sequence[StoredRun]) -> list[Section]:
    defended = any(_defended(run.results["rows"]) for run in runs)
    rows = [
        {**row, "name": f"{run.name}: " * (len(runs) > 1) + _who(row, defended)}
        for run in runs
        for row in run.results["rows"]
    ]
    bars = picture(figures.three_numbers(rows), "Bars show accuracy, and lines its 95% interval.")
    title = "The three numbers" if defended else "Clean and robust accuracy"
    found = [Section(title, _MEANING if defended else _UNDEFENDED_MEANING, pictures=[bars])]
    found += breakdowns(rows, lambda row: f"{row['name']}, {threat_name(row['threat'])}")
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
    if galleries := [each for run in runs for each in _galleries(run, len(runs) > 1)]:
        text = "Above each changed image is the undefended model's answer, in red if it is wrong."
        text += defended * (
            " Below it is the same image after the control at the input, if any, with the healed "
            "model's answer."
        )
        found.append(Section("Examples", text, pictures=galleries))
    attacked = [row for row in rows if row.get("texts")][:_MOST_GALLERIES]
    if passages := [passage(each, _title(row)) for row in attacked for each in row["texts"]]:
        text = "Texts that fooled the healed model. Removed words are struck out."
        found.append(Section("Changed words", text, passages=passages))
    return found


def _predictions(rows: Sequence[Row]) -> list[Table]:
    cells = []
    for row in (row for row in rows if "predicted" in row["layers"]):
        predicted, measured = (row["layers"][key][-1] for key in ("predicted", "oblivious"))
        figures = (f"{each:.3f}" for each in (predicted, measured, abs(predicted - measured)))
        cells.append([_title(row), *figures])
    return [Table(["at the last site", "predicted", "measured", "gap"], cells)] if cells else []


def _overviews(rows: Sequence[Row]) -> Iterator[Section]:
    if (
        _defended(rows)
        and len({threat_name(row["threat"]) for row in rows}) > 1
        and len({row["name"] for row in rows}) <= 8
    ):
        caption = "Clean accuracy, and accuracy under each threat."
        yield Section("All threats at once", pictures=[picture(figures.radar(rows), caption)])
    swept = {(key, type(value)) for row in rows for key, value in row.get("sweep", {}).items()}
    if len({key for key, _ in swept}) == 1 and all(kind in (int, float) for _, kind in swept):
        along = [row for row in rows if "sweep" in row]
        caption = "The three numbers along the sweep. Dashed lines are the undefended model's."
        yield Section("Sweep", pictures=[picture(figures.sweep(along), caption)])


def _galleries(run: StoredRun, named: bool) -> Iterator[Picture]:
    record = run.record(EXAMPLES)
    for index, captions in list(record.notes.items())[:_MOST_GALLERIES]:
        if found := under(f"{index}/", record.tensors):
            title = _title(run.results["rows"][int(index)], _defended(run.results["rows"]))
            yield picture(gallery(found, **captions), f"{run.name}: {title}" if named else title)


def _describe(row: Mapping[str, Any]) -> RowSummary:
    return RowSummary(
        row["defence"],
        row,
        [row.get("setting"), threat_name(row["threat"])],
        row["defence"] == UNDEFENDED,
        row["trusted"],
        hurt(row),
    )


KIND = Kind(
    lambda given: Robustness,
    run_robustness,
    table,
    sections,
    _describe,
)
