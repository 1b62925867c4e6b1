"""Cases under the shipped controllers and embeddings, so that claims test those."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._internal.progress.display import showing
from selfhealing._internal.registry.lookup import Spec, build
from selfhealing.api.control import Controller, Law, Rollout, Site, Steer, System
from selfhealing.api.data import Samples, Splits
from selfhealing.harness.healing.heal import heal
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.rollout import bind
from selfhealing.plugins.embeddings.pca import PCA
from selfhealing.theory.control.draws import Array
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
    with showing("nothing"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*healing costs")  # of labels that mean nothing
        return heal(model, data, sites=sites, embedding=embedding, controller=controller)


def spanning(point: Array, basis: Array) -> Array:
    """Data that span point + span(basis) and nothing else."""
    return np.asarray(point + np.vstack([basis.T, -basis.T, np.zeros_like(point)]))


def _fitted(network: Network, controller: Controller) -> tuple[Law, Rollout]:
    first, blocks = network.bases[0], [linear(layer) for layer in network.layers]
    healed = healed_on(blocks, spanning(network.clean, first), PCA(rank=first.shape[1]), controller)
    return healed.law, bind(
        healed.model, healed.sites, [torch.tensor(network.clean + network.z)[None]], {}
    )


def _given(network: Network, controller: Controller) -> tuple[Law, Rollout]:
    def run(state: Tensor, steer: Steer) -> Tensor:
        for t, layer in enumerate(torch.tensor(network.layers)):
            state = steer(t, state) @ layer.T
        return state

    clean = torch.tensor(network.clean)[None, None]
    sites = [Site(str(t), (), network.size) for t in range(network.depth)]
    data = Samples.of(clean, torch.zeros(1))
    system = System(
        sites,
        lambda inputs: Rollout(partial(run, inputs)),
        lambda: iter([(clean, None)]),
        lambda: Splits(data, data, ()),
    )
    with torch.random.fork_rng(devices=[]):
        law = controller.prepare(system)([subspace(0 * network.z, each) for each in network.bases])
    return law, system.rollout(clean + torch.tensor(network.z))


class ControlledNetwork:
    """A network under a shipped controller.

    If `fitted`, it goes through `heal` as an nn.Module, and PCA finds its subspaces from data.
    Subspaces that aren't invariant fit no data, so those are always handed to the controller.
    """

    def __init__(
        self, network: Network, controller: str | Controller, fitted: bool = False
    ) -> None:
        """A controller's name stands for it at the network's price."""
        close = _fitted if fitted and network.invariant else _given
        if isinstance(controller, str):
            controller = build("controller", {"name": controller, "c": network.c})
        assert not isinstance(controller, str)
        self.network = network
        self.law, rollout = close(network, controller)
        states: dict[int, tuple[Tensor, Tensor]] = {}  # of the last rollout, if a solver has many

        def watched(steer: Steer) -> Any:
            def watch(index: int, state: Tensor) -> Tensor:
                states[index] = state.clone(), (steered := steer(index, state)).clone()
                return steered

            return rollout(watch)

        with torch.no_grad():
            output = self.law(replace(rollout, run=watched)).flatten().numpy()
        arriving, leaving = (
            [state.detach().flatten().numpy() for state in side]
            for side in zip(*states.values(), strict=True)
        )
        self.arriving: Array = np.array([*arriving, output])
        """xₜ for t = 0 to T."""
        self.leaving: Array = np.array(leaving)
        """xₜ + uₜ for t = 0 to T − 1."""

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
        strayed = self.network.strayed(self.leaving)
        return float(np.sum(strayed**2) + self.network.c * np.sum(self.controls**2)) / 2

    @property
    def projections(self) -> Array:
        """Each Pₜ as a matrix."""
        return np.array([self._matrix(each) for each in self.law.projections])

    @property
    def kept(self) -> Array:
        """Each I − Kₜ as a matrix."""
        steer = self.law.steer
        return np.array([self._matrix(partial(steer, t)) for t in range(self.network.depth)])

    def _matrix(self, step: Callable[[Tensor], Tensor]) -> Array:
        return apply(step, np.eye(self.network.size)).T
