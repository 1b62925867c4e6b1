import pytest
import torch
from torch import nn

import selfhealing as sh
from selfhealing.harness.evaluation.suite.surrogates import Repair
from selfhealing.harness.healing.rollout import bind
from selfhealing.plugins.controllers.pmp import Problem

SITES = ["input", "0", "1"]


class NoChain(nn.Module):
    """The same function as its layers in a Sequential, but not recognisably so."""

    def __init__(self, layers):
        super().__init__()
        for name, layer in layers.named_children():
            self.add_module(name, layer)

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


def network(activation):
    return nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), activation()) for _ in range(3))).double()


@pytest.fixture
def data():
    return torch.randn(200, 6).double() * torch.tensor([2, 1, 0.3, 0.2, 0.2, 0.1])


def healed(model, data, name="pmp", **options):
    embedding = {"name": "pca", "rank": 2}
    return sh.heal(
        model,
        data,
        sites=SITES,
        embedding=embedding,
        controller={"name": name, "c": 0.5, **options},
    )


@pytest.mark.parametrize("wrap", [lambda model: model, NoChain])
@pytest.mark.parametrize(
    "options",
    [
        {"iterations": 60},
        {"solver": "msa", "outer": 25, "learning_rate": 0.4},
        {"solver": "linearised-msa", "outer": 60, "inner": 2, "learning_rate": 0.4},
    ],
)
def test_on_a_linear_system_it_reaches_the_regulators_answer(data, options, wrap):
    model, x = network(nn.Identity), torch.randn(5, 6).double()
    solver = healed(wrap(model), data, tolerance=1e-6, **options)
    torch.testing.assert_close(solver(x), healed(model, data, "lqr")(x), atol=1e-5, rtol=0)
    assert solver.law.status.converged.all()


def test_on_a_nonlinear_system_it_reaches_the_cost_that_torchs_lbfgs_does(data):
    model, x = network(nn.Tanh), torch.randn(1, 6).double()
    solver = healed(model, data, iterations=60, tolerance=1e-7)
    solver(x)
    controls = torch.zeros(3, 1, 6, dtype=torch.float64, requires_grad=True)
    peer = torch.optim.LBFGS(
        [controls], max_iter=200, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )

    def cost():
        state, total = x, 0.25 * controls.square().sum()
        for layer, u, project in zip(model, controls, solver.law.projections, strict=True):
            total = total + (project((state + u)[None]) - (state + u)).square().sum() / 2
            state = layer(state + u)
        peer.zero_grad()
        total.backward()
        return total.detach()

    peer.step(cost)
    assert float(solver.law.status.costs[-1]) == pytest.approx(float(cost()), rel=1e-7)


def test_the_adjoint_is_minus_the_gradient_of_the_cost_to_go(data):
    model, x = network(nn.Tanh), torch.randn(4, 6).double()
    solver = healed(model, data)
    problem = Problem(solver.law, bind(model, solver.sites, [x], {}))
    flat = torch.randn_like(problem.start)
    _, adjoints = problem.sweep(flat, torch.zeros(4, 1), steps=0)
    gradient = problem.cost_and_gradient(flat)[1]
    # x and u enter only as x + u, apart from the control's own price.
    for adjoint, slope, u in zip(
        adjoints, problem.split(gradient), problem.split(flat), strict=True
    ):
        torch.testing.assert_close(adjoint, 0.5 * u - slope)


@pytest.mark.parametrize("options", [{}, {"solver": "msa"}, {"solver": "msa", "learning_rate": 50}])
def test_the_cost_never_rises_and_batch_mates_and_grad_mode_change_nothing(
    cnn, digits, options, tmp_path
):
    solver = sh.heal(
        cnn,
        digits.train,
        embedding={"name": "pca", "rank": 12},
        controller={"name": "pmp", **options},
    )
    x = digits.test.take(slice(6))[0]
    with torch.inference_mode():
        whole, status = solver(x.clone()), solver.law.status
    assert (status.costs.diff(dim=0) <= 0).all()
    assert not status.converged.any()
    assert "learning_rate" in options or (status.costs[-1] < status.costs[0]).all()
    torch.testing.assert_close(
        torch.cat([solver(one) for one in x.split(1)]), whole, atol=5e-3, rtol=0
    )
    sh.save(solver, tmp_path / "pmp.safetensors")
    assert sh.load(tmp_path / "pmp.safetensors", cnn)(x).equal(whole)
    assert all(weight.grad is None for weight in cnn.parameters())


@pytest.mark.slow
def test_an_adaptive_attack_gets_through_the_solver(mlp, digits):
    data = digits.test.take(slice(40))
    solver, greedy = (
        sh.evaluate(
            sh.heal(mlp, digits.train, embedding={"name": "pca", "rank": 20}, controller=each),
            data,
            eps=0.1,
            effort="quick",
        )
        for each in ({"name": "pmp", "iterations": 2}, "greedy")
    )
    assert "cascade (without the solver)" in set(solver.samples["broken_by"])
    assert solver.robust.value < solver.oblivious.value
    assert solver.robust.value <= greedy.robust.value + 0.05


@pytest.mark.parametrize("solver", ["lbfgs", "msa", "linearised-msa"])
def test_an_attack_that_repairs_gradients_leaves_the_solver_alone(data, solver):
    model, x = healed(network(nn.Tanh), data, solver=solver, inner=2), data[:3].requires_grad_()
    with Repair(x):
        scores = model(x)
    torch.testing.assert_close(scores, model(x))
    assert torch.autograd.grad(scores.sum(), x)[0].abs().sum() > 0
