"""Choosing a model on the held-out rows without spoiling their verdict.

A linear model's weights can move along a line: from the unconstrained model at strength 0, through
the trained one at 1, to corrections that overshoot. Points on it are tested from the strongest to
the weakest, in an order that the training rows fix, and the last that passes is kept. A false claim
needs the first point that breaks a level to pass, so all the tests share one risk. This is the
fixed-sequence testing of Learn then Test (Angelopoulos et al., 2021).

A constraint that the correction itself strains, such as the other side of a disparity, is tested
from the weakest point on, at a small risk of its own.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from selfhealing.api.measurement import Reading, measured
from selfhealing.api.requirements import Part, Requirement, Task
from selfhealing.harness.verdicts.intervals import SumOfMeans, estimates_of
from selfhealing.harness.verdicts.margins import SamplingMargins
from selfhealing.harness.verdicts.means import Array

_STRAINED, _FALLBACK = 0.05, 0.05
"""Shares of the risk: for strained constraints, and for the trained model if no point passes."""
_SURVEYED = np.linspace(0, 2, 9)
"""The strengths at which the training rows are measured."""
_POINTS = 32
_SURE = 2.5
"""In standard errors: how safely the first point should pass."""


def weakest_that_passes(
    model: nn.Module,
    unconstrained: Callable[[], nn.Module],
    task: Task,
    requirements: Sequence[Requirement],
    margins: SamplingMargins,
    tolerance: float,
) -> float:
    """Move `model` to that point, and give the confidence at which it is then to be judged."""
    readings = measured(model, task, task.train, requirements).readings
    errors = zip(*map(margins.errors, readings), strict=True)
    width, trained, held = (torch.cat(each).numpy() for each in errors)
    levels = np.array([each.level + tolerance for each in requirements for _ in each.names])
    room = levels - np.concatenate([each.values for each in readings])
    if (
        not all(each.isfinite().all() for each in map(margins, readings))
        or (width > 3 * room).any()
    ):
        return margins.confidence  # there are too few rows for any point, so no risk is set aside
    line = _Line(deepcopy(model), unconstrained(), model, task, requirements)
    strengths, strained = line.planned(levels, width + _SURE * np.hypot(trained, held), held)
    risk, estimates = 1 - margins.confidence, cache(line.held_out)
    main = risk * (1 - _FALLBACK - _STRAINED * strained.any())

    def passes(strength: float, which: NDArray[np.bool_], risk: float) -> bool:
        found = (estimates(strength)[at] for at in np.flatnonzero(which))
        bounds = [e.bound(np.array([risk]), upper=True)[0] if e else np.inf for e in found]
        return bool((bounds <= levels[which]).all())

    passed = list(takewhile(lambda each: passes(each, ~strained, main), strengths))
    weaker = strengths[max(0, len(passed) - 1) :]
    if passed and all(passes(each, strained, risk * _STRAINED) for each in weaker):
        vector_to_parameters(line.weights(passed[-1]), model.parameters())
        return 1 - main
    return 1 - risk * _FALLBACK


@dataclass(frozen=True)
class _Line:
    probe: nn.Module
    """A copy of the model, which takes each point's weights in turn."""
    free: nn.Module
    trained: nn.Module
    task: Task
    requirements: Sequence[Requirement]

    def weights(self, strength: float) -> Tensor:
        ends = (
            parameters_to_vector(each.parameters()).detach() for each in (self.free, self.trained)
        )
        return next(ends).lerp(next(ends), strength)

    def readings(self, strength: float, part: Part) -> list[Reading]:
        vector_to_parameters(self.weights(strength), self.probe.parameters())
        return measured(self.probe, self.task, part, self.requirements).readings

    def held_out(self, strength: float) -> list[SumOfMeans | None]:
        part = self.task.held_out
        assert part is not None
        return [x for each in self.readings(strength, part) for x in estimates_of(each, len(part))]

    def planned(
        self, levels: Array, safety: Array, error: Array
    ) -> tuple[list[float], NDArray[np.bool_]]:
        """From the training rows alone: the strengths to test, and the strained constraints."""
        found = [
            torch.cat([r.values for r in self.readings(s, self.task.train)]) for s in _SURVEYED
        ]
        fine = np.linspace(0, _SURVEYED[-1], 201)
        slack = np.stack([np.interp(fine, _SURVEYED, x) for x in torch.stack(found).T], 1) - levels
        one = int(fine.searchsorted(1))
        strained = (slack[one] > slack[0] + error) & (slack[0] + safety < 0)
        if strained.all():
            strained[:] = False
        shortfall = (slack / safety.clip(min=1e-12))[:, ~strained].max(1).clip(min=-1)
        strongest = one + int(shortfall[one:].argmin())
        weakest = min(one, int(np.argmax([*(slack.max(1) <= 0), True])))
        return np.unique(np.linspace(fine[strongest], fine[weakest], _POINTS))[
            ::-1
        ].tolist(), strained
