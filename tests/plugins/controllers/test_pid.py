import pytest
import torch
import transformers
from torch import nn

import selfhealing as sh

SITES = ["input", "0", "1"]


@pytest.fixture
def model():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))).double()


@pytest.fixture
def data():
    return 1 + torch.randn(300, 8).double() * torch.linspace(2, 0.2, 8)


def healed(model, data, rank, controller):
    embedding = {"name": "pca", "rank": rank}
    return sh.heal(model, data, sites=SITES, embedding=embedding, controller=controller)


def off(subspace):
    return torch.eye(8).double() - subspace.basis @ subspace.basis.T


@pytest.mark.parametrize("rank", [2, 6])  # which take the two forms of the algebra
@pytest.mark.parametrize("gains", [(0.5, 0.3, 0.7), (0.5, 0, 0.5), (0, 1, 0)])
def test_each_state_is_the_least_squares_answer_to_its_running_loss(model, data, rank, gains):
    c, (kp, ki, kd), x = 0.2, gains, torch.randn(1, 8).double()
    loop = healed(model, data, rank, {"name": "pid", "c": c, "kp": kp, "ki": ki, "kd": kd})
    lambdas = [0.0]
    for _ in SITES:
        lambdas.insert(0, c * (kp + lambdas[0]) / (kp + lambdas[0] + c))
    past, subspaces = [], loop.law.projections
    for t, found in enumerate(loop.states(x)):
        state = model[t - 1](past[-1]) if t else x[0]
        terms = [(kp + lambdas[t + 1], subspaces[t], 0)]
        if t:
            terms += [(ki, subspaces[1 + 2 * t], sum(past)), (kd, subspaces[2 + 2 * t], -past[-1])]
        left = [c**0.5 * torch.eye(8).double(), *(k**0.5 * off(s) for k, s, _ in terms)]
        right = [c**0.5 * state, *(k**0.5 * off(s) @ (s.mean - shift) for k, s, shift in terms)]
        past.append(torch.linalg.lstsq(torch.cat(left), torch.cat(right)).solution)
        torch.testing.assert_close(found.flatten(), past[-1])


def test_the_subspaces_are_those_of_the_sum_and_the_difference(model, data):
    subspaces = healed(model, data, 3, "pid").law.projections
    states = [data, model[0](data), model[:2](data)]
    for subspace, signal in zip(subspaces[-2:], (sum(states), states[2] - states[1]), strict=True):
        leading = torch.linalg.svd(signal - signal.mean(0)).Vh[:3]
        torch.testing.assert_close(subspace.basis @ subspace.basis.T, leading.T @ leading)


@pytest.mark.parametrize("form", ["exact", "printed"])
@pytest.mark.parametrize("rank", [2, 6])
def test_p_alone_is_the_riccati_controller(model, data, form, rank):
    only_p = {"name": "pid", "c": 0.4, "kp": 1, "kd": 0, "form": form}
    found, known = (healed(model, data, rank, c) for c in (only_p, {"name": "riccati", "c": 0.4}))
    torch.testing.assert_close(found(data), known(data))


@pytest.mark.parametrize("rank", [2, 6])
def test_the_printed_form_ignores_the_history(model, data, rank):
    loop = healed(model, data, rank, {"name": "pid", "c": 0, "form": "printed"})
    first, second = (state[:, 0] for state in loop.states(data)[:2])
    p, d, arriving = loop.law.projections[1], loop.law.projections[4], model[0](first)
    torch.testing.assert_close(second, arriving - (arriving - p.mean) @ (off(p) + off(d)) / 2)


@pytest.mark.parametrize("rank", [2, 6])
def test_the_averaged_form_takes_the_mean_of_the_projections(model, data, rank):
    embedding = {"name": "pca", "rank": rank, "centred": False}
    controller = {"name": "pid", "c": 0, "ki": 0.5, "form": "averaged"}
    loop = sh.heal(model, data, sites=SITES, embedding=embedding, controller=controller)

    def onto(signal):
        leading = torch.linalg.svd(signal).Vh[:rank]
        return leading.T @ leading

    first, second = (state[:, 0] for state in loop.states(data)[:2])
    later = model[0](data)
    torch.testing.assert_close(first, data @ onto(data))
    mean = (onto(later) + onto(later + data) + onto(later - data)) / 3
    torch.testing.assert_close(second, model[0](first) @ mean)


@pytest.mark.parametrize("settings", [{"preset": "paper-pid"}, {"embedding": "tucker"}, {}])
def test_it_heals_a_vision_transformer(settings, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=8, patch_size=4, intermediate_size=16, **sizes)
    model, x = transformers.ViTForImageClassification(config).eval(), torch.rand(80, 3, 8, 8)
    loop = sh.heal(model, x, controller="pid", **settings)
    assert len(loop.law.projections) >= len(loop.sites) + 4
    sh.save(loop, tmp_path / "pid")
    torch.testing.assert_close(sh.load(tmp_path / "pid", model)(x[:3]).logits, loop(x).logits[:3])


def test_bad_settings_are_refused(model, data):
    with pytest.raises(sh.InputError, match="all 0"):
        healed(model, data, 2, {"name": "pid", "kp": 0, "kd": 0})
    with pytest.raises(sh.InputError, match="did you mean 'paper-pid'"):
        sh.heal(model, data, preset="paper_pid")
