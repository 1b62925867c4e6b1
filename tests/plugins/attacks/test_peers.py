import pytest
import torch

import selfhealing as sh
from selfhealing._internal.torch.fast import fast_forward
from selfhealing.api.attack import Goal, Target
from selfhealing.api.threat import Ball
from selfhealing.plugins.attacks.cascade import Cascade


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5), ("l1", 1.5)])
def test_our_attacks_break_what_autoattacks_targeted_apgd_does(cnn, digits, norm, eps):
    """It takes this many samples for some to lie within a few percent of the budget."""
    peer = pytest.importorskip("pyautoattack").AutoAttack(
        cnn, norm=norm.capitalize(), eps=eps, seed=0, device="cpu"
    )
    peer.attacks_to_run, peer.apgd_targeted.n_target_classes = ["apgd-t"], 3
    peer.apgd_targeted.n_restarts = 1
    x, y = digits.test.take(slice(250))
    theirs = (cnn(peer.run_standard_evaluation(x, y)[0]).argmax(1) == y).numpy()
    assert 0.1 < theirs.mean() < 0.9
    ours = sh.evaluate(cnn, (x, y), norm=norm, eps=eps).samples
    # In L1 the suite breaks fifteen samples that the peer misses, and misses one that it breaks.
    assert (ours["robust"] & ~theirs).sum() <= (1 if norm == "l1" else 0)
    # The later searches would hide a weak first attack here, but not on a larger model.
    left_by_cascade = ours["clean"] & (ours["broken_by"] != "cascade")
    assert left_by_cascade.sum() <= theirs.sum()
    apgd = sh.evaluate(cnn, (x, y), norm=norm, eps=eps, attacks=[{"name": "apgd", "targets": 3}])
    assert apgd.samples["robust"].sum() <= theirs.sum() + 1


def test_the_untargeted_gradient_points_as_cross_entropys_does(mlp, digits):
    x, y = digits.test.take(slice(20))
    x = (x * 0.2).requires_grad_()
    (expected,) = torch.autograd.grad(torch.nn.functional.cross_entropy(mlp(x), y), x)
    _, found = Target(mlp).gradient(x, Goal(y))
    assert torch.cosine_similarity(found.flatten(1), expected.flatten(1), eps=1e-20).min() > 0.999


def test_a_search_in_bfloat16_ends_where_one_in_float32_does(mlp, digits):
    x, y = digits.test.take(slice(60))
    region, cascade = Ball(eps=0.1).around(x, (0, 1)), Cascade()
    cheap = fast_forward(lambda inputs: mlp(inputs).float(), bfloat16=True)
    assert not cheap(x).equal(mlp(x))
    plain, mixed = (
        mlp(cascade.propose(Target(mlp, cheap=c), region, y)).argmax(1) == y for c in (None, cheap)
    )
    assert mixed.equal(plain)


@pytest.mark.parametrize(("library", "name"), [("foolbox", "LinfPGD"), ("torchattacks", "PGD")])
def test_another_librarys_attack_joins_ours_at_any_bounds(mlp, digits, library, name):
    pytest.importorskip(library)
    x, y = digits.test.take(slice(60))
    scaled = torch.nn.Sequential(torch.nn.LeakyReLU(1.0), mlp)
    scaled[0].register_forward_hook(lambda _module, _args, pixels: pixels / 255)
    theirs = {"name": library, "attack": name}
    alone, ours, both = (
        sh.evaluate(scaled, (255 * x, y), eps=25, bounds=(0, 255), attacks=attacks)
        for attacks in ([theirs], ["cascade"], [theirs, "cascade"])
    )
    assert both.robust.value == ours.robust.value <= alone.robust.value < ours.robust.value + 0.1
    assert library in set(both.samples["broken_by"])
    with pytest.raises(sh.InputError, match="did you mean 'steps'"):
        sh.evaluate(mlp, (x, y), eps=0.1, attacks=[{**theirs, "options": {"step": 1}}])
