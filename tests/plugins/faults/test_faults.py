"""Each fault against its definition, and the packed size of what it leaves."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import selfhealing as sh
from selfhealing._internal.torch.packed import packed_bytes


@pytest.fixture
def layer():
    return nn.Linear(256, 200, bias=False).requires_grad_(False)


def test_rounding_is_torchs_fake_quantisation(layer):
    steps, zeros = layer.weight.abs().amax(1) / 3, torch.zeros(200, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(layer.weight, steps, zeros, 0, -3, 3)
    torch.testing.assert_close(
        sh.with_fault(layer, {"name": "rounding", "bits": 3}).weight, expected
    )


def test_rounded_activations_do_not_depend_on_batch_mates(layer):
    faulty = sh.with_fault(layer, {"name": "rounding", "bits": 16, "activations": 2})
    x = torch.randn(3, 256) * torch.tensor([[1], [100], [0]])
    largest = x[:1].abs().max()
    expected = layer((x[:1] / largest).round() * largest)
    torch.testing.assert_close(faulty(x)[:1], expected, atol=1e-3, rtol=0)
    assert not faulty(x)[2].any()


def test_pruning_is_torchs(layer):
    ours = sh.with_fault(layer, {"name": "pruning", "share": 0.7})
    assert ours.weight.equal(prune.l1_unstructured(layer, "weight", 0.7).weight)


def test_bits_flip_at_the_stated_rate_in_twos_complement(layer):
    step = layer.weight.abs().max() / 127
    faulty = sh.with_fault(layer, {"name": "bit-flips", "share": 0.05})
    before, after = ((part.weight / step).round().to(torch.int8) for part in (layer, faulty))
    rates = [float(((before ^ after) >> bit & 1).float().mean()) for bit in range(8)]
    assert rates == pytest.approx([0.05] * 8, abs=0.005)


def test_noise_stuck_weights_and_drift_have_their_stated_sizes(layer):
    def damaged(name, **options):
        return sh.with_fault(layer, {"name": name, **options}).weight

    weight = layer.weight
    noise = damaged("weight-noise", std=0.5) - weight
    assert float(noise.std() / weight.std()) == pytest.approx(0.5, rel=0.02)
    stuck = damaged("stuck-weights", share=0.2, high=0.25)
    shares = [float(stuck.abs().eq(value).float().mean()) for value in (0, weight.abs().max())]
    assert shares == pytest.approx([0.15, 0.05], abs=0.01)
    torch.testing.assert_close(damaged("drift", seconds=100, exponent=0.5, spread=0), weight / 10)


def test_embeddings_their_tied_heads_and_kept_layers_are_spared():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    model[3].weight = model[0].weight
    faulty = sh.with_fault(model, {"name": "weight-noise", "keep": ["1"]})
    unchanged = [
        ours.weight.equal(theirs.weight) for ours, theirs in zip(faulty, model, strict=True)
    ]
    assert unchanged == [True, True, False, True]
    with pytest.raises(sh.InputError, match="unknown submodule '7'"):
        sh.with_fault(model, {"name": "pruning", "keep": ["7"]})


@pytest.mark.parametrize(
    ("fault", "bits"),
    [
        ({"name": "weight-noise"}, 32),
        ({"name": "rounding", "bits": 3}, 3 + 16 / 256),
        ({"name": "rounding", "bits": 8}, 8 + 16 / 256),
        ({"name": "rounding", "bits": 4, "group": 64}, 4 + 16 / 64),
        ({"name": "pruning", "share": 0.75}, 32 / 4 + 1),
    ],
)
def test_simulated_compression_counts_by_its_packed_size(fault, bits, layer):
    size = packed_bytes(sh.with_fault(layer, fault))
    assert 8 * size / layer.weight.numel() == pytest.approx(bits, rel=0.02)
