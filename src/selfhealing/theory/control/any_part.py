"""Claims that any controller or embedding must meet, whoever wrote it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st

from selfhealing._internal.registry.lookup import Spec, build, option_names
from selfhealing.api.claim import Check, Checks, Comparisons, at_most, equal
from selfhealing.api.control import (
    Controller,
    Embedding,
    Learnable,
    PairedController,
    SignalController,
    Site,
)
from selfhealing.api.errors import InputError
from selfhealing.theory.control.draws import SAMPLERS, SHAPES, Array
from selfhealing.theory.control.networks import ORTHOGONAL, Network
from selfhealing.theory.control.shipped import ControlledNetwork, apply, spanning

_TOLERANCE = 1e-6
"""Wide enough for a solver that stops early, or a part that works in single precision."""
_SHARE = 0.999
"""Of the variance. It takes every direction in which the clean states vary, and no other."""
_LEAST_PROGRESS = 1e-4
"""The share of the squared distance that must go. A greedy control at the highest price has 2%."""


class AnyController:
    """On orthogonal linear layers that carry a subspace along, as in Theorem 3.4.1.

    An option `c` is taken as the price of control in Equation 3.2, unless the loss has further
    signals, as `pid`'s has. It is drawn with each case, unless it is given.
    """

    source = "Section 3.4.1"

    def __init__(self, spec: Spec) -> None:
        self.controller = build("controller", spec, Controller)
        if isinstance(self.controller, PairedController):
            raise InputError(
                "the claims are about control towards a subspace, and this controller needs the "
                f"embedding {self.controller.embedding!r}: use sh.verify on a healed model"
            )
        has_other_loss = isinstance(self.controller, SignalController)
        self.has_price = "c" in option_names("controller", self.controller) and not has_other_loss

    def checks(self) -> Checks:
        cases = ORTHOGONAL
        if self.has_price and "c" in self.controller.model_fields_set:
            cases = cases.map(partial(replace, c=self.controller.c))
        yield Check(
            "A clean input gets no control",
            cases,
            lambda network: self._idle(replace(network, z=0 * network.z)),
            wrong={"nor does a perturbed one": self._idle},
        )
        yield Check(
            "No control moves a state away from its subspace, and together they bring it nearer",
            cases,
            self._nearer,
            wrong={"with each control reversed": partial(self._nearer, sign=-1)},
        )
        if self.has_price:
            yield Check(
                "At the price c, it costs no more than greedy control",
                cases,
                self._cheaper,
                wrong={"a tenth of greedy control's cost": partial(self._cheaper, share=0.1)},
            )

    def _loop(self, network: Network) -> ControlledNetwork:
        priced = self.controller
        if self.has_price:
            priced = priced.model_copy(update={"c": network.c})
        return ControlledNetwork(network, priced, fitted=True)

    def _idle(self, network: Network) -> Comparisons:
        yield equal("an entry of the controls", self._loop(network).controls, 0, _TOLERANCE)

    def _nearer(self, network: Network, sign: int = 1) -> Comparisons:
        loop = self._loop(network)
        before, after = (
            np.sum(network.strayed(states) ** 2, 1)
            for states in (loop.arriving[:-1], loop.arriving[:-1] + sign * loop.controls)
        )
        yield at_most("the squared distance after a control", after, before, _TOLERANCE)
        least = (1 - _LEAST_PROGRESS) * before[0]
        yield at_most("the squared distance at the last site", after[-1], least, _TOLERANCE)

    def _cheaper(self, network: Network, share: float = 1) -> Comparisons:
        greedy = ControlledNetwork(network, "greedy").cost
        yield at_most("the cost", self._loop(network).cost, share * greedy, _TOLERANCE)


@dataclass(frozen=True)
class States:
    """The clean states that an embedding is fitted to, and two others."""

    clean: Array
    state: Array
    other: Array


@st.composite
def _states(draw: st.DrawFn) -> States:
    (size, rank), sampler = draw(SHAPES), draw(SAMPLERS)
    return States(spanning(sampler.array(size), sampler.basis(size, rank)), *sampler.array(2, size))


class AnyEmbedding:
    """Fitted to clean states that span an affine subspace, and told to keep all of it."""

    source = "Equation 3.3"

    def __init__(self, spec: Spec) -> None:
        self.embedding = build("embedding", spec, Embedding)
        if isinstance(self.embedding, Learnable):
            raise InputError(
                "this embedding is trained, so it projects only roughly: sh.verify on a healed "
                "model measures how roughly"
            )

    def checks(self) -> Checks:
        yield Check(
            "Projecting a second time changes nothing",
            _states(),
            self._idempotent,
            wrong={"it adds 1": partial(self._idempotent, shift=1)},
        )
        yield Check(
            "No other state's projection is nearer to a state than its own",
            _states(),
            self._nearest,
            wrong={"each is further by 1": partial(self._nearest, margin=1)},
        )
        if not self.embedding.sized:
            yield Check(
                "With all of the variance kept, clean states stay as they are",
                _states(),
                self._keeps_clean,
                wrong={"they are doubled": partial(self._keeps_clean, factor=2)},
            )

    def _projection(self, case: States) -> Callable[[Array], Array]:
        fit = self.embedding.start(Site("input", (), len(case.state)))
        for batch in torch.tensor(case.clean)[:, None].split(3):
            fit.update(batch)
        return partial(torch.no_grad()(apply), fit.projection(_SHARE))

    def _idempotent(self, case: States, shift: float = 0) -> Comparisons:
        project = self._projection(case)
        twice = project(once := project(case.state))
        yield equal("an entry of the second projection", twice, once + shift, _TOLERANCE)

    def _nearest(self, case: States, margin: float = 0) -> Comparisons:
        points = self._projection(case)(np.vstack([case.state, case.other, case.clean]))
        own, *others = np.linalg.norm(points - case.state, axis=1)
        yield at_most("the distance to its own projection", own + margin, min(others), _TOLERANCE)

    def _keeps_clean(self, case: States, factor: float = 1) -> Comparisons:
        projected = self._projection(case)(case.clean)
        yield equal("an entry of a clean state", projected, factor * case.clean, _TOLERANCE)
