"""Joining the records of all shards into one result, with its samples in the data's order."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from selfhealing._internal.registry.threats import without_target
from selfhealing.api.criterion import Criterion
from selfhealing.api.data import PictureRows, Samples
from selfhealing.api.modality import Finding, Modality
from selfhealing.api.tasks import Classes
from selfhealing.harness.core.storage import Finished, Record
from selfhealing.harness.evaluation.chance import near_chance, undecided
from selfhealing.harness.evaluation.figures import STAGES
from selfhealing.harness.evaluation.result import Result
from selfhealing.harness.evaluation.shards import WORST
from selfhealing.harness.evaluation.stability import RANDOM, without_attacks
from selfhealing.harness.evaluation.worst import Scattered
from selfhealing.harness.inputs.threats import settings_of

_FIRST_COLUMNS = ("target", "prediction", *STAGES, "adversarial_prediction")
_NAMED_COLUMNS = {
    "label": "class",
    "prediction": "predicted_class",
    "adversarial_prediction": "adversarial_class",
}
"""Each column of class numbers, and the column that holds their names."""
_OF_ATTACKS = "^(robust|adversarial|broken_by)"
"""The columns that would only repeat the clean ones where there is no threat."""


@dataclass
class ShardResults:
    """What the shards of one model under one threat found. The worst inputs stay in the store."""

    rows: Sequence[Tensor]
    """The samples of each shard."""
    columns: list[dict[str, Tensor]] = field(default_factory=list)
    """Each shard's values for its samples."""
    records: list[Callable[[], Record]] = field(default_factory=list)
    """For each shard, the function that reads its record again."""
    sources: list[str] = field(default_factory=list)
    """The attack that found each worst input, shard after shard."""
    counts: Counter[str] = field(default_factory=Counter)
    findings: dict[str, Finding] = field(default_factory=dict)
    """For each code, its first untrusted finding, or else its first."""
    attacked: bool = False
    """Whether the records hold worst inputs. They don't if the samples were only scored."""

    @classmethod
    def read(cls, finished: Iterable[Finished], rows: Sequence[Tensor]) -> "ShardResults":
        """Take the records one at a time, so that only one shard's inputs are in memory."""
        shards = cls(rows)
        for record, read_again in finished:
            columns = {name: values for name, values in record.tensors.items() if name != WORST}
            shards.columns.append(columns)
            shards.records.append(read_again)
            shards.sources += record.notes["sources"]
            shards.counts.update(record.notes["counts"])
            shards.attacked = WORST in record.tensors or WORST in record.notes
            for fields in record.notes["findings"]:
                finding = Finding(**fields)
                earlier = shards.findings.get(finding.code)
                if earlier is None or (earlier.trusted and not finding.trusted):
                    shards.findings[finding.code] = finding
        return shards

    @cached_property
    def places(self) -> Tensor:
        """Where each sample comes when the shards are laid end to end."""
        return torch.cat(list(self.rows)).argsort()

    def joined_columns(self) -> dict[str, Tensor]:
        """Return the columns that all shards have, in the data's order."""
        # So a certificate stands only if the solver's model held in every shard.
        shared = [name for name in self.columns[0] if all(name in shard for shard in self.columns)]
        names = [name for name in _FIRST_COLUMNS if name in shared]
        names += [name for name in shared if name not in _FIRST_COLUMNS]
        return {
            name: torch.cat([shard[name] for shard in self.columns])[self.places] for name in names
        }

    def worst_inputs(self, modality: Modality) -> Scattered:
        """Return the worst inputs, to be read from the records on demand."""
        readers = [partial(_read_worst, modality, record) for record in self.records]
        shard = torch.cat([torch.full_like(rows, number) for number, rows in enumerate(self.rows)])
        row_in_shard = torch.cat([torch.arange(len(rows)) for rows in self.rows])
        return Scattered(readers, shard[self.places], row_in_shard[self.places], self.places)


def assemble(
    shards: ShardResults, modality: Modality, samples: Samples, threat: Any, classes: Sequence[str]
) -> Result:
    """Make the result of one model on `samples` under `threat`."""
    labels, untargeted = samples.labels[samples.ids], without_target(threat)
    criterion = modality.task_of(samples)
    worst = Samples.of(shards.worst_inputs(modality), labels) if shards.attacked else samples
    table = _sample_table(shards, criterion, labels)
    findings = list(shards.findings.values())
    if type(criterion) is Classes:
        findings += near_chance(table)
    findings += undecided(table)
    table = table.assign(
        **_names_and_paths(table, samples, classes), **modality.columns(untargeted, samples, worst)
    )
    if threat is None:
        table = table.drop(columns=table.filter(regex=_OF_ATTACKS).columns)
        checked, findings = "", list(map(without_attacks, findings))
    else:
        checked, conclusions = modality.conclude(untargeted, shards.counts, len(labels))
        findings += conclusions
    return Result(
        settings_of(threat),
        table,
        worst,
        findings,
        passes={key: shards.counts[key] for key in ("forward", "backward")},
        criterion=criterion,
        corrupted=modality.is_corruption(untargeted),
        checked=checked,
        present=modality.present,
    )


def _sample_table(shards: ShardResults, criterion: Criterion, labels: Tensor) -> pd.DataFrame:
    """Return a row for each sample, with its label, its outcomes and the attack that broke it."""
    columns = shards.joined_columns()
    if (shown := criterion.shown(labels)) is not None:
        columns = {"label": shown} | columns
    table = pd.DataFrame(
        {
            name: values.numpy() if values.ndim == 1 else values.tolist()
            for name, values in columns.items()
        }
    )
    if not criterion.decisive:
        return table
    if RANDOM.code not in shards.findings:  # a random model's outcomes are rates
        table = table.astype({stage: bool for stage in STAGES if stage in table})
    sources = pd.Series([shards.sources[place] for place in shards.places.tolist()])
    table["broken_by"] = sources.where(table["robust"] < table["clean"], "")
    return table


def _names_and_paths(
    table: pd.DataFrame, samples: Samples, classes: Sequence[str]
) -> dict[str, list[str]]:
    """Return columns with each sample's class and answers by name, and with its file."""
    columns = {}
    has_names = any(name != str(number) for number, name in enumerate(classes))
    if "prediction" in table and has_names:
        names = dict(enumerate(classes))
        for numbered, named in _NAMED_COLUMNS.items():
            columns[named] = [names.get(number, str(number)) for number in table[numbered]]
    if isinstance(samples.source, PictureRows):
        columns["path"] = [str(samples.source.paths[row]) for row in samples.ids.tolist()]
    return columns


def _read_worst(modality: Modality, read_record: Callable[[], Record], rows: Tensor) -> Any:
    record = read_record()
    if WORST in record.tensors:
        return record.tensors[WORST][rows]
    return modality.restore([record.notes[WORST][row] for row in rows.tolist()])
