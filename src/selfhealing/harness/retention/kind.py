"""The `retention` kind of experiment: its schema, its work, its table and its page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from selfhealing.api.errors import unknown
from selfhealing.harness.retention.advice_page import advice_notes, advice_sections
from selfhealing.harness.retention.boundaries import boundary_pictures, tilt_pictures
from selfhealing.harness.retention.curves import Curves, density_pictures, surrogate_pictures
from selfhealing.harness.retention.experiment import Retention
from selfhealing.harness.retention.metrics import Row, shown_interval
from selfhealing.harness.retention.study import study
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import Kind, RowSummary, Score
from selfhealing.harness.runs.pages.parts import Section, Table


def _headline(run: StoredRun) -> Table:
    rows, groups = run.results["rows"], run.results["groups"]
    cells = [
        [
            row["dynamics"],
            row["policy"],
            shown_interval(row["unseen_loss"]),
            *(f"{each['value']:.3f}" for each in row.get("unseen_densities", {}).values()),
            shown_interval(row["loss"]),
        ]
        for row in rows
    ]
    densities = (f"λ {name}" for name in rows[0].get("unseen_densities", ()))
    columns = ["dynamics", "policy", "loss, unseen users", *densities, "loss, users met"]
    if any(row["published"] for row in rows):
        columns.append("paper's loss")
        for shown, paper in zip(cells, (row["published"] for row in rows), strict=True):
            shown.append(f"{paper['loss']:g}" if paper else "")
    notes = [*_cautions(rows, groups), *advice_notes(run)]
    return Table(columns, cells, notes, verdicts=run.results["verdicts"])


def _cautions(rows: Sequence[Row], groups: Sequence[Row]) -> list[str]:
    notes = []
    for group in groups:
        name = group["name"]
        if len(group["classes"]) == 1:
            notes.append(f"Every user in the group {name!r} has the label {group['classes'][0]!r}.")
        if emptied := dict.fromkeys(row["policy"] for row in rows if name in row["emptied"]):
            notes.append(
                f"The group {name!r} ended some episodes empty under {', '.join(emptied)}. "
                "The loss counts an empty group as half a user."
            )
    return notes


def _beside_paper(rows: Sequence[Row], groups: Sequence[Row]) -> list[Table]:
    cells, minority = [], min(reversed(groups), key=lambda group: group["start"])["name"]
    for row in (row for row in rows if row["published"] and len(row["densities"]) > 1):
        ours = {**row, "density": row["densities"][minority]}
        pairs = [(f"{ours[key]['value']:.3f}", f"{x:g}") for key, x in row["published"].items()]
        cells.append([row["dynamics"], row["policy"], *(text for pair in pairs for text in pair)])
    names = (f"λ {minority}", "paper", "disparity", "paper", "loss", "paper")
    return [Table(["dynamics", "policy", *names], cells)] if cells else []


def _details(run: StoredRun) -> Section:
    rows, groups = run.results["rows"], run.results["groups"]
    columns = ["dynamics", "policy", *(f"λ {group['name']}" for group in groups)]
    cells = [
        [
            row["dynamics"],
            row["policy"],
            *map(shown_interval, [*row["densities"].values(), row["disparity"]]),
            f"{row['steps']:,}" if row["steps"] else "",
        ]
        for row in rows
    ]
    sizes = "; ".join(
        f"{g['name']}, {g['users']:,} users starting at {g['start']:.3g}" for g in groups
    )
    text = (
        f"A group's density λ is the share of it that takes part, and the loss is the mean of "
        f"−log λ at the last step. The groups: {sizes}. Brackets are 95% intervals over "
        f"{rows[0]['loss']['n']} seeds. These tables and plots are of the users that the policies "
        "met, as the paper's are. Unseen users come from the test rows."
    )
    table = Table([*columns, "disparity", "simulator steps"], cells)
    return Section(f"Terminal densities in {run.name}", text, [table, *_beside_paper(rows, groups)])


def _sections(runs: Sequence[StoredRun]) -> list[Section]:
    sections = []
    for run in runs:
        curves = Curves.of(run)
        plots = {
            "Densities over time": density_pictures(curves),
            "The surrogate against the simulator": surrogate_pictures(curves),
            "Decision boundaries": [*tilt_pictures(curves), *boundary_pictures(curves)],
        }
        suffix = f" in {run.name}" if len(runs) > 1 else ""
        sections += [_details(run), *advice_sections(run)]
        sections += [Section(name + suffix, pictures=each) for name, each in plots.items() if each]
    return sections


def _describe(row: Mapping[str, Any]) -> RowSummary:
    return RowSummary(
        row["policy"],
        row,
        [row.get("setting"), row["dynamics"]],
        compared={"loss": -1, "unseen_loss": -1},
    )


def _scores(run: StoredRun, figure: str | None) -> Iterator[Score]:
    if figure not in (None, "loss"):
        raise unknown("figure for the table", figure, ["loss"])
    experiment = run.json("experiment.json")
    first = experiment.pop("seed")
    for row in run.results["rows"]:
        for number, loss in enumerate(row["seed_losses"]):
            seed = f"{first}.{number}"
            yield Score(row["policy"], row["dynamics"], seed, loss, experiment, share=False)


def _extent(run: StoredRun) -> dict[str, int]:
    experiment = run.json("experiment.json")
    sizes = {f"users in {group['name']!r}": group["users"] for group in run.results["groups"]}
    sizes |= {key: experiment[key] for key in ("seeds", "episodes")}
    return sizes | {"steps in an episode": experiment["horizon"]}


KIND = Kind(
    lambda _: Retention, study, _headline, _sections, _describe, scores=_scores, extent=_extent
)
