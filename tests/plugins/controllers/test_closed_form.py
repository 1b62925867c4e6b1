import pytest
import torch
from torch import nn

import selfhealing as sh

SIZE, RANK, SITES = 6, 2, ["input", "0", "1"]


def chain(orthogonal):
    layers = [nn.Linear(SIZE, SIZE) for _ in range(3)]
    for layer in layers if orthogonal else ():
        nn.init.orthogonal_(layer.weight)
    return nn.Sequential(*layers).double()


def healed(model, data, name, c):
    embedding, controller = {"name": "pca", "rank": RANK}, {"name": name, "c": c}
    return sh.heal(model, data, sites=SITES, embedding=embedding, controller=controller)


def optimal_output(model, data, x, c):
    """The output under the controls that minimise the whole cost, by least squares."""
    clean = [data, model[0](data).detach(), model[:2](data).detach()]
    normals = [torch.linalg.svd(s - s.mean(0)).Vh[RANK:] for s in clean]

    def rollout(controls):
        state, residuals = x, [c**0.5 * controls]
        for layer, u, normal, s in zip(model, controls.split(SIZE), normals, clean, strict=True):
            residuals.append(normal @ (state + u - s.mean(0)))
            state = layer(state + u)
        return torch.cat(residuals), state

    zero = torch.zeros(3 * SIZE, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(lambda u: rollout(u)[0], zero)
    return rollout(torch.linalg.lstsq(jacobian, -rollout(zero)[0]).solution)[1]


@pytest.mark.parametrize("c", [0.01, 1.0, 7.0])
@pytest.mark.parametrize(("name", "orthogonal"), [("riccati", True), ("lqr", True), ("lqr", False)])
def test_the_controller_solves_the_whole_quadratic_program(name, orthogonal, c):
    model = chain(orthogonal)
    data = torch.randn(200, SIZE).double() * torch.tensor([3, 2, 0.5, 0.4, 0.3, 0.2]) + 1
    x = torch.randn(1, SIZE).double()
    found = healed(model, data, name, c)(x)[0]
    torch.testing.assert_close(found, optimal_output(model, data, x[0], c))


@pytest.mark.parametrize("c", [0.0, 0.5, 3.0])
def test_greedy_keeps_c_over_one_plus_c_of_what_lies_off_the_subspace(c):
    data = torch.randn(50, 3).double() * torch.tensor([1, 1, 0])
    greedy = sh.heal(
        nn.Identity(),
        data,
        embedding={"name": "pca", "rank": 2},
        controller={"name": "greedy", "c": c},
    )
    found = greedy(torch.tensor([[1.0, 2.0, 4.0]]).double())
    assert found[0].tolist() == pytest.approx([1, 2, 4 * c / (1 + c)])


def test_lqr_refuses_a_large_state():
    with pytest.raises(sh.InputError, match=r"up to 4096 values.*'input' has 4900"):
        sh.heal(nn.Flatten(), torch.rand(20, 1, 70, 70), controller="lqr", task="classes")
