"""Small counter-examples whose numbers can be worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import block_diag

from selfhealing.theory.control.draws import Sampler, off
from selfhealing.theory.control.linear import squared_bound
from selfhealing.theory.control.manifolds import Manifold
from selfhealing.theory.control.networks import Network
from selfhealing.theory.control.nonlinear import _total, damped, remainder_bound
from selfhealing.theory.control.optimum import ControlProblem, minimiser
from selfhealing.theory.control.pid import Step
from selfhealing.theory.control.shipped import ControlledNetwork

I2, I3 = np.eye(2), np.eye(3)
E1, E2 = I2[:, :1], I2[:, 1:]
AXES = I3[:, :, None]


def plane(layers, bases, z):
    return Network(np.array(layers, float), np.array(bases), 1.0, np.zeros(2), np.array(z, float))


def test_unrelated_subspaces_break_the_linear_bound():
    network = plane([I2, I2], [E1, E2], [0, 1])
    assert ControlledNetwork(network, "greedy").errors[2] == pytest.approx(0.25)
    assert squared_bound(network)[2] == pytest.approx(0.0625)


def test_optimal_control_can_cost_less_and_err_more():
    network = plane([[[1, 4], [0, 1]], I2], [E1, E1], [-2, 1])
    greedy, optimal = (ControlledNetwork(network, name, fitted=True) for name in ("greedy", "lqr"))
    assert (greedy.errors[2], optimal.errors[2]) == pytest.approx((0.0625, 0.2))
    assert (greedy.cost, optimal.cost) == pytest.approx((0.3125, 0.3))


def test_an_uncentred_control_moves_a_clean_point():
    line = Manifold.through(I2[1], E1, Sampler(np.random.default_rng(0)), sigma=0, omega=0)
    assert line.flat(line.point, 1, centred=False) == pytest.approx([0, 0.5])
    assert line.flat(line.point, 1) == pytest.approx([0, 1])


def test_a_scaled_submersion_keeps_most_of_the_error():
    flat = damped(0, 0)
    point = Manifold.through(np.zeros(1), np.ones((1, 0)), Sampler(np.random.default_rng(0)), 0, 0)
    case = replace(flat, manifolds=[point, point], shipped=False)
    assert case.deviations()[1] == pytest.approx(0.5)
    assert replace(case, scale=0.1).deviations()[1] == pytest.approx(1 / 1.01)


def test_the_condition_at_the_last_horizon_is_not_enough():
    case = damped(beta=1000, gain=0.001).sized(0.4)
    assert remainder_bound(case)[2] * 0.4**2 < 1
    last = list(_total(case))[-1]
    assert (last.measured, last.predicted) == pytest.approx((3.31, 0.96), abs=0.005)


def test_three_orthogonal_bases_shrink_a_clean_state_to_a_third():
    problem = ControlProblem(I3[None], AXES[None], 1.0, I3[0])
    (control,), state = problem.feedback(problem.riccati()[1])
    assert np.linalg.eigvalsh(off(np.eye(4)[:3, :, None]).sum(0)) == pytest.approx([2, 2, 2, 3])
    assert state == pytest.approx(I3[0] / 3)

    step = Step(AXES, 1.0, I3[0], past_sum=I3[1] - I3[0], previous=I3[0] - I3[2])
    losses = [
        (np.sum(step.strayed(step.state + u + step.shifts) ** 2) + u @ u) / 2
        for u in (0 * control, control)
    ]
    assert losses == pytest.approx([0, 2 / 3])


@pytest.mark.parametrize("seed", range(5))
def test_the_weighted_pid_minimiser_is_the_same_in_dense_and_low_rank_form(seed):
    sampler, size, rank, c = Sampler(np.random.default_rng(seed)), 7, 2, 0.3
    bases = np.array([sampler.basis(size, rank) for _ in "PID"])
    gains, state, targets = (
        sampler.random.uniform(0.1, 2, 3),
        *np.split(sampler.array(4, size), [1]),
    )
    penalties, state = off(bases), state[0]

    def residuals(y):
        terms = zip(gains, targets, penalties, strict=True)
        return np.hstack([c**0.5 * (y - state), *(k**0.5 * (y - m) @ q for k, m, q in terms)])

    best = minimiser(residuals, size)
    matrix = c * np.eye(size) + np.tensordot(gains, penalties, 1)
    pull = c * state + np.einsum("j,jab,jb->a", gains, penalties, targets)
    assert np.linalg.solve(matrix, pull) == pytest.approx(best)

    total, stacked = c + gains.sum(), np.hstack(bases)
    blend = (c * state + gains @ targets) / total
    up = stacked @ np.linalg.inv(np.diag(total / gains.repeat(rank)) - stacked.T @ stacked)
    assert blend + up @ block_diag(*bases).T @ (blend - targets).flatten() == pytest.approx(best)
