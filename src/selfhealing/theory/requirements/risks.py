"""The shipped soft objectives: their order, their limits, and CVaR's variational form."""

from functools import partial

import numpy as np
import torch
from hypothesis import strategies as st

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most, equal
from selfhealing.plugins.trainers.risks import cvar, log_sum_exp, lp_norm
from selfhealing.theory.control.draws import Array

_LOSSES = st.lists(st.integers(0, 20), min_size=2, max_size=8).map(lambda each: np.array(each) / 4)
_TAILS = st.tuples(_LOSSES, st.integers(1, 20).map(lambda each: each / 20))
_PATHS = {
    "log-sum-exp": (log_sum_exp, (1e-6, 0.5, 3, 1e7)),
    "Lp": (lp_norm, (1, 2, 7, 1e7)),
    "CVaR": (cvar, (1, 0.6, 0.3, 0)),
}


def _ordered(losses: Array, sign: int = 1, top: float = 1.0) -> Comparisons:
    for name, (risk, settings) in _PATHS.items():
        path = np.array([float(risk(torch.tensor(losses), each)) for each in settings])
        yield at_most(f"{name} before its next setting", sign * path[:-1], sign * path[1:])
        ends = [losses.mean(), np.quantile(losses, top)]
        yield equal(f"the limits of {name}", path[[0, -1]], ends, 1e-5)


class Ordering:
    source = "Slides on softer robustness"

    def checks(self) -> Checks:
        yield Check(
            "Log-sum-exp, Lp and CVaR each rise from the mean loss to the largest",
            _LOSSES,
            _ordered,
            wrong={
                "they fall": partial(_ordered, sign=-1),
                "they end at the 0.9 quantile": partial(_ordered, top=0.9),
            },
        )


def _objective(losses: Array, threshold: float, share: float) -> float:
    return float(threshold + (losses - threshold).clip(min=0).mean() / share)


def _minimum(case: tuple[Array, float], scaled: bool = True) -> Comparisons:
    losses, rho = case
    least = min(_objective(losses, each, rho if scaled else 1) for each in losses)  # at a kink
    yield equal("CVaR", cvar(torch.tensor(losses), rho), least)
    quantile = np.quantile(losses, 1 - rho, method="inverted_cdf")
    yield at_most("the 1 − ρ quantile", quantile, least)


def _descended(case: tuple[Array, float], printed: bool = False) -> Comparisons:
    (losses, rho), threshold = case, 0.0
    least = _objective(losses, threshold, rho)
    for step in range(1, 101):
        slope = (
            (losses.mean() - threshold) / rho if printed else 1 - (losses > threshold).mean() / rho
        )
        threshold -= rho * slope / step**0.5 if printed else np.sign(slope) * 2 / step
        least = min(least, _objective(losses, threshold, rho))
    yield equal("the least value seen", least, cvar(torch.tensor(losses), rho), 0.02 / rho)


class Variational:
    source = "Slides on probabilistic robustness and risk"

    def checks(self) -> Checks:
        yield Check(
            "The top share ρ has the mean min over α of α + E[(ℓ − α)₊]/ρ, over the quantile",
            _TAILS,
            _minimum,
            wrong={"without 1/ρ": partial(_minimum, scaled=False)},
        )
        yield Check(
            "Steps against the slope 1 − P(ℓ > α)/ρ reach that minimum",
            _TAILS,
            _descended,
            wrong={"so do steps against (ℓ − α)/ρ": partial(_descended, printed=True)},
        )
        yield Misprint(
            "α ← α − (η/ρ)(ℓ − α) finds the minimum",
            _TAILS,
            partial(_descended, printed=True),
            correction="Step against 1 − 1[ℓ > α]/ρ; the printed rule runs away from the losses",
        )
