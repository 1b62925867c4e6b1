"""The samples, clean and disturbed, that each step of feedback's fit takes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from selfhealing._internal.torch.batches import AnyBatch, batch_size_for
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.data import DisturbingTrainer, Samples
from selfhealing.api.fitting_data import BATCH_SIZE
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting
from selfhealing.api.threat import Bounds

_FOR_STATISTICS = 2000
"""Enough samples for the covariance of up to 256 statistics at a site."""
_DETECTION_SHARE, _FEWEST_FOR_DETECTION = 0.1, 1000
"""The detector and the dead band learn from this share of as many samples as training saw."""
_FEWEST_TRIED, _TRIED_VALUES = 500, 2**18
"""The gain is measured on this many disturbed inputs, or on small ones with this many values."""
_MOST_COPIES = 10
"""More disturbed copies of each held-out sample would hardly narrow the gain's interval."""


def fill_in_labels_and_bounds(fitting: Fitting) -> None:
    """Find the range of the data and, where it has no labels, the model's own answers."""
    data = fitting.data
    if not data.labelled:  # the model's answers show which classes are rare
        data = data.with_own_labels(fitting.batches(data.samples, len(data.example)))
    if data.bounds is None or not data.bounds_given:
        data.bounds = _observed_bounds(data.samples, data.bounds)
    fitting.data = data


def _observed_bounds(samples: Samples, default: Bounds) -> Bounds:
    """Return `default` if the data fills a good part of it, or else the data's own range.

    Each column of a table has a range of its own.
    """
    size = batch_size_for(samples.take(slice(1))[0])
    extremes = torch.cat([torch.stack(x.aminmax(dim=0)) for x, _ in samples.batches(size)])
    low, high = extremes.aminmax(dim=0) if extremes.ndim == 2 else extremes.aminmax()
    if default and default[0] <= low.min() and default[1] / 2 <= high.max() <= default[1]:
        return default
    return low.tolist(), high.tolist()


def for_statistics(fitting: Fitting) -> Iterator[AnyBatch]:
    """Return the clean batches that each site's statistics are fitted on."""
    size = min(fitting.settings.batch_size or BATCH_SIZE, batch_size_for(fitting.data.example))
    return fitting.batches(_drawn(fitting.data.samples, _FOR_STATISTICS), size)


def for_detection(fitting: Fitting, healed: ClosedLoop) -> Samples:
    """Return the samples that the detector or the dead band learns from."""
    seen = healed.recipe.tuning.get("samples_seen", 0)
    return _drawn(fitting.data.samples, max(_FEWEST_FOR_DETECTION, int(_DETECTION_SHARE * seen)))


def batches(
    fitting: Fitting, held: HeldOut, samples: Samples, disturb: bool = False
) -> Iterator[Tensor]:
    """Yield the inputs of `samples`, in batches as large as the held-out ones.

    A table's disturbances draw on other rows, so they meet larger batches than the model does.
    """
    for inputs, _ in fitting.batches(samples, batch_size_for(fitting.data.example)):
        yield from (_disturbed(fitting, inputs) if disturb else inputs).split(len(held.inputs[0]))


def disturbed_copies(fitting: Fitting, held: HeldOut) -> Iterator[Sequence[Tensor]]:
    """Yield disturbed copies of the first held-out samples, each copy as batches.

    Few samples are disturbed many times each, or a real gain would be lost in the draws' noise.
    """
    tried = _tried(fitting)
    clean = torch.cat(held.inputs)[: min(len(held), tried)]
    for _ in range(min(_MOST_COPIES, tried // len(clean))):
        yield _disturbed(fitting, clean).split(len(held.inputs[0]))


def passes_beside_training(fitting: Fitting) -> int:
    """Estimate the forward passes that all these samples take, with the held-out ones."""
    count = len(fitting.data.samples)
    statistics_and_held_out = 4 * min(count // 2, _FOR_STATISTICS)
    detection = 4 * min(count, _FEWEST_FOR_DETECTION)
    return statistics_and_held_out + detection + 3 * min(_MOST_COPIES * count // 2, _tried(fitting))


def _tried(fitting: Fitting) -> int:
    values: int = fitting.data.example[0].numel()
    return max(_FEWEST_TRIED, _TRIED_VALUES // values)


def _drawn(samples: Samples, count: int) -> Samples:
    return samples.part(torch.randperm(len(samples))[:count])


def _disturbed(fitting: Fitting, inputs: Tensor) -> Tensor:
    trainer = fitting.settings.trainer
    assert isinstance(trainer, DisturbingTrainer)
    return trainer.disturbed(inputs, fitting.data.bounds)
