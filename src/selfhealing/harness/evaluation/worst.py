"""Each sample's worst input, read on demand, and its worst case over several results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from selfhealing._internal.torch.batches import joined
from selfhealing.api.data import Samples
from selfhealing.harness.evaluation.figures import EXTRAS
from selfhealing.harness.evaluation.judge import rows_of
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.inputs.threats import threat_name

_OF_ONE_THREAT = ("distance", "min_distance", "error_rate", "certified_radius", "planted")


@dataclass(frozen=True)
class Scattered:
    """Inputs that lie in several places, such as the shards on disk."""

    readers: Sequence[Callable[[Tensor], Any]]
    reader: Tensor
    """For each input, which reader has it."""
    row: Tensor
    """For each input, its row in that reader."""
    place: Tensor
    """For each input, a number that is near those of the inputs that are stored with it."""

    def __getitem__(self, rows: Tensor) -> Any:
        readers = self.reader[rows]
        parts = [
            self.readers[number](self.row[rows[readers == number]])
            for number in readers.unique().tolist()
        ]
        inputs, order_read = joined(parts), readers.argsort(stable=True)
        if order_read.equal(torch.arange(len(rows))):
            return inputs
        return rows_of(inputs, order_read.argsort())


def stored_places(samples: Samples) -> Tensor:
    """Return a number for each sample. Reading them in its order opens each shard once."""
    source = samples.source
    return source.place[samples.ids] if isinstance(source, Scattered) else samples.ids


def worst_case(results: Sequence[Result], threat: Mapping[str, Any]) -> Result:
    """Return the result for `threat`, under which a sample must survive every one of `results`."""
    first = results[0]
    if len(results) == 1:
        return first
    tables = [result.samples for result in results]
    chosen = _worst_table_by_sample(tables, first.criterion.decisive)
    table = _merged(tables, chosen, first.criterion.decisive)
    checked, names = first.checked, [threat_name(result.threat) for result in results]
    if len(set(names)) > 1:
        table = _without_columns_of_one_threat(table, tables)
        table["worst_threat"] = np.array(names)[chosen]
        checked = " ".join(
            f"Under {name}: {result.checked}"
            for name, result in zip(names, results, strict=True)
            if result.checked
        )
    findings = (finding for result in results for finding in result.diagnostics)
    baselines = [result.baseline for result in results if result.baseline]
    return replace(
        first,
        threat=threat,
        corrupted=all(result.corrupted for result in results),
        samples=table,
        worst=_chosen_inputs([result.worst for result in results], torch.from_numpy(chosen)),
        diagnostics=list(dict.fromkeys(findings)),
        passes={key: sum(result.passes[key] for result in results) for key in first.passes},
        baseline=worst_case(baselines, threat) if baselines else None,
        checked=checked,
    )


def _worst_table_by_sample(tables: Sequence[pd.DataFrame], decisive: bool) -> NDArray[np.intp]:
    """Return which table has each sample's lowest `robust` or, of equals, its largest margin."""
    keys = [np.stack([-table["margin"] for table in tables])]
    if decisive:  # the last key counts first
        keys.append(np.stack([table["robust"] for table in tables]))
    chosen: NDArray[np.intp] = np.lexsort(keys, axis=0)[0]
    return chosen


def _merged(
    tables: Sequence[pd.DataFrame], chosen: NDArray[np.intp], decisive: bool
) -> pd.DataFrame:
    """Take each sample's row from its chosen table, and its other outcomes from their own worst."""
    count = len(chosen)
    stacked = pd.concat(tables, join="inner", ignore_index=True)
    merged = stacked.iloc[chosen * count + np.arange(count)].reset_index(drop=True)
    for name in ("oblivious", *EXTRAS):
        if decisive and name in merged:
            merged[name] = np.minimum.reduce([table[name].to_numpy() for table in tables])
    if "oblivious_error" in merged:
        merged["oblivious_error"] = np.max([table["oblivious_error"] for table in tables], axis=0)
    if "undecided" in merged:
        open_anywhere = np.any([table["undecided"] for table in tables], axis=0)
        # One example settles a classifier's sample. A regressor's worst error may still be larger.
        is_regressor = "robust_error" in merged
        merged["undecided"] = open_anywhere & (merged["robust"] | is_regressor)
    return merged


def _without_columns_of_one_threat(
    merged: pd.DataFrame, tables: Sequence[pd.DataFrame]
) -> pd.DataFrame:
    """Drop what has no meaning for a union. The targets stay if all its threats have the same."""
    dropped = list(_OF_ONE_THREAT)
    if "target" in merged and not all(table["target"].equals(merged["target"]) for table in tables):
        dropped.append("target")
    return merged.drop(columns=dropped, errors="ignore")


def _chosen_inputs(candidates: Sequence[Samples], chosen: Tensor) -> Samples:
    """Return each sample's input from the one of `candidates` that `chosen` names, still unread."""
    rows = torch.arange(len(chosen))
    readers = [partial(_read_inputs, samples) for samples in candidates]
    stored = torch.stack([stored_places(samples) for samples in candidates])
    # Each candidate's places come after all those of the one before.
    places = chosen * (1 + stored.max()) + stored[chosen, rows]
    labels = candidates[0].labels[candidates[0].ids]
    return Samples.of(Scattered(readers, chosen, rows, places), labels)


def _read_inputs(samples: Samples, rows: Tensor) -> Any:
    return samples.take(rows)[0]
