"""A robustness run's verdicts and its table."""

from collections.abc import Iterator, Mapping, Sequence

from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.core.wording import listed
from selfhealing.harness.evaluation.breakdown import PARTS, judged, weak_spots
from selfhealing.harness.evaluation.figures import EXTRAS, figure_name, judged_stage
from selfhealing.harness.evaluation.result import SETS_NOTE
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.robustness.experiment import UNDEFENDED
from selfhealing.harness.robustness.figures import Row, is_error, number_names, without_attacker
from selfhealing.harness.robustness.heading import applicable
from selfhealing.harness.robustness.stored import rows_of
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.pages.parts import Table

_ABOUT_DEFENCES = ("defence", "oblivious", "overhead")
_MOST_VERDICTS = 3
_OUTCOMES = {
    "No verdict": "No verdict, since an evaluation isn't trusted,",
    "The defence hurt": "The defence hurt",
    "The defence helped": "The defence helped",
    "The defence made no": "The defence made no significant difference",
}


def has_defences(rows: Sequence[Row]) -> bool:
    return any(row["defence"] != UNDEFENDED for row in rows)


def who(row: Row, defended: bool = True) -> str:
    if not defended:
        return str(row.get("setting", "the model"))
    return f"{row['defence']} ({row['setting']})" if "setting" in row else str(row["defence"])


def with_threat(name: str, row: Row) -> str:
    return f"{name}, {threat_name(row['threat'])}" if row["threat"] else name


def title(row: Row, defended: bool = True) -> str:
    if defended or "setting" in row or not row["threat"]:
        return with_threat(who(row, defended), row)
    return threat_name(row["threat"])


def _judged_value(row: Row) -> str:
    return format(judged(row)["value"], ".3g" if is_error(row) else ".1%")


def _cells(row: Row, numbers: Mapping[str, str]) -> dict[str, str]:
    setting = "model" if row.get("sweep", {}).keys() == {"model"} else "setting"
    cells = {setting: row.get("setting", ""), "defence": row["defence"]}
    cells["threat"] = threat_name(row["threat"]) if row["threat"] else ""
    for key, name in {**numbers, **{key: key.replace("_", " ") for key in EXTRAS}}.items():
        cells[name] = str((Interval if is_error(row) else Share)(**row[key])) if key in row else ""
    if not row["trusted"]:
        limit = f"{'≥' if is_error(row) else '≤'} {_judged_value(row)}"
        cells[numbers[judged_stage(row["threat"])]] = f"{limit}, not trusted"
    cells["planted found"] = str(Share(**row["planted"])) if "planted" in row else ""
    cells["overhead"] = f"{row['overhead']:.2f}×"
    return {**cells, "paper: clean, oblivious": ", ".join(row.get("published", ()))}


def _notes(row: Row) -> Iterator[str]:
    yield from (finding["message"] for finding in row["diagnostics"] if finding["trusted"])
    if "sets" in row:
        yield SETS_NOTE
    if "left_out" in row:
        yield f"{row['left_out']} samples are left out, since their label equals the target."
    if "adversarial" in row:
        kind = "corrupted" if row["corrupted"] else "adversarial"
        yield f"The {kind} inputs are in {row['adversarial']}."


def _some(rows: Sequence[Row], defended: bool) -> str:
    """Several rows by name, with each model or defence named once."""
    threats: dict[str, list[str]] = {}
    for row in rows:
        threats.setdefault(who(row, defended), []).append(threat_name(row["threat"]))
    if len(rows) == 1:
        return title(rows[0], defended)
    return listed([f"{name} ({listed(own, 5)})" for name, own in threats.items()], 4)


def _summary(rows: Sequence[Row], defended: bool) -> Iterator[str]:
    """A few sentences in place of a verdict for each of many rows."""
    for start, words in _OUTCOMES.items():
        if alike := [row for row in rows if row["verdict"].startswith(start)]:
            yield f"{words} in {len(alike)} of {len(rows)} rows: {_some(alike, defended)}."
    trusted = [row for row in rows if row["trusted"]]
    if trusted:
        low, high = (pick(trusted, key=lambda row: judged(row)["value"]) for pick in (min, max))
        ends = (f"{_judged_value(row)} ({title(row, defended)})" for row in (low, high))
        figure = figure_name(low["measure"], without_attacker(trusted), judged_stage(low["threat"]))
        yield f"{figure[0].upper()}{figure[1:]} runs from {' to '.join(ends)}."
        worse = [
            r for r in trusted if any(p.get("worse") for k in PARTS for p in r.get(f"by_{k}", ()))
        ]
        for row in (worse or [low])[:_MOST_VERDICTS]:
            if spots := [each for k in PARTS for each in weak_spots(row.get(f"by_{k}", []), k)]:
                yield f"{title(row, defended)}: {' '.join(spots)}"
        if rest := worse[_MOST_VERDICTS:]:
            yield f"Classes or groups also became significantly worse in {_some(rest, defended)}."


def table(run: StoredRun) -> Table:
    rows = rows_of(run)
    defended = has_defences(rows)
    stated = [r for r in rows if not defended or r["defence"] != UNDEFENDED or not r["trusted"]]
    verdicts = [f"{title(row, defended)}: {row['verdict']}" for row in stated]
    details = [
        f"{title(row, defended)}: {row['checked']}"
        for row in rows
        if row.get("checked") and "union" not in row["threat"]
    ]
    noted: dict[str, list[Row]] = {}
    if len(stated) > _MOST_VERDICTS:
        details, verdicts = verdicts + details, list(_summary(stated, defended))
        for row in (row for row in rows if not row["trusted"]):
            noted.setdefault(row["verdict"], []).append(row)
    for row in rows:
        for note in _notes(row):
            noted.setdefault(note, []).append(row)
    notes = [
        f"{_some(alike, defended)}: {note}"
        for note, own in noted.items()
        for alike in ([own] if len(own) > _MOST_VERDICTS else [[row] for row in own])
    ]
    sizes = " or ".join(dict.fromkeys(str(row["clean"]["n"]) for row in rows))
    notes.append(f"Figures are {rows[0]['measure']} on {sizes} test samples, with 95% intervals.")
    numbers = number_names(rows)
    cells = [_cells(row, numbers) for row in rows]
    columns = [name for name in cells[0] if any(each[name] for each in cells)]
    columns = [name for name in columns if defended or name not in _ABOUT_DEFENCES]
    about = applicable(run.results.get("about", {}), rows)
    heading = [f"{key}: {'; '.join(each)}" for key, each in about.items()]
    shown = [[each[name] for name in columns] for each in cells]
    return Table(columns, shown, notes, heading, verdicts, details)
