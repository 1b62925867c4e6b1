"""Cases run through `heal`, so that claims test the shipped controllers and embeddings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing.api.control import Site
from selfhealing.api.progress import shown_by
from selfhealing.harness.healing.fit import heal
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.registry import Spec
from selfhealing.plugins.embeddings.pca import PCA
from selfhealing.theory.control.draws import Array, off
from selfhealing.theory.control.networks import Network


def linear(weight: Array) -> nn.Linear:
    """A float64 layer, made without touching the global random state."""
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(torch.tensor(weight), requires_grad=False)
    return layer


def subspace(point: Array, basis: Array) -> nn.Module:
    """PCA's projection onto point + span(basis)."""
    tensors = {"mean": torch.tensor(point), "basis": torch.tensor(basis)}
    return PCA().restore(Site("given", (), len(point)), tensors)


def apply(step: Callable[[Tensor], Tensor], rows: Array) -> Array:
    """A projection or a control, on one vector or on each row of a matrix."""
    return step(torch.tensor(rows).reshape(-1, 1, rows.shape[-1])).numpy().reshape(rows.shape)


def healed_on(
    blocks: Sequence[nn.Module], points: Array, embedding: Spec, controller: Spec
) -> Healed:
    """The chain of `blocks`, with a site before each, fitted on `points`."""
    sites = ["input", *map(str, range(len(blocks) - 1))]
    model, data = nn.Sequential(*blocks), (torch.tensor(points), torch.zeros(len(points)).long())
    with shown_by(None):
        return heal(model, data, sites=sites, embedding=embedding, controller=controller)


def spanning(point: Array, basis: Array) -> Array:
    """Data that span point + span(basis) and nothing else."""
    return np.asarray(point + np.vstack([basis.T, -basis.T, np.zeros_like(point)]))


@dataclass(frozen=True)
class _Given:
    """An embedding that ignores the data, for subspaces that no fit to one data set gives."""

    bases: Array
    sized = True

    def start(self, site: Site) -> "_Given":
        index = 0 if site.name == "input" else int(site.name) + 1
        return _Given(self.bases[index : index + 1])

    def update(self, state: Tensor) -> None:
        """There is nothing to learn."""

    def projection(self, share: float) -> nn.Module:
        return subspace(np.zeros(self.bases.shape[1]), self.bases[0])

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        return PCA().restore(site, tensors)


class Loop:
    """A network under a shipped controller. PCA finds its subspaces where they are invariant."""

    def __init__(self, network: Network, controller: str) -> None:
        first = network.bases[0]
        embedding = PCA(rank=first.shape[1]) if network.invariant else _Given(network.bases)
        self.network = network
        self.healed = healed_on(
            [linear(layer) for layer in network.layers],
            spanning(network.clean, first),
            embedding,
            {"name": controller, "c": network.c},
        )
        inputs = torch.tensor(network.clean + network.z)[None]
        self.leaving: Array = np.array([each[0, 0].numpy() for each in self.healed.states(inputs)])
        """xₜ + uₜ for t = 0 to T − 1."""
        onward = np.einsum("tij,tj->ti", network.layers[:-1], self.leaving[:-1])
        self.arriving: Array = np.vstack([inputs.numpy(), onward, self.healed(inputs).numpy()])
        """xₜ for t = 0 to T."""

    @property
    def controls(self) -> Array:
        return self.leaving - self.arriving[:-1]

    @property
    def deviations(self) -> Array:
        """The state less the clean state, before each control and at the output."""
        return self.arriving - self.network.products @ self.network.clean

    @property
    def errors(self) -> Array:
        """The squared norms of the deviations."""
        return np.asarray(np.sum(self.deviations**2, axis=1))

    @property
    def cost(self) -> float:
        """The sum of the running losses of Equation 3.2."""
        strayed = np.einsum("tij,tj->ti", off(self.network.bases), self.leaving)
        return float(np.sum(strayed**2) + self.network.c * np.sum(self.controls**2)) / 2

    @property
    def projections(self) -> Array:
        """Each Pₜ as a matrix."""
        return np.array([self._matrix(each) for each in self.healed.law.projections])

    @property
    def kept(self) -> Array:
        """Each I − Kₜ as a matrix."""
        steer = self.healed.law.steer
        return np.array([self._matrix(partial(steer, t)) for t in range(self.network.depth)])

    def _matrix(self, step: Callable[[Tensor], Tensor]) -> Array:
        return apply(step, np.eye(self.network.size)).T
