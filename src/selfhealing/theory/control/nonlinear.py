"""Theorem 3.4.2 and the linearisation error behind it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
from hypothesis import strategies as st

from selfhealing.api.claim import Check, Checks, Comparisons, Curve, Misprint, Plot, at_most, equal
from selfhealing.theory.control.draws import Array, Sampler, norm
from selfhealing.theory.control.linear import bound_terms, growth, squared_bound
from selfhealing.theory.control.manifolds import Bend, Curved, Manifold, curved
from selfhealing.theory.control.networks import (
    INVARIANCE,
    INVERTIBLE,
    ORTHOGONAL,
    ORTHOGONAL_UNRELATED,
    Network,
    illustration,
)

_Test = Callable[[Curved], Comparisons]


def _coefficients(case: Curved) -> tuple[Array, Array, Array]:
    """‖θₜ‖, kₜ‖θₜ‖ + 2βₜ and δₜ, for t = 0 to T − 1."""
    norms = np.array([norm(layer) for layer in case.linear.layers])
    sigma = np.array([manifold.bend.bound for manifold in case.manifolds])
    curving = 4 * sigma * (1 + 2 * sigma) * norms + [2 * bend.bound for bend in case.bends]
    return norms, curving, squared_bound(case.sized(1).linear)[:-1]


def remainder_bound(case: Curved) -> Array:
    """The factor on ε² in Proposition 3.7.4, for t = 0 to T."""
    sums = [0.0]
    for layer, curving, delta in zip(*_coefficients(case), strict=True):
        sums.append(sums[-1] * (layer + curving) + delta * curving)
    return np.array(sums)


def _admissible(cases: st.SearchStrategy[Curved], every: bool = True) -> st.SearchStrategy[Curved]:
    """`cases` with ε at or below 1, and within the condition at every horizon or at the last."""

    def sized(case: Curved, share: float) -> Curved:
        sums = remainder_bound(case)
        return case.sized(share / np.sqrt(max(1, sums.max() if every else sums[-1])))

    return st.builds(sized, cases, st.sampled_from([1, 0.1, 0.01]) | st.floats(0.01, 1))


def damped(beta: float, gain: float) -> Curved:
    """On a line, F₀ = x + βx²/2 and then F₁ = gain·(x + x²/2). Control does nothing."""
    one, none = np.ones((1, 1)), np.ones((1, 0))
    network = Network(np.array([one, gain * one]), np.array([one, one]), 1, np.zeros(1), np.ones(1))
    line = Manifold(np.zeros(1), one, none, Bend(0, none.T, 0))
    return Curved(network, [line, line], [Bend(beta, one, 0), Bend(gain, one, 0)], shipped=True)


_SMOOTH = curved(ORTHOGONAL | INVERTIBLE)
_DAMPED = st.builds(
    damped, st.sampled_from([1, 10, 100, 1000]), st.sampled_from([1, 0.1, 0.01, 0.001])
)
_CASES = _admissible(st.integers(0, 9).flatmap(lambda pick: _DAMPED if pick == 9 else _SMOOTH))
_UNRELATED = _admissible(curved(ORTHOGONAL_UNRELATED.map(lambda network: replace(network, c=0.1))))


def _each_layer(what: str, measured: Array, bound: Array) -> Comparisons:
    for t in range(1, len(measured)):
        yield at_most(f"{what} at layer {t}", measured[t], bound[t])


def _step(case: Curved, carried: float = 1, fresh: float = 1) -> Comparisons:
    errors = np.linalg.norm(case.remainders(), axis=1)
    (norms, curving, delta), last = _coefficients(case), carried * errors[:-1]
    bound = norms * last + curving * (last**2 + fresh * delta * norm(case.linear.z) ** 2)
    yield from _each_layer("the linearisation error", errors, np.append(0, bound))


def _remainder(case: Curved, power: int = 2, share: float = 1) -> Comparisons:
    bound = share * remainder_bound(case) * norm(case.linear.z) ** power
    yield from _each_layer(
        "the linearisation error", np.linalg.norm(case.remainders(), axis=1), bound
    )


def _total(case: Curved, remainder: float = 1, first_term: int = 0) -> Comparisons:
    linear = growth(case.linear) * np.sqrt(bound_terms(case.linear)[first_term:]).sum(0)
    bound = linear + remainder * remainder_bound(case) * norm(case.linear.z) ** 2
    yield from _each_layer("the error", np.linalg.norm(case.deviations(), axis=1), bound)


def _second_order(case: Curved, order: int = 2) -> Comparisons:
    """Halving a small ε quarters the remainder, give or take 1% and rounding."""
    epsilon = 1e-5
    whole, half = (case.sized(size).remainders()[-1] for size in (epsilon, epsilon / 2))
    scale = norm(whole) + epsilon**2
    yield equal("an entry of the scaled remainder", 2**order * half / scale, whole / scale, 0.01)


def _last_horizon(test: _Test) -> Misprint[Curved]:
    return Misprint(
        "The bound holds if ε meets the condition at the last horizon",
        _admissible(_DAMPED, every=False),
        test,
        "Ask for the condition at every horizon up to T.",
    )


def _any_manifolds(test: _Test) -> Misprint[Curved]:
    return Misprint("The bound holds whatever the tangent spaces", _UNRELATED, test, INVARIANCE)


class LinearisationStep:
    """kₜ = 4σₜ(1 + 2σₜ). The proof uses Equation 4.7's invalid split, but no case refutes it."""

    source = "Proposition 3.7.3"

    def checks(self) -> Checks:
        yield Check(
            "eₜ₊₁ ≤ ‖θₜ‖eₜ + (kₜ‖θₜ‖ + 2βₜ)(eₜ² + δₜε²)",
            _CASES,
            _step,
            wrong={
                "without the terms in eₜ": partial(_step, carried=0),
                "a tenth of δₜ": partial(_step, fresh=0.1),
            },
        )
        yield _any_manifolds(_step)


