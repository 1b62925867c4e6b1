"""The `requirements` kind of experiment: its schema, its work, its table and its page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from selfhealing.harness.core.stats import Interval, Share
from selfhealing.harness.core.wording import listed
from selfhealing.harness.requirements import figures
from selfhealing.harness.requirements.experiment import Requirements
from selfhealing.harness.requirements.figures import Row, tightest, title
from selfhealing.harness.requirements.study import study
from selfhealing.harness.requirements.verdicts.intervals import shown
from selfhealing.harness.requirements.verdicts.results import RequirementResult, result_table
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import Kind, RowSummary
from selfhealing.harness.runs.pages.parts import Section, Table

_MOST_VERDICTS = 4


def _cells(row: Row) -> dict[str, str]:
    cells = {"trainer": title(row)}
    if "reward" in row:
        cells["reward"] = shown(Interval(**row["reward"]))
    else:
        shares = {key: row.get("attack", {}).get(key) for key in ("robust", "probabilistic")}
        shares = {"accuracy": row["accuracy"]["held_out"], **shares}
        cells |= {key: str(Share(**each)) for key, each in shares.items() if each}
    if row["requirements"]:
        named = RequirementResult.of(tightest(row)).cells()
        cells |= {"status": named["status"], "tightest": named["requirement"]}
        cells |= {key: named[key] for key in ("level", "training", "held out")}
    return {**cells, "CPU s": f"{row['seconds']:.1f}"}


def _headline(run: StoredRun) -> Table:
    rows = run.results["rows"]
    cells = [_cells(row) for row in rows]
    columns = [*sorted(cells, key=len)[-1]]
    judged = [row for row in rows if row["learnt"] and not row["curve"]]
    verdicts, details = [f"{title(row)}: {row['verdict']}" for row in judged], []
    if len(judged) > _MOST_VERDICTS:
        unmet = [title(row) for row in judged if not row["met"]]
        said = f"{len(judged) - len(unmet)} of {len(judged)} trainers meet every requirement."
        verdicts, details = [said + f" The others: {listed(unmet, 4)}." * bool(unmet)], verdicts
    doubted = [row for row in rows if not row.get("attack", {}).get("trusted", True)]
    verdicts += [f"{title(row)}: {row['attack']['verdict']}" for row in doubted]
    notes = []
    for row in (row for row in rows if row["data"] and row["learnt"] and not row["curve"]):
        least = min(row["requirements"], key=lambda each: each["multiplier"])
        notes.append(f"{title(row)}: the smallest multiplier is that of the {least['name']}.")
    if best := run.results.get("optimum"):
        notes.append(
            f"Computed exactly, the reward of {rows[0]['trainer']} is "
            f"{rows[0]['exact']['reward']:.4f}, and the linear program's {best['reward']:.4f}."
        )
    elif "optimum" in run.results:
        notes.append("The linear program shows that no policy meets these levels.")
    return Table(
        columns,
        [[each.get(key, "") for key in columns] for each in cells],
        notes,
        verdicts=verdicts,
        details=details,
    )


def _hardest(run: StoredRun, number: int, row: Row) -> Section:
    found = row["hardest"]
    text = f"{found['active']:,} of {found['of']:,} training samples end with a multiplier above 0."
    name, samples = f"Samples with the largest multipliers: {title(row)}", found["samples"]
    if not samples:
        return Section(name, text)
    cells = [[f"{x:.3g}" if isinstance(x, float) else str(x) for x in s.values()] for s in samples]
    tables = [Table(list(samples[0]), cells)]
    if found["features"]:
        cells = [[key, f"{own:.2f}", f"{usual:.2f}"] for key, own, usual in found["features"]]
        tables.append(Table(["feature", "mean where λ > 0", "mean of all"], cells))
    inputs = run.record("hardest.safetensors").tensors[str(number)]
    return Section(
        name, text, tables, [figures.gallery(inputs, samples)] if inputs.ndim > 2 else []
    )


def _exact(run: StoredRun) -> Section:
    rows, best = run.results["rows"], run.results["optimum"]
    policies = {"linear program": best} if best else {}
    policies |= {row["trainer"]: row["exact"] for row in rows}
    cells = [
        [name, *(f"{x:.4f}" for x in (each["reward"], *each["costs"].values()))]
        for name, each in policies.items()
    ]
    columns = ["policy", "arrives", *(f"hits {name}" for name in rows[0]["exact"]["costs"])]
    prices = ", ".join(f"{k} {v:.3g}" for k, v in best["multipliers"].items()) if best else ""
    table = Table(columns, cells, [f"The linear program's multipliers: {prices}."] * bool(prices))
    drawn = figures.routes(run.results["map"], dict(list(policies.items())[:4]))
    return Section("Exact chances", "From the grid's own transitions.", [table], [drawn])


def _sections_of(run: StoredRun) -> Iterator[Section]:
    rows, histories = run.results["rows"], run.json("history.json")
    chosen = [(at, row) for at, row in enumerate(rows) if row["learnt"] and not row["curve"]]
    if "optimum" in run.results:
        yield _exact(run)
    if chosen:
        pairs = [(title(r), RequirementResult.of(s)) for _, r in chosen for s in r["requirements"]]
        cells = result_table([result for _, result in pairs])
        if len(chosen) > 1:
            cells.insert(0, "trainer", [name for name, _ in pairs])
        table = Table(list(cells.columns), cells.to_numpy().tolist())
        where = "new rows, by the bound" if rows[0].get("confidence") else "the training data"
        text = f"Brackets are 95% intervals. The status is that on {where}."
        several = [row for _, row in chosen if len(row["requirements"]) > 1]
        bars = [figures.multipliers(several)] if several else []
        yield Section("Every constraint", text, [table], bars)
        curves = [figures.over_time(row, histories[at]) for at, row in chosen]
        yield Section("Slack and multipliers over time", pictures=curves)
    pictures = []
    for variant in dict.fromkeys(row["data"] for row in rows):
        alike = [row for row in rows if row["data"] == variant]
        if len(bound := [row for row in alike if row["requirements"]]) > 1:
            pictures.append(figures.trade_off(bound))
        if "attack" in alike[0]:
            pictures.append(figures.under_attack(alike))
    if pictures:
        yield Section("The trade-off", pictures=pictures)
    yield from (_hardest(run, at, row) for at, row in chosen if "hardest" in row)


def _sections(runs: Sequence[StoredRun]) -> list[Section]:
    return [
        replace(each, title=f"{each.title} in {run.name}") if len(runs) > 1 else each
        for run in runs
        for each in _sections_of(run)
    ]


def _describe(row: Mapping[str, Any]) -> RowSummary:
    values = {each["name"]: each["held_out"] for each in row["requirements"] if each["held_out"]}
    values = {
        f"held out {name}": each for name, each in values.items() if None not in each.values()
    }
    gains = dict.fromkeys(("accuracy.held_out", "robust", "probabilistic", "reward"), 1)
    return RowSummary(
        row["trainer"],
        {**row, **values, **(attack := row.get("attack") or {})},
        [row.get("setting"), row.get("data")],
        baseline=bool(row["curve"]),
        trusted=attack.get("trusted", True),
        compared=gains | dict.fromkeys(values, -1),
    )


def _extent(run: StoredRun) -> dict[str, int]:
    row = run.results["rows"][0]
    if "reward" in row:
        return {"episodes": row["reward"]["n"]}
    return {"held-out rows": row["loss"]["held_out"]["n"]}


KIND = Kind(lambda _: Requirements, study, _headline, _sections, _describe, extent=_extent)
