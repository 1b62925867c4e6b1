import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import selfhealing as sh


@pytest.fixture
def saved(mlp, digits, tmp_path):
    healed = sh.heal(mlp, digits.train.take(), sites=["input", "layer1"], controller="lqr")
    sh.save(healed, tmp_path / "new" / "controller.safetensors")
    return healed, tmp_path / "new" / "controller.safetensors"


def test_it_loads_onto_a_copy_of_the_model(saved, mlp, digits):
    x = digits.test.take()[0]
    assert sh.load(saved[1], copy.deepcopy(mlp))(x).equal(saved[0](x))


def test_other_weights_are_refused(saved, mlp):
    other = copy.deepcopy(mlp)
    other.head.bias.data[0] += 1e-4
    with pytest.raises(sh.InputError, match="different model: the weights differ"):
        sh.load(saved[1], other)


def test_the_same_weights_in_another_network_are_refused(saved, mlp):
    other = copy.deepcopy(mlp)
    other.layer1[1] = nn.Tanh()
    with pytest.raises(sh.InputError, match="the outputs differ"):
        sh.load(saved[1], other)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda raw: raw[:-9], "cannot read"),
        (lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "checksum"),
        (lambda raw: b"<html>404</html>", "cannot read"),
        (lambda raw: safetensors.torch.save({"weight": torch.zeros(1)}), "not written by"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(saved, mlp, damage, cause):
    saved[1].write_bytes(damage(saved[1].read_bytes()))
    with pytest.raises(sh.InputError, match=cause):
        sh.load(saved[1], mlp)


def test_an_unwritable_place_is_named(saved):
    with pytest.raises(sh.InputError, match="cannot write"):
        sh.save(saved[0], saved[1] / "inside-a-file")


def test_saving_after_the_weights_changed_is_refused(mlp, digits, tmp_path):
    model = copy.deepcopy(mlp)
    healed = sh.heal(model, digits.train, embedding={"name": "pca", "rank": 30})
    model.head.bias.data[0] += 1
    with pytest.raises(sh.InputError, match="weights have changed since it was healed"):
        sh.save(healed, tmp_path / "controller")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("number", "left_alone"), [(1, False), (2, True)])
def test_a_stored_feedback_controller_answers_as_it_did(number, left_alone, tmp_path):
    """Half of the inputs are clean, and only format 2 has a dead band for those."""
    folder = Path(__file__).parents[2] / f"stored/format-{number}/feedback"
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    model.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
    known = safetensors.torch.load_file(folder / "scores.safetensors")
    sh.save(first := sh.load(folder / "controller.safetensors", model), tmp_path / "again")
    x = known["inputs"]
    for healed in (first, sh.load(tmp_path / "again", model)):
        torch.testing.assert_close(healed(x), known["scores"], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(healed.detect(x), known["p_values"], atol=0.01, rtol=0)
        assert healed(x).eq(model(x)).all(1).any() == left_alone
