"""Which samples are held out of a fit."""

import pytest
import torch

from selfhealing.api.cost import Allowance
from selfhealing.api.data import Listed, Samples
from selfhealing.harness.healing import hold_out as dividing


@pytest.mark.parametrize("count", [60, 900])
@pytest.mark.parametrize("size", [1, 7, 500])
@pytest.mark.parametrize("kind", ["labelled", "unlabelled", "texts"])
def test_the_smallest_keys_are_held_and_every_other_sample_passes(monkeypatch, kind, size, count):
    monkeypatch.setattr(dividing, "MOST_HELD", 40)
    monkeypatch.setattr(dividing, "_LEAST_ROOM", 40)
    stream = [
        (
            [(str(each),) for each in part.tolist()] if kind == "texts" else part[:, None].float(),
            None if kind == "unlabelled" else part,
        )
        for part in torch.arange(count).split(size)
    ]

    def numbers(batches):
        found = [int(each[0]) for inputs, _ in batches for each in inputs]
        assert kind == "unlabelled" or torch.cat([y for _, y in batches]).tolist() == found
        return found

    held = dividing.StreamSample()
    keys = torch.cat([held.keys_of(inputs) for inputs, _ in stream]).tolist()
    smallest = sorted((at for at in range(count) if keys[at] < 0.2), key=keys.__getitem__)[:40]
    passed = numbers(list(held.rest(stream)))
    assert numbers(held.batches(16)) == smallest
    assert len(held) == len(smallest) > 0
    assert sorted(passed + smallest) == numbers(stream) == list(range(count))


def test_a_streams_rare_class_is_topped_up_and_the_others_pass():
    x, y = torch.rand(6000, 5), (torch.arange(6000) % 60 == 0).long()
    held = dividing.StreamSample()
    passed = torch.cat([y for _, y in held.rest(zip(x.split(128), y.split(128), strict=True))])
    kept = torch.cat([y for _, y in held.batches(128)])
    assert len(passed) + len(kept) == 6000
    assert kept[len(held) :].all()
    assert kept[: len(held)].sum() < 35 < kept.sum() < 65


def test_a_streams_copies_stay_on_one_side_and_are_held_once():
    x = torch.rand(300, 5).repeat(10, 1)[torch.randperm(3000)]
    held = dividing.StreamSample()
    passed = torch.cat([inputs for inputs, _ in held.rest((part, None) for part in x.split(700))])
    ((kept, _),) = held.batches(1000)
    assert 40 < len(kept) == len(kept.unique(dim=0)) < 80
    assert not torch.isin(kept[:, 0], passed[:, 0]).any()
    assert len(passed) == 10 * (300 - len(kept))


@pytest.mark.parametrize("texts", [False, True])
def test_copies_stay_on_one_side_and_are_held_once(texts):
    number = torch.arange(100).repeat(10)
    source = Listed([(f"text {n}",) for n in number]) if texts else torch.rand(100, 3, 8, 8)[number]
    parts = dividing.divide(Samples.of(source, number % 2), Allowance(0.01), 0.1, 2000)
    held, fitting = number[parts.held.ids], number[parts.fitting.ids]
    assert len(held) == len(held.unique()) == 50
    assert not torch.isin(held, fitting).any()
    assert len(fitting) == 500


def test_a_rare_class_is_topped_up_beside_the_uniform_sample():
    y = (torch.arange(40_000) < 150).long()
    parts = dividing.divide(Samples.of(torch.rand(len(y), 4), y), Allowance(0.01), 0.1, 2000)
    assert len(parts.held) == 2000
    assert y[parts.held.ids].sum() < 20
    assert y[parts.rare.ids].all()
    assert y[parts.fitting.ids].sum() == 75
    assert (
        torch.cat([parts.held.ids, parts.rare.ids, parts.fitting.ids])
        .sort()
        .values.equal(torch.arange(len(y)))
    )
