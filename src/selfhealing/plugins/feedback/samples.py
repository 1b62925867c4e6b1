"""The samples, clean and disturbed, that each step of feedback's fit takes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from selfhealing._internal.models.input_sites import key_at
from selfhealing._internal.torch.batches import AnyBatch, batch_size_for
from selfhealing.api.control import Site
from selfhealing.api.data import DisturbingTrainer, Samples
from selfhealing.api.fitting_data import BATCH_SIZE
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting
from selfhealing.api.tensors import AnyTensors, Key, Tensors, parts_of
from selfhealing.api.threat import Bounds
from selfhealing.plugins.feedback.design import steers
from selfhealing.plugins.feedback.disturbances import applying
from selfhealing.plugins.feedback.disturbances.mixture import Faults, Variations

Damage = Callable[[Any], Any]
"""Maps a batch of inputs to a damaged copy."""
MOST_COPIES = 10
"""More disturbed copies of each held-out sample would hardly narrow the gain's interval."""
_ALIKE_AT_ONCE = 32
"""Samples of different sizes are cut to one size in batches this small, which cuts off little."""


def needs_own_labels(fitting: Fitting) -> bool:
    """Return whether the model's answers must show which classes are rare.

    Corrections alone know nothing of classes, and so can't take a rare one for a common one.
    """
    return not fitting.data.labelled and fitting.data.task.class_scores and steers(fitting.settings)


def fill_in_labels_and_bounds(fitting: Fitting, sites: Sequence[Site]) -> None:
    """Find the range of the data and, where a classifier's has no labels, its own answers."""
    data = fitting.data
    if needs_own_labels(fitting):
        data = data.with_own_labels(fitting.batches(data.samples, pass_size(fitting)))
    data.bounds = bounds_of(fitting, data.samples, sites)
    fitting.data = data


def bounds_of(fitting: Fitting, samples: Samples, sites: Sequence[Site]) -> Any:
    """Return the user's bounds, or else those that `samples` show.

    Of several inputs, each that may be disturbed has its own. Masks and ids have none.
    """
    data = fitting.data
    if data.bounds is not None and data.bounds_given:
        return data.bounds
    if not isinstance(data.example, Tensors):
        return _observed_bounds(samples, 0, data.bounds, sites[0].implied_feature)
    inputs = [site for site in sites if site.is_input] or fitting.named_sites(["input"])
    by_key = {key_at(site, data.example): site for site in inputs}
    return {
        key: _observed_bounds(samples, key, (0, 1), site.implied_feature)
        for key, site in by_key.items()
    }


def _observed_bounds(samples: Samples, key: Key, default: Bounds, is_signal: bool) -> Bounds:
    """Return `default` if the data fills a good part of it, or else the data's own range.

    Each column of a table has a range of its own.
    """
    size = batch_size_for(samples.take(slice(1))[0])
    parts = (parts_of(inputs)[key] for inputs, _ in samples.batches(size))
    columns = (x if x.ndim == 2 and not is_signal else x.flatten() for x in parts)
    low, high = torch.cat([torch.stack(x.aminmax(dim=0)) for x in columns]).aminmax(dim=0)
    if default and default[0] <= low.min() and default[1] / 2 <= high.max() <= default[1]:
        return default
    return low.tolist(), high.tolist()


def pass_size(fitting: Fitting) -> int:
    """Return the most samples in one pass of the model."""
    return min(fitting.settings.batch_size or BATCH_SIZE, batch_size_for(fitting.data.example))


def drawn(samples: Samples, count: int) -> Samples:
    """Return `count` random samples, or all, with those of like sizes together."""
    return samples.part(samples.by_size(torch.randperm(len(samples))[:count]))


def for_statistics(fitting: Fitting, count: int) -> Iterator[AnyBatch]:
    """Return the clean batches that each site's statistics are fitted on."""
    return ((inputs, None) for inputs in to_learn_from(fitting, drawn(fitting.data.samples, count)))


def to_learn_from(
    fitting: Fitting, samples: Samples, damage: Damage | None = None, size: int | None = None
) -> Iterator[Any]:
    """Yield the inputs in full batches. Samples of different sizes are cut to fit, for speed."""
    size = size or (_ALIKE_AT_ONCE if samples.is_ragged else batch_size_for(fitting.data.example))
    batches = torch.arange(len(samples)).split(size)
    for index in torch.randperm(len(batches)).tolist():  # the first sets the statistics' scale
        inputs = samples.take(batches[index])[0]
        whole = Samples.of(inputs, torch.zeros(len(inputs)))
        yield from to_judge(fitting, whole, damage)


def to_judge(fitting: Fitting, samples: Samples, damage: Damage | None = None) -> Iterator[Any]:
    """Yield the inputs at their own sizes.

    A table's disturbances draw on other rows, so they meet larger batches than the model does.
    """
    for inputs, _ in fitting.batches(samples, batch_size_for(fitting.data.example)):
        yield from (damage(inputs) if damage else inputs).split(pass_size(fitting))


def damaged_copies(
    fitting: Fitting, held: HeldOut, tried: int, damage: Damage
) -> Iterator[Sequence[Any]]:
    """Yield damaged copies of the first held-out samples, each copy as batches.

    Few samples are damaged many times each, or a real gain would be lost in the draws' noise.
    """
    assert held.samples is not None
    clean = held.samples.part(slice(min(tried, len(held))))
    for _ in range(min(MOST_COPIES, tried // len(clean))):
        yield list(to_judge(fitting, clean, damage))


def disturbed(fitting: Fitting, inputs: AnyTensors, bounds: Any = None) -> Any:
    trainer = fitting.settings.trainer
    assert isinstance(trainer, DisturbingTrainer)
    return trainer.disturbed(inputs, bounds or fitting.data.bounds)


def faulted(fitting: Fitting, sites: Sequence[Site], inputs: AnyTensors) -> Any:
    """Return a copy of `inputs` with faults that the controller doesn't practise on."""
    return applying.disturbed([Faults()], inputs, fitting.data.bounds, applying.layouts_at(sites))


def varied(fitting: Fitting, sites: Sequence[Site], inputs: AnyTensors) -> Any:
    """Return a copy of clean pictures, as another source might have given them."""
    layouts = applying.layouts_at(sites)
    return applying.disturbed([Variations()], inputs, fitting.data.bounds, layouts)
