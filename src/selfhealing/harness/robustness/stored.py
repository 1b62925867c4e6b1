"""A stored robustness run, as the gate, the paired test and a paper's table read it."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

import pandas as pd

from selfhealing.api.errors import InputError, unknown
from selfhealing.harness.core.paths import short_paths
from selfhealing.harness.evaluation.breakdown import judged
from selfhealing.harness.evaluation.figures import EXTRAS, UNDER_CORRUPTION
from selfhealing.harness.inputs.threats import threat_name
from selfhealing.harness.robustness.experiment import UNDEFENDED
from selfhealing.harness.robustness.figures import is_error
from selfhealing.harness.robustness.outputs import hurt
from selfhealing.harness.runs.folder import StoredRun
from selfhealing.harness.runs.kinds import RowSummary, Score
from selfhealing.harness.runs.sweep import setting_label

_ASIDE = {"seed", "threats", "defences", "sweep", "description", "published", "plugins"}
_ASIDE |= {"batch_size", "save_adversarial", "curve", "planted", "rho"}
"""Keys of an experiment in which runs of one method may differ."""


def rows_of(run: StoredRun) -> list[dict[str, Any]]:
    """Its rows, with no more of a path in a setting's name than tells it from the others."""
    # Up to 0.2.0, only its verdict says that a row's threat has no attacker.
    rows = [
        {"corrupted": "sets" in row or UNDER_CORRUPTION in row["verdict"], **row}
        for row in run.results["rows"]
    ]
    names = short_paths([row.get("setting", "") for row in rows])
    return [
        row | ({"setting": name} if name else {}) for row, name in zip(rows, names, strict=True)
    ]


def describe(row: Mapping[str, Any]) -> RowSummary:
    threat = threat_name(row["threat"])
    return RowSummary(
        row["defence"],
        row,
        [*short_paths([row.get("setting", "")]), threat],
        row["defence"] == UNDEFENDED,
        row["trusted"],
        hurt(row),
        (threat, row["threat"]),
        row.get("by_class", ()),
        {"error": -1} if is_error(row) else dict.fromkeys(("robust", "clean", *EXTRAS), 1),
        row.get("absent_classes", ()),
    )


def outcomes(run: StoredRun) -> list[pd.DataFrame]:
    """samples.jsonl has the rows' samples in the rows' order."""
    table, rows, found = run.samples(), run.results["rows"], []
    ends = [0, *accumulate(judged(row)["n"] + row.get("left_out", 0) for row in rows)]
    if ends[-1] != len(table):
        raise InputError(f"{run.folder} has {len(table):,} samples, and its rows {ends[-1]:,}")
    for start, end in pairwise(ends):
        own = table[start:end].dropna(axis=1, how="all").infer_objects()
        found.append(own[own["target"] != own["label"]] if "target" in own else own)
    return found


def scores(run: StoredRun, figure: str | None) -> Iterator[Score]:
    experiment, is_named, figure = run.json("experiment.json"), bool(figure), figure or "robust"
    common = {key: each for key, each in experiment.items() if key not in _ASIDE}
    names = list(dict.fromkeys(row["defence"] for row in run.results["rows"]))
    defences = dict(zip(names, [None, *experiment["defences"]], strict=False))
    models = run.results.get("about", {}).get("Model", [])
    for row in rows_of(run):
        known = [name for name in ("robust", "oblivious", *EXTRAS) if name in row]
        if figure not in known and (row["threat"] or is_named):
            raise unknown("figure for the table", figure, known)
        swept = row.get("sweep", {})
        kept = {k: v for k, v in swept.items() if k != "seed" and not k.startswith("threats")}
        if row["defence"] == UNDEFENDED:
            kept = {k: v for k, v in kept.items() if not k.startswith("defences")}
        label = setting_label(kept, experiment["sweep"])
        method = row["defence"] + (f" ({label})" if label else "")
        settings = [common, kept, defences.get(row["defence"])]
        model = models[0] if len(models) == 1 else ""
        seed, threat = swept.get("seed", experiment["seed"]), threat_name(row["threat"])
        clean = row["clean"]["value"]
        yield Score(method, "clean", seed, clean, settings, model, share=not is_error(row))
        if row["threat"]:
            yield Score(method, threat, seed, row[figure]["value"], settings, model, row["trusted"])
