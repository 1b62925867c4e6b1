"""Problems with a few candidates, which enumeration solves."""

from functools import partial
from itertools import combinations

import numpy as np
import torch
from hypothesis import strategies as st

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most, equal
from selfhealing.plugins.trainers.lagrangian.multipliers import weighted

Candidates = list[tuple[int, int]]
"""Each one's loss and constraint value. The first meets the level."""

LEVEL = 4
_LOSS = st.integers(0, 9)
_CANDIDATES = st.builds(
    lambda first, rest: [first, *rest],
    st.tuples(_LOSS, st.integers(1, LEVEL)),
    st.lists(st.tuples(_LOSS, st.integers(1, 9)), min_size=1, max_size=4),
)


def _dual_optimum(candidates: Candidates, level: int) -> float:
    """The dual is piecewise linear: its maximum is at 0, at a crossing, or far out."""
    crossings = [(a - b) / (h - g) for (a, g), (b, h) in combinations(candidates, 2) if g != h]

    def dual(price: float) -> float:
        terms = torch.tensor([[[g - level]] for _, g in candidates], dtype=torch.float64)
        weight = torch.tensor([price], dtype=torch.float64)
        return min(
            f + float(weighted(t, weight)) for (f, _), t in zip(candidates, terms, strict=True)
        )

    return max(dual(price) for price in {0.0, 100.0, *crossings} if price >= 0)


def _gap(candidates: Candidates, level: int = LEVEL, closed: bool = False) -> Comparisons:
    best = min(loss for loss, value in candidates if value <= LEVEL)
    yield (equal if closed else at_most)("the dual optimum", _dual_optimum(candidates, level), best)


class WeakDuality:
    source = "Slides on duality and on constrained learning for robustness"

    def checks(self) -> Checks:
        yield Check(
            "max over λ ≥ 0 of min loss + λ(g − c) is at most the least loss with g ≤ c",
            _CANDIDATES,
            _gap,
            wrong={"there is never a gap": partial(_gap, closed=True)},
        )
        yield Misprint(
            "The dual of robust learning is max over λ ≥ 0 of min loss + λ·g",
            _CANDIDATES,
            partial(_gap, level=0),
            correction="Subtract the level from g; without it λ grows for ever",
        )


_COSTS = {(0.5, 0.5): 1 / 16, (1.0, 1.0): 1 / 8, (1.0, 0.0): 1 / 4}
_MEANS = st.builds(
    lambda size, seed: float(np.mean(np.random.default_rng(seed).uniform(-0.5, 0.5, size))),
    st.sampled_from([100, 1000, 10_000]),
    st.integers(0, 2**32),
)


def _optimum(mean: float, room: float = 0.0, sign: int = 1) -> float:
    feasible = [
        cost
        for (first, second), cost in _COSTS.items()
        if second * mean <= first - 1 + room and -first * mean <= sign * (1 - second) + room
    ]
    return min(feasible, default=np.inf)


def _lost(mean: float, expected: float = 1 / 4, sign: int = 1) -> Comparisons:
    yield equal("the true optimum", _optimum(0.0, sign=sign), 1 / 8)
    yield equal("the empirical optimum", _optimum(mean, sign=sign), expected)


def _relaxed(mean: float, multiple: float = 1.0) -> Comparisons:
    yield equal("the relaxed optimum", _optimum(mean, room=multiple * abs(mean)), 1 / 8)


class Empirical:
    source = "Slides: ECRM is not a PACC learner"

    def checks(self) -> Checks:
        yield Check(
            "Under θ₂τ ≤ θ₁ − 1 and −θ₁τ ≤ 1 − θ₂ the optimum is 1/8, and from any sample 1/4",
            _MEANS,
            _lost,
            wrong={"a sample finds 1/8": partial(_lost, expected=1 / 8)},
        )
        yield Check(
            "Relaxing both levels by the sample's error restores 1/8",
            _MEANS,
            _relaxed,
            wrong={"half that error is enough": partial(_relaxed, multiple=0.5)},
        )
        yield Misprint(
            "The second constraint is −θ₁τ ≤ θ₂ − 1",
            _MEANS,
            partial(_lost, sign=-1),
            correction="Write 1 − θ₂; as printed, a sample leaves no feasible point at all",
        )
