"""The linear-quadratic regulator of Equations 4.5 and 4.6, on the linearised network.

With θₜ the mean Jacobian from site t to the next, and P_T = 0:

    M = Qₜ + 2θₜᵀPₜ₊₁θₜ,   K = (M + cI)⁻¹M,   u = −K(x − μₜ),   Pₜ = ½(M − MK) = ½cK
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from pydantic import Field
from torch import Tensor, nn

from selfhealing._internal.torch.precision import exact, rounded
from selfhealing.api.control import Law, Site, System
from selfhealing.api.errors import InputError
from selfhealing.plugins.controllers.gains import Regularised

MOST_VALUES = 4096
"""A gain matrix of this order takes 64 MiB, and as many backward passes to find."""
_ROUNDING = 30
"""Eigenvalues within this many rounding errors of zero are noise, not directions to control."""


class Feedback(Law):
    """u = −K(x − μ) at each site, on the flattened state."""

    def __init__(self, projections: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> None:
        super().__init__(projections)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def steer(self, index: int, state: Tensor) -> Tensor:
        gain, centre = self.get_buffer(f"gain{index}"), self.get_buffer(f"centre{index}")
        if state.shape[1] * state.shape[2] != len(centre):
            raise InputError("lqr works only on inputs of the size that it was fitted on")
        return state - ((state.flatten(1) - centre) @ gain).reshape(state.shape)


class LQR(Regularised):
    """Looks ahead through the real layers. Needs linear embeddings and small states.

    A state may have up to 4,096 values.
    """

    samples: int = Field(default=32, ge=1)
    """How many training samples the Jacobians are averaged over."""

    def prepare(self, system: System) -> Callable[[Sequence[nn.Module]], Law]:
        for site in system.sites:
            if site.tokens:
                raise InputError("lqr needs states of one size, and texts differ: use pid")
            if site.size > MOST_VALUES:
                raise InputError(
                    f"lqr takes states of up to {MOST_VALUES} values, and the site {site.name!r} "
                    f"has {site.size}: choose smaller sites, or the riccati controller"
                )
        means, sample = _means_and_sample(system, self.samples)
        jacobians = _mean_jacobians(system, sample)
        return lambda projections: self._solve(system.sites, projections, means, jacobians)

    def restore(self, projections: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> Law:
        return Feedback(projections, tensors)

    def _solve(
        self,
        sites: Sequence[Site],
        projections: Sequence[nn.Module],
        means: Sequence[Tensor],
        jacobians: Sequence[Tensor],
    ) -> Law:
        """Run the Riccati recursion from the last site to the first, and return its law."""
        tensors: dict[str, Tensor] = {}
        cost_to_go: Tensor | float = 0.0  # 2θᵀPθ
        for t in reversed(range(len(sites))):
            centre = projections[t](means[t][None])
            values, vectors = torch.linalg.eigh(_off_subspace(projections[t], centre) + cost_to_go)
            noise = _ROUNDING * torch.finfo(centre.dtype).eps * values.max().clamp(min=1)
            gains = torch.where(values > noise, values / (values + self.c), 0)
            gain = (vectors * gains) @ vectors.T
            tensors |= {f"gain{t}": rounded(gain, centre), f"centre{t}": centre.flatten()}
            if t:
                cost_to_go = self.c * jacobians[t - 1].T @ gain @ jacobians[t - 1]
        return Feedback(projections, tensors)


def _off_subspace(projection: nn.Module, centre: Tensor) -> Tensor:
    """Return Q as a matrix: the identity less the projection's Jacobian."""
    identity = torch.eye(centre.numel(), dtype=centre.dtype, device=centre.device)
    with torch.enable_grad():
        copies = centre.repeat(len(identity), 1, 1).requires_grad_()
        (jacobian,) = torch.autograd.grad(projection(copies).flatten(1), copies, identity)
    return exact(identity) - exact(jacobian.flatten(1))


def _means_and_sample(system: System, count: int) -> tuple[list[Tensor], Tensor]:
    """Return the mean state at each site, and a uniform sample of `count` inputs."""
    totals = [torch.zeros(()) for _ in system.sites]
    like: dict[int, Tensor] = {}
    sample: list[Tensor] = []
    seen, keys = 0, torch.zeros(0)

    def add(index: int, state: Tensor) -> Tensor:
        totals[index] = totals[index] + exact(state).sum(0)
        like[index] = state.new_zeros(())
        return state

    for inputs, _ in system.batches():
        system.rollout(inputs)(add)
        seen += len(inputs)
        # Reservoir sampling: keep the inputs with the highest random keys.
        keys, rows = torch.cat([keys, torch.rand(len(inputs))]).topk(min(count, seen))
        sample = [torch.cat([*sample, inputs])[rows]]
    return [rounded(total / seen, like[t]) for t, total in enumerate(totals)], sample[0]


def _mean_jacobians(system: System, inputs: Tensor) -> list[Tensor]:
    """Return θₜ = ∂xₜ₊₁/∂xₜ, averaged over `inputs`, with the graph cut at every site."""
    arriving: list[Tensor] = []
    leaving: list[Tensor] = []

    def cut(_index: int, state: Tensor) -> Tensor:
        arriving.append(state.clone())
        leaving.append(state.detach().clone().requires_grad_())
        return leaving[-1].clone()

    def row(value: Tensor, start: Tensor) -> Tensor:
        if not value.requires_grad:
            return torch.zeros_like(start[0]).flatten()
        grads = torch.autograd.grad(value, start, retain_graph=True, materialize_grads=True)
        return grads[0].sum(0).flatten()

    with torch.enable_grad():
        system.rollout(inputs)(cut)
        return [
            exact(torch.stack([row(value, start) for value in end.mean(0).flatten()]))
            for start, end in zip(leaving, arriving[1:], strict=False)
        ]
