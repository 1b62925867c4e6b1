"""Models with several inputs, of which one is attacked and the others stay as they are.

Attacks reorder and repeat samples freely, so each sample must carry the way back to its other
inputs. The attacked input gets one more channel, which holds its row number and has no budget.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._internal.registry.threats import threat_settings
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError, unknown
from selfhealing.api.modality import Modality, bounds_of
from selfhealing.api.region import Region, WeightedRegion, per_sample
from selfhealing.api.tensors import Tensors
from selfhealing.api.threat import Bounds, Corruption, corrupt
from selfhealing.harness.evaluation.by_row import MOST_ROWS, ByRow
from selfhealing.harness.evaluation.settings import test_set
from selfhealing.harness.inputs.threats import each_threat


@dataclass(frozen=True)
class SeveralInputs:
    """All inputs of such a model, and which of them is attacked."""

    inputs: dict[Any, Tensor]
    """By position or by keyword."""
    attacked: int | str
    labels: Any

    @classmethod
    def of(cls, data: Any, attacked: int | str | None) -> "SeveralInputs | None":
        """Return None unless `data` is a pair whose first part is a tuple or mapping of arrays."""
        if not (parts := _arrays_by_key(data)):
            if attacked is not None:
                raise InputError("input needs data as ((first, second), labels), or with a mapping")
            return None
        if attacked is None:
            raise InputError(f"name the input to attack: give input= as one of {list(parts)}")
        if attacked not in parts:
            raise unknown("input", attacked, map(str, parts))
        if len(lengths := {len(part) for part in parts.values()}) > 1:
            raise InputError(f"the inputs have different numbers of samples: {sorted(lengths)}")
        tensors = {
            key: part if isinstance(part, Tensor) else torch.tensor(np.asarray(part))
            for key, part in parts.items()
        }
        return cls(tensors, attacked, data[1])

    def packed(
        self, modality: Modality, model: nn.Module, threat: Any
    ) -> tuple[Modality, Any, Any]:
        """Return the modality, data and threat for inputs that carry their row numbers."""
        bounds = bounds_of(modality)
        attacked = self.inputs[self.attacked], self.labels
        inputs, labels = test_set(attacked, self.adapter(model), bounds)
        numbers = per_sample(torch.arange(len(inputs)), inputs).expand_as(inputs[:, :1])
        data = torch.cat([inputs, numbers.to(inputs)], 1), labels
        return (
            modality.model_copy(update={"bounds": None}),
            data,
            each_threat(partial(_wrapped, bounds), threat),
        )

    def adapter(self, model: nn.Module) -> nn.Module:
        """Return `model` as a module of one packed input."""
        rows = torch.arange(len(self.inputs[self.attacked]))
        return ByRow(Samples(Tensors(self.inputs), rows, rows)).adapter(model, self.attacked)

    def unpacked(self, packed: Tensor) -> Tensor:
        """Return the attacked input without its row numbers."""
        return packed[:, :-1].to(self.inputs[self.attacked].device)


def _arrays_by_key(data: Any) -> Mapping[Any, Any]:
    """Return the inputs of a pair by position or by keyword, or none unless all are arrays."""
    inputs = data[0] if isinstance(data, tuple | list) and len(data) == 2 else None
    parts = dict(enumerate(inputs)) if isinstance(inputs, tuple) else inputs
    if isinstance(parts, Mapping) and all(getattr(part, "ndim", 0) for part in parts.values()):
        return parts
    return {}


def _wrapped(bounds: Bounds, threat: Any) -> Any:
    wrapper = _PackedCorruption if isinstance(threat, Corruption) else _PackedThreat
    return wrapper(threat, bounds)


@dataclass(frozen=True)
class _Packed:
    """A threat or a corruption that acts on packed inputs, and spares their row numbers."""

    threat: Any
    bounds: Bounds

    @property
    def settings(self) -> dict[str, Any]:
        return threat_settings(self.threat)


class _PackedCorruption(_Packed):
    def apply(self, packed: Tensor, _: Bounds) -> Tensor:
        changed = corrupt(self.threat, packed[:, :-1], self.bounds)
        return torch.cat([changed, packed[:, -1:]], 1)


class _PackedThreat(_Packed):
    def around(self, packed: Tensor, _: Bounds) -> Region:
        inner = self.threat.around(packed[:, :-1], self.bounds)

        def extended(values: Any, last: float) -> Tensor:
            full = torch.as_tensor(values).to(packed).expand_as(inner.centre[0])
            return torch.cat([full, torch.full_like(full[:1], last)])

        low, high = inner.bounds or (None, None)
        bounds = inner.bounds and (extended(low, 0), extended(high, MOST_ROWS))
        weights = extended(inner.weights if isinstance(inner, WeightedRegion) else 1.0, 0)
        return WeightedRegion(packed, inner.norm, inner.radius, bounds, weights)
