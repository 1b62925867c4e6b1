"""A network with the encoding of its table: it predicts from raw rows, and is one file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor, nn

from selfhealing._internal.models.probabilities import AsLogits, gives_probabilities
from selfhealing._internal.registry.lookup import build
from selfhealing._internal.tables.encoding import Encoding
from selfhealing._internal.torch.state import in_eval_mode, seeded
from selfhealing.api.data import Samples, Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.scores import class_scores, placement
from selfhealing.harness.core.storage import Record
from selfhealing.harness.requirements.labels_and_groups import from_other_frame
from selfhealing.harness.requirements.tasks import SparseRows

NOTE, FORMAT = "table_model", 1
_ROWS_PER_PASS = 2**16
"""Rows that are encoded at once, which bounds the memory of a prediction."""


class TableNetwork(nn.Module):
    """Linear layers with ReLU between them, in float64. The last gives the target's own units."""

    mean: Tensor
    scale: Tensor

    def __init__(self, widths: Sequence[int], mean: float = 0.0, scale: float = 1.0) -> None:
        super().__init__()
        self.widths = list(widths)
        layers = (nn.Linear(*pair, dtype=torch.float64) for pair in pairwise(widths))
        self.layers = nn.ModuleList(layers)
        if len(widths) == 2:  # a linear model has no symmetry to break, and converges sooner from 0
            for weight in self.parameters():
                nn.init.zeros_(weight)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64))
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float64))

    def taking_unscaled(self, factors: Tensor | None) -> "TableNetwork":
        """Fold in the `factors` that its inputs were scaled by in training."""
        if factors is not None:
            self.get_parameter("layers.0.weight").data.mul_(factors)
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        for at, layer in enumerate(self.layers):
            inputs = layer(inputs.relu() if at else inputs)
        return torch.addcmul(self.mean, inputs, self.scale)


@dataclass(frozen=True)
class TableModel:
    """A trained model that takes the raw columns of the table that it was trained on."""

    network: nn.Module
    encoding: Encoding | None
    """None if the network takes a matrix as it is."""
    classes: tuple[Any, ...]
    """Empty if it predicts a number."""

    def scores(self, rows: Any) -> Tensor:
        """(rows, classes) logits, or (rows, 1) numbers. Columns are found by name."""
        rows = from_other_frame(rows)
        if self.encoding is not None and not isinstance(rows, pd.DataFrame):
            names = ", ".join(column.name for column in self.encoding.columns)
            raise InputError(f"give a pandas DataFrame with the columns {names}")
        with torch.no_grad(), in_eval_mode(self.network):
            where = placement(self.network)
            found = [self.network(each.to(*where)).cpu() for each in self._features(rows)]
        if not found:
            return torch.zeros(0, len(self.classes) or 1)
        return class_scores(torch.cat(found)) if self.classes else torch.cat(found)

    def predict(self, rows: Any) -> NDArray[Any]:
        """Each row's class, or its number."""
        scores = self.scores(rows).numpy()
        return np.take(self.classes, scores.argmax(1)) if self.classes else scores[:, 0]

    def predict_proba(self, rows: Any) -> NDArray[Any]:
        """(rows, classes). Requirements bind the decisions, and can leave these uncalibrated."""
        return self.scores(rows).softmax(1).numpy()

    def _features(self, rows: Any) -> Iterator[Tensor]:
        matrix = SparseRows(sparse.csr_array(rows), dense=False) if self.encoding is None else None
        for start in range(0, rows.shape[0], _ROWS_PER_PASS):
            end = min(start + _ROWS_PER_PASS, rows.shape[0])
            if self.encoding is not None:
                yield self.encoding.encode(rows.iloc[start:end])
            elif matrix is not None:
                yield matrix[torch.arange(start, end)]

    def record(self) -> Record:
        notes = table_notes({"widths": self.network.widths}, self.encoding, self.classes)
        return Record(self.network.state_dict(), notes)

    @classmethod
    def of(cls, record: Record, network: nn.Module | None = None) -> "TableModel":
        """From a file's content. Only our own architectures are built: a file runs no code."""
        notes = record.notes[NOTE]
        if notes["format"] != FORMAT:
            raise InputError(f"the model has format {notes['format']}: upgrade selfhealing")
        encoding = notes["encoding"] and Encoding(**notes["encoding"])
        own = network is not None
        with seeded(0):
            network = network or _network(notes["network"], encoding, notes["classes"])
        try:
            network.load_state_dict(record.tensors)
        except RuntimeError as error:
            raise InputError(f"the weights don't fit the model: {brief(error)}") from None
        if own and encoding and notes["classes"]:
            few = torch.eye(4, len(encoding.features)).to(*placement(network))
            network = AsLogits(network) if gives_probabilities(network, few) else network
        return cls(network.eval(), encoding, tuple(notes["classes"]))


def table_notes(
    network: Mapping[str, Any], encoding: Encoding | None, classes: Sequence[Any]
) -> dict[str, Any]:
    """What a file needs besides the weights. `network` is a model plugin's table, or `widths`."""
    columns = encoding and encoding.stored()
    return {NOTE: {"format": FORMAT, "network": network, "encoding": columns, "classes": classes}}


def _network(spec: Mapping[str, Any], encoding: Encoding, classes: Sequence[str]) -> nn.Module:
    if "name" not in spec:
        return TableNetwork(spec["widths"])
    if spec["name"] != "mlp":
        raise InputError(f"its model is {spec['name']!r}: build that, and pass it as `model`")
    rows = Samples.of(torch.zeros(2, len(encoding.features)), torch.zeros(2))
    architecture = build("model", {"name": "mlp", "hidden": spec["hidden"]})
    network: nn.Module = architecture.build(Splits(rows, rows, tuple(classes), None))
    return network
