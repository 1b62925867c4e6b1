"""The robustness kind: its table and the sections of its report."""

from collections.abc import Iterator, Sequence

from selfhealing.harness.evaluation.shards import threat_name
from selfhealing.harness.report.parts import Picture, Section, Table
from selfhealing.harness.report.plots import picture
from selfhealing.harness.robustness import figures
from selfhealing.harness.robustness.experiment import Robustness
from selfhealing.harness.robustness.figures import NUMBERS, Row
from selfhealing.harness.robustness.run import EXAMPLES, run_robustness
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import Kind
from selfhealing.harness.stats import Share
from selfhealing.harness.storage import under

_MEANING = (
    "Clean is accuracy on unperturbed inputs. Oblivious is accuracy on examples made against the "
    "undefended model. Robust is the share of samples that survive every attack, those that know "
    "the defence included. Intervals are 95% Wilson intervals."
)


def _title(row: Row) -> str:
    return f"{row['defence']}, {threat_name(row['threat'])}"


def table(run: StoredRun) -> Table:
    rows, notes = [], []
    for row in run.results["rows"]:
        shares = [str(Share(**row[number])) for number in NUMBERS]
        if not row["trusted"]:
            shares[-1] = f"≤ {row['robust']['value']:.1%}, not trusted"
        rows.append(
            [row["defence"], threat_name(row["threat"]), *shares, f"{row['overhead']:.2f}×"]
        )
        if row["comparison"] or not row["trusted"]:
            notes.append(f"{_title(row)}: {row['verdict']}")
        notes += [
            f"{_title(row)}: {each['message']}" for each in row["diagnostics"] if each["trusted"]
        ]
    notes.append(f"{run.results['rows'][0]['clean']['n']} test samples; 95% intervals in brackets.")
    return Table(["defence", "threat", *NUMBERS, "overhead"], rows, notes)


def sections(runs: Sequence[StoredRun]) -> list[Section]:
    rows = [
        {**row, "defence": f"{run.name}: {row['defence']}"} if len(runs) > 1 else row
        for run in runs
        for row in run.results["rows"]
    ]
    bars = picture(figures.three_numbers(rows), "Accuracy by defence, with 95% intervals.")
    found = [Section("The three numbers", _MEANING, pictures=[bars])]
    if curved := [row for row in rows if "curve" in row]:
        caption = "From the least perturbation found per sample. The dotted line is the threat's."
        found.append(
            Section("Accuracy against budget", pictures=[picture(figures.curves(curved), caption)])
        )
    if healed := [row for row in rows if "layers" in row]:
        caption = "The distance from the clean state after each site, over that state's norm."
        found.append(
            Section("Error by layer", pictures=[picture(figures.layer_errors(healed), caption)])
        )
        fits = {row["defence"]: row["fit"] for row in healed}
        cells = [
            [
                name,
                "; ".join(fit["sites"]),
                f"{fit['share']:.3%}" if "share" in fit else "set by options",
            ]
            for name, fit in fits.items()
        ]
        found.append(
            Section("Embeddings", tables=[Table(["defence", "sites", "variance kept"], cells)])
        )
    if galleries := [each for run in runs for each in _galleries(run, len(runs) > 1)]:
        text = (
            "Above each attacked image is the undefended model's answer. Below it is the same "
            "image after the control at the input, if any, with the healed model's answer."
        )
        found.append(Section("Examples", text, pictures=galleries))
    return found


def _galleries(run: StoredRun, named: bool) -> Iterator[Picture]:
    record = run.record(EXAMPLES)
    for index, row in enumerate(run.results["rows"]):
        if found := under(f"{index}/", record.tensors):
            figure = figures.gallery(found, record.notes["classes"], record.notes["bounds"])
            yield picture(figure, f"{run.name}: {_title(row)}" if named else _title(row))


KIND = Kind(Robustness, run_robustness, table, sections)
