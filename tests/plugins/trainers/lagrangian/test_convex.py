"""Solutions and multipliers against SciPy's and Cooper's."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize, nnls
from torch import nn

import selfhealing as sh

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3))
Y = (X @ [1.5, -1.0, 0.5] + RANDOM.normal(size=60) > 0).astype(int)
TARGET = X @ [1.0, 2.0, -1.0] + RANDOM.normal(size=60)
WHOLE = {
    "confidence": None,
    "held_out": None,
    "batch_size": 60,
    "epochs": 300,
    "learning_rate": 0.05,
    "dual_rate": 0.1,
}


def linear():
    model = nn.Linear(3, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    return model


def weights(model):
    return model.weight.detach().numpy()[0]


def logistic(w):
    return np.logaddexp(0, -(2 * Y - 1) * (X @ w)).mean()


def norm(model, x, y):
    return model.weight.square().sum()


def first_weight(model, x, y):
    return model.weight[0, 0]


def solved(loss, slacks, size=3):
    """SLSQP's solution, and the multipliers that make its gradients balance."""
    within = {"type": "ineq", "fun": lambda w: -slacks(w)}
    w = minimize(loss, np.zeros(size), constraints=within, method="SLSQP", tol=1e-13).x
    steps, active = 1e-6 * np.eye(size), slacks(w) > -1e-6
    slope = np.array([(loss(w + h) - loss(w - h)) / 2e-6 for h in steps])
    normals = np.array([(slacks(w + h) - slacks(w - h)) / 2e-6 for h in steps])
    return w, nnls(normals * active, -slope)[0]


def test_constraints_on_means_match_scipy():
    levels = [(norm, 1.0), (first_weight, 0.5), (lambda m, x, y: m(x).square(), 50.0)]
    wanted = [{"function": function, "level": level} for function, level in levels]
    result = sh.train(linear(), (X, Y), wanted, **WHOLE)
    w, multipliers = solved(
        logistic, lambda w: np.array([w @ w - 1, w[0] - 0.5, ((X @ w) ** 2).mean() - 50])
    )
    assert (multipliers > 0.01).tolist() == [True, True, False]
    assert result.met
    assert weights(result.model) == pytest.approx(w, abs=1e-3)
    assert [each.multiplier for each in result.requirements] == pytest.approx(multipliers, abs=1e-3)


@pytest.mark.slow
def test_per_sample_constraints_match_scipy():
    wanted = {"function": lambda m, x, y: m(x), "level": 3.0, "per_sample": True}
    options = {
        **WHOLE,
        "optimiser": "sgd",
        "learning_rate": 0.1,
        "sample_rate": 0.5,
        "schedule": "constant",
        "epochs": 1000,
        "loss": lambda f, y: (f[:, 0] - y) ** 2,
    }
    result = sh.train(linear(), (X, TARGET), [wanted], **options)
    w, multipliers = solved(lambda w: ((X @ w - TARGET) ** 2).mean(), lambda w: X @ w - 3)
    assert multipliers.max() > 0.1
    assert weights(result.model) == pytest.approx(w, abs=1e-3)
    ours = result.samples.sort_values("id")["multiplier"].to_numpy() / len(X)
    assert ours == pytest.approx(multipliers, abs=1e-3)
    assert result.samples["id"][0] == multipliers.argmax()


def test_resilient_matches_the_joint_minimum():
    wanted = [{"function": norm, "level": 0.2}]
    result = sh.train(linear(), (X, Y), wanted, trainer="resilient", cost=0.5, **WHOLE)
    joint, _ = solved(
        lambda v: logistic(v[:3]) + 0.25 * v[3] ** 2,
        lambda v: np.array([v[:3] @ v[:3] - 0.2 - v[3]]),
        4,
    )
    assert weights(result.model) == pytest.approx(joint[:3], abs=1e-3)
    assert result["norm"].relaxation == pytest.approx(joint[3], abs=1e-3)
    assert result["norm"].status == "relaxed"
    assert not result.met


@pytest.mark.parametrize("optimiser", ["lbfgs", torch.optim.LBFGS])
def test_a_penalty_is_ridge_regression_with_any_optimiser(optimiser):
    options = {"held_out": None, "batch_size": 60, "epochs": 3, "schedule": "constant"}
    result = sh.train(
        linear(), (X, Y), [norm], trainer="penalty", weight=0.1, optimiser=optimiser, **options
    )
    ridge = minimize(lambda w: logistic(w) + 0.1 * w @ w, np.zeros(3), tol=1e-10).x
    assert weights(result.model) == pytest.approx(ridge, abs=1e-3)


def test_undamped_steps_are_coopers():
    cooper = pytest.importorskip("cooper")
    model, x, y = linear(), torch.tensor(X), torch.tensor(Y).double()

    class Problem(cooper.ConstrainedMinimizationProblem):
        def __init__(self):
            super().__init__()
            multiplier = cooper.multipliers.DenseMultiplier(1, dtype=torch.float64)
            self.size = cooper.Constraint(cooper.ConstraintType.INEQUALITY, multiplier=multiplier)

        def compute_cmp_state(self):
            loss = nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y)
            state = cooper.ConstraintState(violation=norm(model, x, y)[None] - 0.1)
            return cooper.CMPState(loss=loss, observed_constraints={self.size: state})

    problem = Problem()
    optimiser = cooper.optim.AlternatingDualPrimalOptimizer(
        problem,
        torch.optim.SGD(model.parameters(), 0.3),
        torch.optim.SGD(problem.dual_parameters(), 0.2, maximize=True),
    )
    path = []
    for _ in range(30):
        optimiser.roll()
        path.append(problem.size.multiplier.weight.item())
    plain = {"damping": 0, "adaptive": False, "overtime": 0, "schedule": "constant", "epochs": 30}
    options = {**WHOLE, **plain, "optimiser": "sgd", "learning_rate": 0.3, "dual_rate": 0.2}
    result = sh.train(linear(), (X, Y), [{"function": norm, "level": 0.1}], **options)
    assert max(path) > 0.1
    assert result.history["multiplier"].tolist() == pytest.approx(path, abs=1e-9)
