"""What healing costs at inference, and the memory that fitting takes."""

import pytest
import torch

import selfhealing as sh
from benchmarks.measure import in_own_process
from benchmarks.overhead import overhead
from selfhealing.api.data import Samples, Splits
from selfhealing.plugins.models.resnets import PreActResNet


def pictures(count):
    """Smooth random pictures, so that the input's spectrum falls off as a photograph's does."""
    coarse = torch.nn.functional.interpolate(torch.rand(count, 3, 12, 12), 32, mode="bilinear")
    return 0.9 * coarse + 0.1 * torch.rand(count, 3, 32, 32)


def network(width):
    torch.manual_seed(0)
    samples = Samples.of(pictures(64), torch.zeros(64))
    return PreActResNet(width=width).build(Splits(samples, samples, tuple("0123456789"))).eval()


@pytest.fixture(scope="module")
def healed():
    """An untrained network says nothing about ranks, so 99% of the variance stands in."""
    return sh.heal(network(64), pictures(640), embedding={"name": "pca", "variance": 0.99})


@pytest.mark.parametrize("controlled", [False, True])
def test_forward_pass(benchmark, healed, controlled):
    with torch.no_grad():
        benchmark.pedantic(healed if controlled else healed.model, (pictures(32),), rounds=5)


def test_riccati_costs_at_most_15_percent_on_preact_resnet_18(healed):
    ratios = sorted(overhead(healed, pictures(32)) for _ in range(5))
    print(f"\nhealed over plain: {ratios[2]:.3f} (from {ratios[0]:.3f} to {ratios[-1]:.3f})")
    assert ratios[2] <= 1.15


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return (picture for _ in range(self.count // 100) for picture in pictures(100))


def fit(count, embedding):
    sh.heal(network(4), Stream(count), embedding=embedding, task="classes")


@pytest.mark.parametrize("embedding", ["pca", "tucker"])
def test_fitting_ten_times_the_samples_takes_no_more_memory(embedding):
    (_, few), (_, many) = (in_own_process(fit, count, embedding) for count in (2000, 20_000))
    print(f"\n{embedding}: peak {few:.0f} MiB for 2,000 samples, {many:.0f} MiB for 20,000")
    assert many <= 1.2 * few
