"""Controllers that remove a fixed share of each state's distance from its embedding."""

from collections.abc import Callable, Mapping, Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from selfhealing.api.control import Affine, AffineProjection, Law, System
from selfhealing.api.options import Number, Plugin


class Gains(Law):
    """u = −gain·Qx at each site."""

    def __init__(self, projections: Sequence[nn.Module], gains: Sequence[float]) -> None:
        super().__init__(projections)
        self.gains = tuple(gains)

    def site_gains(self) -> list[float]:
        """Return the share of what lies off the subspace that each site removes."""
        return list(self.gains)

    def steer(self, index: int, state: Tensor) -> Tensor:
        nearest: Tensor = self.projections[index](state)
        return state.to(nearest.dtype).lerp(nearest, self.gains[index])

    def extra_repr(self) -> str:
        return f"gains={self.gains}"


class Regularised(Plugin):
    """A controller that pays (c/2)‖u‖² for its control."""

    c: Number = Field(default=0.001, ge=0)
    """The price of control. At 0, states are projected all the way."""


class _Scheduled(Regularised):
    def gains(self, sites: int) -> list[float]:
        """Return the gain at each of `sites` sites."""
        raise NotImplementedError

    def prepare(self, system: System) -> Callable[[Sequence[nn.Module]], Law]:
        return lambda projections: self.restore(projections, {})

    def restore(self, projections: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> Law:
        return Gains(projections, self.gains(len(projections)))


class Greedy(_Scheduled):
    """Minimises each site's running loss alone, which gives the gain 1/(1+c)."""

    def gains(self, sites: int) -> list[float]:
        return [1 / (1 + self.c)] * sites


class Riccati(_Scheduled):
    """The optimal gains when layers are orthogonal and carry each subspace to the next.

    Proposition 4.2.2: the gain at site t is 1 − c/(1 + λₜ₊₁ + c).
    """

    def lambdas(self, sites: int) -> list[float]:
        """Return λ₀ to λ_T, from λ_T = 0 and λₜ = c(1 + λₜ₊₁)/(1 + λₜ₊₁ + c)."""
        values = [0.0]
        for _ in range(sites):
            values.append(self.c * (1 + values[-1]) / (1 + values[-1] + self.c))
        return values[::-1]

    def gains(self, sites: int) -> list[float]:
        return [1 - self.c / (1 + next_lambda + self.c) for next_lambda in self.lambdas(sites)[1:]]


class _LearnedGains(Law):
    def __init__(self, projections: Sequence[nn.Module], gains: Tensor) -> None:
        super().__init__(projections)
        self.gains = nn.Parameter(gains)

    def site_gains(self) -> list[float]:
        """Return the share of what lies off the subspace that each site removes."""
        return self.gains.tolist()

    def steer(self, index: int, state: Tensor) -> Tensor:
        nearest: Tensor = self.projections[index](state)
        if isinstance(self.projections[index], AffineProjection):
            return nearest
        return state.to(nearest.dtype).lerp(nearest, self.gains[index].to(nearest.dtype))

    def affine(self, index: int) -> Affine | None:
        projection = self.projections[index]
        return projection.affine() if isinstance(projection, AffineProjection) else None


class Learned(Plugin):
    """A gain per site that starts at 1, and is trained along with the embeddings."""

    def prepare(self, system: System) -> Callable[[Sequence[nn.Module]], Law]:
        return lambda projections: _LearnedGains(projections, torch.ones(len(projections)))

    def restore(self, projections: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> Law:
        return _LearnedGains(projections, tensors["gains"])
