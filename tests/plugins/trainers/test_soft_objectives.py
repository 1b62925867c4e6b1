import pytest
import torch
from scipy import special, stats

import selfhealing as sh
from selfhealing._internal.registry.lookup import build
from selfhealing.plugins.models.small import MLP
from selfhealing.plugins.trainers.risks import cvar, log_sum_exp, lp_norm


def test_risks_match_scipy():
    losses = torch.rand(10, 4).double()
    assert log_sum_exp(losses, 3).numpy() == pytest.approx(
        special.logsumexp(3 * losses.numpy(), 0, b=0.1) / 3
    )
    assert lp_norm(losses, 4).numpy() == pytest.approx(stats.pmean(losses.numpy(), 4))
    torch.testing.assert_close(cvar(losses, 0.3), losses.topk(3, 0).values.mean(0))


@pytest.mark.parametrize(
    ("risk", "setting"),
    [(log_sum_exp, 0), (log_sum_exp, 1e4), (lp_norm, 1), (lp_norm, 500), (cvar, 0), (cvar, 1)],
)
def test_extreme_settings_and_losses_give_finite_gradients(risk, setting):
    losses = torch.tensor([[0.0, 0.0, 1e-20], [0.0, 1e4, 0.0]], requires_grad=True)
    risk(losses, setting).sum().backward()
    assert losses.grad.isfinite().all()
    assert losses.grad[1, 1] > 0


def test_cvar_training_raises_probabilistic_robustness(digits):
    def share(trainer):
        model = MLP(hidden=(64,)).build(digits)
        build("trainer", {"epochs": 12, "learning_rate": 0.01, **trainer}).train(model, digits)
        data = digits.test.take(slice(200))
        return sh.evaluate(model, data, eps=0.4, rho=0.1, attacks=["pgd"]).probabilistic.value

    assert share({"name": "cvar", "eps": 0.4}) > share({"name": "erm"}) + 0.04
