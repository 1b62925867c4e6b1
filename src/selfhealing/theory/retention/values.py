"""Lemma 5.5.1 and Propositions 5.5.1 and 5.5.2: how far a surrogate's value is from the truth."""

from functools import partial

from selfhealing.api.claim import Check, Checks, Comparisons, Misprint, at_most, equal
from selfhealing.theory.retention.mdp import PROCESSES, Process, root_kl


def _gap(case: Process) -> float:
    return case.value(case.true, case.new) - case.value(case.surrogate, case.new)


def _telescoped(case: Process, normalised: bool = False) -> Comparisons:
    change = case.kernel(case.true, case.new) - case.kernel(case.surrogate, case.new)
    visits = case.visits(case.true, case.new) * (1 - case.discount if normalised else 1)
    expected = case.discount * visits @ change @ case.values(case.surrogate, case.new)
    yield equal("the difference in value", _gap(case), expected)


def _bounded(case: Process, of_truth: bool = False, share: float = 1.0) -> Comparisons:
    lipschitz = case.lipschitz(case.true if of_truth else case.surrogate, case.new)
    bound = case.discount * lipschitz * case.error(case.surrogate, case.new, case.new)
    yield at_most("the error in value", abs(_gap(case)), share * bound)


def _referred(case: Process, printed: bool = False, share: float = 1.0) -> Comparisons:
    lipschitz = case.lipschitz(case.surrogate, case.new)
    seen = case.discount * lipschitz * case.error(case.surrogate, case.new, case.old)
    drift = case.drift(lipschitz, float(root_kl(case.new, case.old).max()), printed)
    yield at_most("the error in value", abs(_gap(case)), seen + share * drift)


class ValueDifference:
    source = "Lemma 5.5.1"

    def checks(self) -> Checks:
        yield Check(
            "Two systems' values differ by γ times the ρ-weighted difference of one step",
            PROCESSES,
            _telescoped,
            wrong={"ρ has mass 1": partial(_telescoped, normalised=True)},
        )


class ValueBound:
    source = "Proposition 5.5.1"

    def checks(self) -> Checks:
        yield Check(
            "The error in value is at most γ·L·E_ρ‖F − F*‖, with L that of the surrogate's value",
            PROCESSES,
            _bounded,
            wrong={"half that bound": partial(_bounded, share=0.5)},
        )
        yield Misprint(
            "The same holds with the L of the true system's value",
            PROCESSES,
            partial(_bounded, of_truth=True),
            correction="L must bound the surrogate's value function",
        )


class ReferenceBound:
    source = "Proposition 5.5.2"

    def checks(self) -> Checks:
        yield Check(
            "With ρ from a policy within √KL ≤ κ, the bound grows by 2√2·γ²·L·B·κ/(1 − γ)²",
            PROCESSES,
            _referred,
            wrong={"it doesn't grow": partial(_referred, share=0)},
        )
        yield Misprint(
            "It grows by 2·B·κ·γ/(1 − γ)",
            PROCESSES,
            partial(_referred, printed=True),
            correction="The term lacks γ·L, the mass of ρ, and Pinsker's √2",
        )
