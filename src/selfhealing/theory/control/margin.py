"""Proposition 3.2.1: projecting onto a subspace widens a random linear classifier's margin."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import exp, lgamma, log, sqrt

import numpy as np
import torch
from hypothesis import strategies as st
from scipy.special import betainc

from selfhealing.api.claim import Check, Checks, Comparisons, Curve, Plot, at_most, equal
from selfhealing.plugins.controllers.gains import Greedy
from selfhealing.plugins.embeddings.pca import PCA
from selfhealing.theory.control.draws import SEEDS, Array, Sampler
from selfhealing.theory.control.shipped import healed_on, linear, spanning

CLASSIFIERS = 4000
FALSE_ALARM = 1e-9
"""The most probability with which one comparison of a sample fails by chance."""


@dataclass(frozen=True)
class Space:
    size: int
    rank: int
    seed: int


@st.composite
def _spaces(draw: st.DrawFn) -> Space:
    size = draw(st.integers(1, 16))
    return Space(size, draw(st.integers(0, size)), draw(SEEDS))


def ratios(space: Space) -> Array:
    """dₑ/d_M for each classifier.

    A point's margin is its score over the norm of the score's gradient. Projection leaves the
    score of a point in the subspace as it was, so the ratio is that of the two gradients.
    """
    sampler = Sampler(np.random.default_rng(space.seed))
    points = spanning(np.zeros(space.size), sampler.basis(space.size, space.rank))
    normals = sampler.array(CLASSIFIERS, space.size) / sqrt(space.size)
    healed = healed_on([linear(normals)], points, PCA(rank=space.rank), Greedy(c=0))
    gradients = healed(torch.eye(space.size, dtype=torch.float64)).numpy()
    return np.asarray(np.linalg.norm(gradients, axis=0) / np.linalg.norm(normals, axis=1))


def expectation(size: int, rank: int) -> float:
    """The mean of the square root of a Beta(r/2, (d − r)/2) variable."""
    if not rank:
        return 0.0
    return exp(
        lgamma((rank + 1) / 2) + lgamma(size / 2) - lgamma(rank / 2) - lgamma((size + 1) / 2)
    )


def allowance(size: int, rank: int) -> float:
    """How far the sample mean may stray, by Bernstein's inequality for values in [0, 1]."""
    variance = max(0.0, rank / size - expectation(size, rank) ** 2)
    level = log(2 / FALSE_ALARM) / CLASSIFIERS
    return sqrt(2 * variance * level) + 2 * level / 3


def _bounded(space: Space, power: float = 0.5) -> Comparisons:
    lowest = ratios(space).mean() - allowance(space.size, space.rank)
    yield at_most("the mean ratio's lower limit", lowest, (space.rank / space.size) ** power)


def _distributed(space: Space, attained: bool = False, extra: int = 0) -> Comparisons:
    size, rank, sample = space.size, space.rank, np.sort(ratios(space))
    mean = sqrt(rank / size) if attained else expectation(size, rank)
    yield equal("the mean ratio", sample.mean(), mean, allowance(size, rank))
    if rank in (0, size):
        yield equal("the ratio", sample, rank / size)
        return
    shares = betainc(rank / 2, (size - rank + extra) / 2, np.minimum(sample**2, 1))
    band = sqrt(log(2 / FALSE_ALARM) / (2 * CLASSIFIERS))  # Dvoretzky–Kiefer–Wolfowitz
    yield equal(
        "the distribution function", np.arange(1, CLASSIFIERS + 1) / CLASSIFIERS, shares, band
    )


class MarginRatio:
    """dₑ is the margin without projection, and d_M the margin with it, of a point in the subspace.

    The classifiers are linear, with Gaussian weights. The squared ratio is Beta(r/2, (d − r)/2), so
    the mean is exactly Γ((r+1)/2)Γ(d/2) / (Γ(r/2)Γ((d+1)/2)).

    Each case measures 4,000 classifiers through `heal`, with d up to 16. The sample mean may stray
    by what Bernstein's inequality allows (under 0.04), and the distribution function by the
    Dvoretzky–Kiefer–Wolfowitz band (0.052). Each comparison has a false-alarm rate of at most 1e-9:
    3e-7 for a default run, and 1.5e-5 with `--examples 5000`.
    """

    source = "Proposition 3.2.1"

    def checks(self) -> Checks:
        chance = f"(false-alarm rate {FALSE_ALARM:g} for each comparison)"
        yield Check(
            f"The mean of dₑ/d_M over random classifiers is at most √(r/d) {chance}",
            _spaces(),
            _bounded,
            wrong={"r/d for √(r/d)": partial(_bounded, power=1)},
        )
        yield Check(
            f"The squared ratio is Beta(r/2, (d − r)/2), with the mean that implies {chance}",
            _spaces(),
            _distributed,
            wrong={
                "the mean equals √(r/d)": partial(_distributed, attained=True),
                "Beta(r/2, (d − r + 1)/2)": partial(_distributed, extra=1),
            },
        )

    def plots(self, seed: int) -> Iterator[Plot]:
        shares = np.linspace(0, 1, 200)
        curves = [Curve("bound √(r/d)", shares.tolist(), np.sqrt(shares).tolist())]
        for size in (4, 16):
            ranks = range(size + 1)
            exact = [expectation(size, rank) for rank in ranks]
            measured = [float(ratios(Space(size, rank, seed)).mean()) for rank in ranks]
            curves.append(Curve(f"d = {size}", [rank / size for rank in ranks], exact, measured))
        caption = f"The mean margin ratio of {CLASSIFIERS:,} random linear classifiers."
        yield Plot(caption, "r/d", "margin without projection / with it", curves)
