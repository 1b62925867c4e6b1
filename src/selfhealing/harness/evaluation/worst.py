"""Each sample's worst input, read on demand, and its worst case over several results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from selfhealing.api.data import Samples
from selfhealing.harness.evaluation.judge import rows_of
from selfhealing.harness.evaluation.result import EXTRAS, Result
from selfhealing.harness.inputs.threats import threat_name

_OF_ONE_THREAT = ("target", "distance", "min_distance", "error_rate", "certified_radius", "planted")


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
        owners = self.reader[rows]
        parts = [self.readers[n](self.row[rows[owners == n]]) for n in owners.unique().tolist()]
        tensors = isinstance(parts[0], Tensor)
        joined = torch.cat(parts) if tensors else [item for part in parts for item in part]
        order = owners.argsort(stable=True)
        return joined if order.equal(torch.arange(len(rows))) else rows_of(joined, order.argsort())


def stored_places(samples: Samples) -> Tensor:
    """Return a number for each sample. Reading them in its order opens each shard once."""
    source = samples.source
    return source.place[samples.ids] if isinstance(source, Scattered) else samples.ids


def _inputs(samples: Samples, rows: Tensor) -> Any:
    return samples.take(rows)[0]


def worst_case(results: Sequence[Result], threat: Mapping[str, Any]) -> Result:
    """The result for `threat`, under which a sample must survive every one of `results`."""
    first, tables = results[0], [result.samples for result in results]
    if len(results) == 1:
        return first
    decisive, names = first.criterion.decisive, [threat_name(each.threat) for each in results]
    keys = [np.stack([-table["margin"] for table in tables])]
    keys += [np.stack([table["robust"] for table in tables])] if decisive else []
    chosen, places = np.lexsort(keys, axis=0)[0], np.arange(len(first.samples))
    stacked = pd.concat(tables, join="inner", ignore_index=True)
    table = stacked.iloc[chosen * len(places) + places].reset_index(drop=True)
    for name in ("oblivious", *EXTRAS) if decisive else ():
        if name in table:
            table[name] = np.minimum.reduce([each[name].to_numpy() for each in tables])
    if "oblivious_error" in table:
        table["oblivious_error"] = np.max([each["oblivious_error"] for each in tables], axis=0)
    if "undecided" in table:
        open_anywhere = np.any([each["undecided"] for each in tables], axis=0)
        table["undecided"] = open_anywhere & (table["robust"] | ("robust_error" in table))
    if len(set(names)) > 1:
        same = [n for n in ("target",) if n in table and all(t[n].equals(table[n]) for t in tables)]
        table = table.drop(columns=[n for n in _OF_ONE_THREAT if n not in same], errors="ignore")
        table["worst_threat"] = np.array(names)[chosen]
    readers = [partial(_inputs, each.worst) for each in results]
    owners, rows = torch.from_numpy(chosen), torch.from_numpy(places)
    stored = torch.stack([stored_places(each.worst) for each in results])
    inputs = Scattered(readers, owners, rows, owners * (1 + stored.max()) + stored[owners, rows])
    baselines = [each.baseline for each in results if each.baseline]
    return replace(
        first,
        threat=threat,
        corrupted=all(each.corrupted for each in results),
        samples=table,
        worst=Samples.of(inputs, first.worst.labels[first.worst.ids]),
        diagnostics=list(dict.fromkeys(each for result in results for each in result.diagnostics)),
        passes={key: sum(each.passes[key] for each in results) for key in first.passes},
        baseline=worst_case(baselines, threat) if baselines else None,
        checked=first.checked
        if len(set(names)) == 1
        else " ".join(
            f"Under {n}: {r.checked}" for n, r in zip(names, results, strict=True) if r.checked
        ),
    )