class LinearisationError:
    source = "Proposition 3.7.4"

    def checks(self) -> Checks:
        wrong = {
            "ε³ for ε²": partial(_remainder, power=3),
            "a fiftieth of the bound": partial(_remainder, share=0.02),
        }
        yield Check(
            "The linearisation error is at most the stated sum times ε²", _CASES, _remainder, wrong
        )
        yield _last_horizon(_remainder)


class NonlinearError:
    """For a small perturbation, a nonlinear network behaves almost like its linearisation.

    Let the layers' Hessians be bounded by βₜ, and those of the functions fₜ that define the
    manifolds by σₜ. For ‖z‖ = ε ≤ 1, the error is at most the linearised network's bound plus Sₜε²,
    where

        S₀ = 0,   Sₜ₊₁ = (‖θₜ‖ + mₜ)Sₜ + mₜδₜ,   mₜ = 4σₜ(1 + 2σₜ)‖θₜ‖ + 2βₜ

    and δₜ is Theorem 3.4.1's bound for z/ε. Cases bend layers and subspaces by parabolas and
    cosines, whose Hessian bounds are known. They use either the minimiser of the running loss, or
    the `greedy` controller with the nearest point as its projection. A second check halves ε from
    1e-5, and finds the remainder quartered to within 1%.

    With f scaled by 0.1 and c = 1, control keeps 0.99 of the error instead of 0.5. With the
    condition Sₜε² ≤ 1 at the last horizon only, F₀ = x + 500x², F₁ = 0.001(x + x²/2) and ε = 0.4
    give the error 3.31 against the bound 0.96.
    """

    source = "Theorem 3.4.2"

    def checks(self) -> Checks:
        yield Check(
            "The error is at most the linear bound plus the stated sum times ε²",
            _CASES,
            _total,
            wrong={
                "without the term in ε²": partial(_total, remainder=0),
                "without the term in z⊥": partial(_total, first_term=1),
            },
        )
        yield Check(
            "What the linearised loop misses shrinks as ε²",
            _SMOOTH,
            _second_order,
            wrong={
                "as ε": partial(_second_order, order=1),
                "as ε³": partial(_second_order, order=3),
            },
        )
        yield _last_horizon(_total)
        yield _any_manifolds(_total)
        yield Misprint(
            "The bound holds for any submersion f",
            _admissible(_SMOOTH).map(lambda case: replace(case, scale=0.1, shipped=False)),
            lambda case: islice(_total(case), 1, None),  # the printed bound starts at layer 2
            "Assume that f′ has orthonormal rows at the clean state.",
        )

    def plots(self, seed: int) -> Iterator[Plot]:
        network, sampler = illustration(seed, c=1, depth=3), Sampler(np.random.default_rng(seed))
        points = network.products @ network.clean
        manifolds = [
            Manifold.through(point, basis, sampler, sigma=0.5, omega=1)
            for point, basis in zip(points, network.bases, strict=False)
        ]
        bends = [Bend(1, sampler.orthogonal(network.size), 1) for _ in manifolds]
        case, sizes = Curved(network, manifolds, bends, shipped=True), np.logspace(-4, -1, 10)
        measured = [norm(case.sized(size).remainders()[-1]) for size in sizes]
        squares, x = sizes**2, sizes.tolist()
        curves = [
            Curve("bound", x, (remainder_bound(case)[-1] * squares).tolist()),
            Curve(
                "ε² through the first dot",
                x,
                (measured[0] * squares / squares[0]).tolist(),
                measured,
            ),
        ]
        caption = "What the linearised loop misses after three curved layers."
        yield Plot(caption, "ε", "linearisation error", curves, log="xy")
