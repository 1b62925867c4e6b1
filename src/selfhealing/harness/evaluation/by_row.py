"""Inputs that make no single tensor: several for each sample, or samples of different sizes.

Their row numbers stand in for them, and an adapter hands the model the real ones. Nothing is cut or
padded: only samples of the same size share a pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from selfhealing._internal.torch.batches import batch_size_for
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.modality import Modality
from selfhealing.api.ragged import Ragged, gathered
from selfhealing.api.scores import placement
from selfhealing.api.tensors import Key, Tensors, called, with_parts
from selfhealing.harness.evaluation.settings import Evaluation
from selfhealing.harness.inputs.batches import any_batches

MOST_ROWS = 2**24
"""Larger row numbers don't fit in float32."""


@dataclass(frozen=True)
class ByRow:
    """Samples whose inputs are looked up by row number."""

    samples: Samples

    def __post_init__(self) -> None:
        if len(self.samples) > MOST_ROWS:
            raise InputError(f"such inputs are limited to {MOST_ROWS:,} samples")

    @property
    def data(self) -> tuple[Tensor, Tensor]:
        """The row numbers, which the adapter takes, and the labels."""
        rows = torch.arange(len(self.samples), dtype=torch.float32)
        return rows[:, None], self.samples.labels[self.samples.ids]

    def suited(self, modality: Modality) -> Modality:
        """Return `modality` for the row numbers, with a batch size that suits the real inputs."""
        assert isinstance(modality, Evaluation)
        if "bounds" in modality.model_fields_set and modality.bounds is not None:
            raise InputError("bounds are for one input of one shape: leave them out")
        largest = self.samples.by_size(torch.arange(len(self.samples)))[-1:]
        batch_size = modality.batch_size or batch_size_for(self.samples.take(largest)[0])
        return modality.model_copy(update={"batch_size": batch_size})

    def adapter(self, model: nn.Module, packed: Key | None = None) -> nn.Module:
        """Return `model` as a module of one input, whose last channel holds the row numbers.

        The channels before that take the place of the input that `packed` names.
        """
        return _Adapter(model, self.samples, packed)


def whole_or_by_row(data: Any, model: nn.Module) -> Samples | tuple[Tensor, Tensor] | ByRow:
    """Read labelled data of tensors: as one tensor of inputs if it makes one, or else by row."""
    if isinstance(data, Samples):
        return ByRow(data) if data.is_ragged else data
    inputs, labels = [], []
    for batch, given in any_batches(data, model):
        if given is None:
            raise InputError("evaluate needs labels: give (inputs, labels)")
        if isinstance(given, Tensors):
            raise InputError("there are labels for several outputs: evaluate one at a time")
        inputs.append(batch.cpu())
        labels.append(given.cpu())
    if len({given.shape[1:] for given in labels}) > 1:
        raise InputError("evaluate needs labels of one shape")
    source, joined = gathered(inputs), torch.cat(labels)
    if isinstance(source, Tensor):
        return source, joined
    return ByRow(Samples(source, joined, torch.arange(len(joined))))


class _Adapter(nn.Module):
    def __init__(self, model: nn.Module, samples: Samples, packed: Key | None) -> None:
        super().__init__()
        device, dtype = placement(model)
        self.model, self.samples, self.packed, self.dtype = model, samples, packed, dtype
        # The first weight decides the type of the inputs, and 16 bits can't hold a row number.
        wide = torch.promote_types(dtype or torch.float32, torch.float32)
        self.anchor = nn.Parameter(torch.zeros(0, device=device, dtype=wide), requires_grad=False)

    def forward(self, packed: Tensor) -> Any:
        rows = packed.detach()[:, -1].reshape(len(packed), -1)[:, 0].round().long().cpu()
        if not isinstance(source := self.samples.source, Ragged):
            return self._call(packed, rows)
        ids = self.samples.ids[rows]
        by_size = source.order_by_size(ids)
        runs = by_size.split(source.runs(ids[by_size]))
        # A model that ends in `squeeze()` would drop the batch axis of a single sample.
        passes = [run if len(run) > 1 else run.repeat(2) for run in runs]
        outputs = [self._call(packed[places], rows[places]) for places in passes]
        position = {place: index for index, place in enumerate(torch.cat(passes).tolist())}
        order = [position[place] for place in range(len(rows))]
        return tree_map(lambda *parts: _in_order(parts, order), *outputs)

    def _call(self, packed: Tensor, rows: Tensor) -> Any:
        inputs = self.samples.take(rows)[0]
        if self.packed is not None:
            inputs = with_parts(inputs, {self.packed: packed[:, :-1]})
        return called(self.model, inputs.to(packed.device, self.dtype))


def _in_order(parts: Sequence[Any], order: list[int]) -> Tensor | None:
    """Join one output of several passes. One whose size follows the input's can't be joined."""
    if not all(isinstance(part, Tensor) and part.ndim for part in parts):
        return None
    return torch.cat(list(parts))[order] if len({part.shape[1:] for part in parts}) == 1 else None
