"""Corollaries 5.5.1 and 5.5.2: how far apart two discounted distributions of states are."""

from functools import partial

import numpy as np

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most
from selfhealing.theory.retention.mdp import PROCESSES, Process, root_kl


def _by_kernel(case: Process, with_odds: bool = True) -> Comparisons:
    pairs = (case.surrogate, case.new), (case.true, case.old)
    first, second = ((1 - case.discount) * case.visits(*pair) for pair in pairs)
    change = second @ (case.kernel(*pairs[0]) - case.kernel(*pairs[1]))
    factor = case.discount / (1 - case.discount if with_odds else 1)
    yield at_most("the distance", np.abs(first - second).sum(), factor * np.abs(change).sum())


def _by_policy(case: Process, pinsker: float = 2**0.5) -> Comparisons:
    new, old = ((1 - case.discount) * case.visits(case.true, p) for p in (case.new, case.old))
    bound = pinsker * case.discount / (1 - case.discount) * old @ root_kl(case.new, case.old)
    yield at_most("the distance", np.abs(new - old).sum(), bound)


class VisitDistance:
    source = "Corollary 5.5.1"

    def checks(self) -> Checks:
        yield Check(
            "‖d − d′‖₁ ≤ γ/(1 − γ)·‖(P − P′)d′‖₁",
            PROCESSES,
            _by_kernel,
            wrong={"γ for γ/(1 − γ)": partial(_by_kernel, with_odds=False)},
        )


class VisitDivergence:
    source = "Corollary 5.5.2"

    def checks(self) -> Checks:
        yield Check(
            "‖d − d′‖₁ ≤ √2·γ/(1 − γ)·E_d′[√KL]",
            PROCESSES,
            _by_policy,
            wrong={"half that bound": partial(_by_policy, pinsker=0.5**0.5)},
        )
        yield Misprint(
            "‖d − d′‖₁ ≤ γ/(1 − γ)·E_d′[√KL]",
            PROCESSES,
            partial(_by_policy, pinsker=1),
            correction="Pinsker's inequality has a factor √2",
        )
