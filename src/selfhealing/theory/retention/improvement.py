"""Theorem 5.2.1: an update that maximises the surrogate's penalised value."""

from functools import partial
from itertools import product

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most
from selfhealing.theory.retention.mdp import PROCESSES, Process, root_kl


def _updated(case: Process, allowance: bool = True, exact: bool = False) -> Comparisons:
    """Maximise over three policies and two systems, the old policy and the truth among them.

    With `exact`, the error is measured on the states that each candidate policy visits.
    """
    policies = (case.old, (case.old + case.new) / 2, case.new)
    pairs = list(product((case.true, case.surrogate), policies))
    lipschitz = max(case.lipschitz(*pair) for pair in pairs)
    scores = [
        case.value(moves, policy)
        - case.discount * lipschitz * case.error(moves, policy, policy if exact else case.old)
        for moves, policy in pairs
    ]
    _, chosen = pairs[scores.index(max(scores))]
    kappa = max(float(root_kl(case.old, policy).max()) for policy in policies)
    fall = case.value(case.true, case.old) - case.value(case.true, chosen)
    yield at_most("the fall in value", fall, case.drift(lipschitz, kappa) if allowance else 0, 1e-7)


class Improvement:
    """A surrogate can invent a reward in a state that the old policy seldom visits.

    That costs it almost no penalty, which is why `optimal-control` tries each update in the
    simulator, and takes back one that does worse.
    """

    source = "Theorem 5.2.1"

    def checks(self) -> Checks:
        never_falls = partial(_updated, allowance=False)
        yield Check(
            "The update lowers the true value by at most 2√2·γ²·L·B·κ/(1 − γ)²",
            PROCESSES,
            _updated,
            wrong={"by nothing": never_falls},
        )
        yield Check(
            "It never lowers the value if the error is measured where the new policy goes",
            PROCESSES,
            partial(never_falls, exact=True),
            wrong={"where the old policy goes": never_falls},
        )
        yield Misprint(
            "The update never lowers the true value",
            PROCESSES,
            never_falls,
            correction="A surrogate may be wrong where the old policy rarely goes: value can fall",
        )
