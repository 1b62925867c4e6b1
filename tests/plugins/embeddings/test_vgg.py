"""The author's system for Table 3.1, against the sizes and the loss of his own experiments."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import selfhealing as sh
from selfhealing.api.control import Site
from selfhealing.harness.healing.sites import find_sites
from selfhealing.plugins.embeddings.networks import StateNetwork
from selfhealing.plugins.embeddings.vgg import VGGFCN

TINY = {"width": 4, "stages": 2, "epochs": 1}


def test_the_full_size_has_the_authors_weights():
    with torch.device("meta"):
        network = VGGFCN(width=64, stages=5).image_network(3)
        hidden = VGGFCN().body(Site("pool", (), 512))
    assert round(sum(each.numel() for each in network.parameters()) / 1e6, 1) == 18.6
    assert [each.out_features for each in hidden[::2]] == [384, 256, 384, 512]


@pytest.mark.parametrize("size", [(32, 32), (28, 28), (9, 13)])
def test_an_image_of_any_size_keeps_it(size):
    network = VGGFCN(width=2, stages=5).image_network(3)
    assert network(torch.rand(2, 3, *size)).shape == (2, 3, *size)


@pytest.mark.parametrize(("name", "weight"), [("input", 1), ("pool", 10)])
def test_the_error_is_in_the_states_own_units(name, weight):
    network = StateNetwork(Site(name, (), 3), nn.Identity(), torch.zeros(3), torch.full((3,), 7.0))
    assert VGGFCN().error(network, torch.full((2, 1, 3), 0.5)) == weight / 4


def test_the_penultimate_site_is_what_the_last_layer_reads():
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    model = nn.Sequential(nn.Conv2d(1, 4, 3), head, nn.Softmax(1))
    (site,) = find_sites(model, torch.rand(2, 1, 8, 8), ["penultimate"])
    assert (site.name, site.features) == ("1.1", 4)
    with pytest.raises(sh.InputError, match="before the last layer"):
        find_sites(nn.Sequential(nn.Linear(2, 2)), torch.rand(2, 2), ["penultimate"])


@pytest.mark.filterwarnings("ignore:with the settings")
def test_the_preset_is_stored_and_its_samples_are_independent(cnn, digits, tmp_path):
    controller = {"outer": 1, "inner": 2}
    healed = sh.heal(cnn, digits.train, preset="paper-pmp", embedding=TINY, controller=controller)
    assert [bool(site.grid) for site in healed.sites] == [True, False]
    x = digits.test.take(slice(6))[0]
    sh.save(healed, tmp_path / "saved.safetensors")
    alone = sh.load(tmp_path / "saved.safetensors", cnn)(x[:1])
    torch.testing.assert_close(alone, healed(x)[:1], atol=1e-4, rtol=0)


@pytest.fixture
def vgg16_start(tmp_path):
    """The first two stages of a VGG-16 as torchvision lays it out, and a file of their weights."""
    layers = []
    for before, after in ((1, 4), (4, 8)):
        for channels in (before, after):
            layers += [nn.Conv2d(channels, after, 3, padding=1), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    features = nn.Sequential(*layers)
    save_file(features.state_dict(prefix="features."), path := tmp_path / "vgg16.safetensors")
    return features, path


@pytest.mark.filterwarnings("ignore:with the settings")
def test_a_pretrained_encoder_is_kept_through_the_warm_up_and_trained_after_it(
    cnn, digits, vgg16_start, tmp_path
):
    features, path = vgg16_start
    embedding = {**TINY, "start_from": path, "learning_rate": 1e-6, "augment": True}
    healed = sh.heal(
        cnn, digits.train, preset="paper-pmp", embedding=embedding, controller="greedy"
    )
    sh.save(healed, tmp_path / "saved.safetensors")
    path.unlink()
    found = x = digits.test.take(slice(6))[0]
    for stage in sh.load(tmp_path / "saved.safetensors", cnn).law.projections[0].body.down:
        found = functional.max_pool2d(stage(found), 2)
    assert 0 < (found - features(x)).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embedding": {"width": 5}}, "no features.0.weight"),
        ({"sites": ["penultimate"]}, "'input'"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(cnn, digits, vgg16_start, options, message):
    embedding = {**TINY, "start_from": vgg16_start[1], **options.get("embedding", {})}
    with pytest.raises(sh.InputError, match=message):
        sh.heal(cnn, digits.train, preset="paper-pmp", **options | {"embedding": embedding})
