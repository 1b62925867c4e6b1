import copy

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
