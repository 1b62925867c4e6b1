"""An estimator's scores with a linear correction.

Under constraints on rates, the best decision compares P(y | x) with a threshold that is linear in
P(group | x). So the correction sees the scores, each group's chance,
and their products. Where the group is a feature, that is a threshold for each group.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from selfhealing.api.errors import InputError
from selfhealing.api.scores import class_scores
from selfhealing.harness.core.storage import Record, under
from selfhealing.harness.requirements.features import with_days
from selfhealing.harness.requirements.probes import Probes
from selfhealing.harness.requirements.scorer import Scorer, check_estimator_kind
from selfhealing.harness.requirements.table_model import TableModel, TableNetwork, table_notes

NOTE = "correction"


@dataclass(frozen=True)
class CorrectedModel:
    scorer: Scorer
    membership: TableModel | None
    """Gives the chance that a row is of each group. None where there are no groups to tell."""
    network: TableNetwork
    classes: tuple[Any, ...]
    probes: Probes
    usual: Tensor
    """(2, groups): the chances' means and their spread, since they may vary very little."""

    def features(self, scores: Tensor, rows: Any) -> Tensor:
        """The first columns are the scores themselves, in the network's own units."""
        if not self.classes:
            own = shares = (scores - self.network.mean) / self.network.scale
        elif len(self.classes) == 2:
            own, shares = scores[:, 1:] - scores[:, :1], 2 * scores.softmax(1)[:, 1:] - 1
        else:
            own, shares = scores.log_softmax(1), scores.softmax(1)
        if self.membership is None:
            return torch.cat([own, shares], 1)
        chances = (self.membership.scores(with_days(rows)).softmax(1) - self.usual[0]) / self.usual[
            1
        ]
        products = (chances[:, :, None] * shares[:, None]).flatten(1)
        return torch.cat([own, chances, products], 1)

    def scores(self, rows: Any) -> Tensor:
        with torch.no_grad():
            found: Tensor = self.network(self.features(self.scorer.scores(rows), rows))
        return class_scores(found) if self.classes else found

    def record(self) -> Record:
        """All but the estimator, which the scores of a few made-up rows stand for."""
        scorer = self.scorer
        tensors = {f"network/{k}": v for k, v in self.network.state_dict().items()}
        probes = self.probes.record(scorer)
        tensors |= {**probes.tensors, "usual": self.usual}
        own = {"form": scorer.form, "columns": scorer.columns, "classes": scorer.classes}
        notes = table_notes({"widths": self.network.widths}, None, self.classes)
        notes[NOTE] = {"scorer": own, **probes.notes, "membership": None}
        if self.membership is not None:
            inner = self.membership.record()
            tensors |= {f"membership/{k}": v for k, v in inner.tensors.items()}
            notes[NOTE]["membership"] = inner.notes
        return Record(tensors, notes)

    @classmethod
    def of(cls, record: Record, estimator: Any) -> "CorrectedModel":
        if estimator is None:
            raise InputError("the file holds only a correction: give its estimator as `model`")
        notes, tensors = record.notes[NOTE], record.tensors
        plain = TableModel.of(replace(record, tensors=under("network/", tensors)))
        check_estimator_kind(estimator, bool(plain.classes))
        scorer = Scorer(estimator, **notes["scorer"])
        probes = Probes.checked(tensors, notes, scorer)
        inner = notes["membership"]
        membership = inner and TableModel.of(Record(under("membership/", tensors), inner))
        assert isinstance(plain.network, TableNetwork)
        return cls(scorer, membership, plain.network, plain.classes, probes, tensors["usual"])
