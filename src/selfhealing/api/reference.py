"""What a stored reference holds of a healthy model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from selfhealing.api.control import Site


@dataclass(frozen=True)
class HealthyState:
    """Statistics of the state at one site, over all samples and positions."""

    mean: Tensor
    covariance: Tensor
    """A wide site has only the diagonal."""
    sensitivity: Tensor
    """How much an error in each feature moves the output."""


@dataclass(frozen=True)
class Profile:
    """Moments of a few numbers for each sample, by which two sets of samples can be told apart."""

    mean: Tensor
    squared_error: Tensor
    """The variance of that mean."""


@dataclass(frozen=True)
class StoredReference:
    sites: Sequence[Site]
    states: Sequence[HealthyState]
    profiles: Mapping[str, Profile]
    """Those of the `inputs` and of the `scores`, or none for a model of texts."""
    task: Mapping[str, Any] | None = None
    """What the outputs of a model of tensors mean, which a faulty one's may no longer show."""
