"""Fitting the corrections of a picture, one after another. It needs no labels.

A correction with weights first learns to restore what the earlier ones leave. Then each gets its
policy, from a trial on the same disturbed pictures.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import cast

import torch

from selfhealing._internal.models.input_sites import key_at
from selfhealing._internal.torch.memory import release_freed_memory, releasing_memory
from selfhealing.api.control import Site
from selfhealing.api.correction import Corrector
from selfhealing.api.method import Fitting
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.corrections.chain import Correctors, Policy
from selfhealing.plugins.feedback.corrections.examples import Examples, Source, pictures_in
from selfhealing.plugins.feedback.corrections.policies import Trials
from selfhealing.plugins.feedback.corrections.response import Responder
from selfhealing.plugins.feedback.corrections.training import (
    most_promising,
    random_patches,
    train_on_patches,
    tune_through_model,
)
from selfhealing.plugins.feedback.design import is_short

PASSES_PER_TRIAL, BFLOAT16_PASS = 6, 0.4
"""Trying every correction on one picture takes about so many passes, each this long in bfloat16."""
_KEPT_SIDE = 96
"""Of each example, a square of this side is kept to cut patches from."""
_CLEAN_PICTURES = 96
"""Each corrector's own `fit` gets up to this many."""
_FEWEST = 64
"""However short the time is, there are so many examples."""
_TRIAL_SHARE, _DRAWING_SHARE, _EXAMPLES_SHARE = 0.4, 0.08, 0.2
"""With `minutes`, the shares of what is left for the model's scores, for drawing the pictures that
they are taken on, and for drawing further ones to train on."""
_PATCHES_SHARE, _TRIAL_MARGIN = 0.5, 1.3
"""Of a correction's training time, the share for patches. Each trial that is still to come is given
this many times the longest so far."""
_FIRST_EPOCHS, _FIRST_SHARE = 2, 0.2
"""Every example is trained on alike for so long, or for this share of the time for patches."""
_FOR_TUNING = 0.7
"""Tuning takes this many times the pictures of a trial."""
PASSES_FOR_TUNING = 4
"""What it takes for each picture of a trial."""


@dataclass(frozen=True)
class Work:
    """How much each step of the fit does."""

    for_policies: int = 0
    """Disturbed pictures that the policies learn from."""
    examples: int = 0
    """Disturbed pictures that the patches are cut from. They include those."""
    epochs: int = 0
    """Patches from each."""


def fit_corrections(source: Source, work: Work, seconds: float = inf) -> int:
    """Fit the chain within `seconds`, and return the number of disturbed pictures that it saw."""
    fitting, chain = source.fitting, source.chain
    clock, clean, stream = (
        _Clock(monotonic() + seconds),
        fit_on_clean(source.fitting, source.site, source.chain),
        source.stream(),
    )
    responder, count = None, work.for_policies
    if not is_short(fitting):
        responder = Responder(source)
        responder.speed_up(clean)
        passes = PASSES_PER_TRIAL * (BFLOAT16_PASS if responder.in_bfloat16 else 1)
        count = int(min(count, _TRIAL_SHARE * seconds / (passes * fitting.seconds_per_pass())))
    examples = clock.drawn(stream, max(1, count), _DRAWING_SHARE)
    started, seen = monotonic(), sum(map(len, examples))
    trials = Trials(examples, responder)
    longest_trial = monotonic() - started
    for index, corrector in enumerate(chain.all):
        release_freed_memory()
        if list(corrector.parameters()):
            to_come = len(chain.names) - index
            own_clock = _Clock(clock.end - _TRIAL_MARGIN * to_come * longest_trial)
            further = (source.corrected(batch, range(index)) for batch in stream)
            squares = _squares(source, examples, further, work.examples, own_clock)
            seen = max(seen, len(squares))
            share = 1 if responder is None else _PATCHES_SHARE
            _train_on_squares(corrector, squares, work.epochs, own_clock, share)
            del squares
            if responder is not None:  # on new pictures, or the trial would flatter the correction
                promising = (most_promising(corrector, batch) for batch in further)
                pictures = own_clock.drawn(promising, _FOR_TUNING * count, _EXAMPLES_SHARE)
                tune_through_model(corrector, pictures, trials.model_loss, own_clock.minutes(1))
                del pictures
        started = monotonic()
        trials.train_correction(cast(Policy, chain.policies[index]), corrector)
        is_needed = index + 1 < len(chain.names)
        for place, batch in enumerate(releasing_memory(examples) if is_needed else ()):
            examples[place] = source.corrected(batch, [index])
        longest_trial = max(longest_trial, monotonic() - started)
    return seen


@dataclass(frozen=True)
class _Clock:
    end: float

    def left(self) -> float:
        return max(0.1, self.end - monotonic())

    def minutes(self, share: float) -> float | None:
        return None if self.end == inf else share * self.left() / 60

    def drawn(self, batches: Iterator[Examples], count: float, share: float) -> list[Examples]:
        """Return batches with `count` examples, or those that `share` of the time left gives."""
        until = monotonic() + share * self.left()
        found: list[Examples] = []
        total = 0
        while total < count and (total < _FEWEST or monotonic() < until):
            found.append(next(batches))
            total += len(found[-1])
        return found


def _train_on_squares(
    corrector: Corrector, squares: Examples, epochs: int, clock: _Clock, share: float
) -> None:
    """Train on all alike, and then by promise, in `share` of the time that is left."""
    first, minutes = min(epochs, _FIRST_EPOCHS), clock.minutes(share * _FIRST_SHARE)
    train_on_patches(corrector, squares, first, minutes, by_promise=False)
    if epochs > first:
        train_on_patches(corrector, squares, epochs - first, clock.minutes(share), by_promise=True)


def fit_on_clean(fitting: Fitting, site: Site, correctors: Correctors) -> torch.Tensor:
    """Set the range of the pictures, and show each corrector some clean ones. Return two."""
    bounds = fitting.data.bounds
    if isinstance(bounds, dict):
        bounds = bounds[key_at(site, fitting.data.example)]
    low, high = float(torch.as_tensor(bounds[0]).min()), float(torch.as_tensor(bounds[1]).max())
    correctors.limits.copy_(torch.tensor([low, high if high > low else low + 1]))
    some = samples.drawn(fitting.data.samples, _CLEAN_PICTURES)
    batches = [
        pictures_in(fitting, site, correctors, inputs)
        for inputs in samples.to_learn_from(fitting, some)
    ]
    height, width = (min(batch.shape[axis] for batch in batches) for axis in (2, 3))
    clean = torch.cat([batch[..., :height, :width] for batch in batches])
    for corrector in correctors.all:
        corrector.fit(clean)
    return batches[0][:2].clone()


def _squares(
    source: Source,
    first: Sequence[Examples],
    further: Iterator[Examples],
    count: int,
    clock: _Clock,
) -> Examples:
    """Return a random square of each of the `first` examples, and of `further` ones."""

    def cut(batch: Examples) -> Examples:
        pairs = torch.cat([batch.damaged, batch.clean], 1)
        damaged, clean = random_patches(pairs, min(_KEPT_SIDE, *source.site.grid)).cpu().chunk(2, 1)
        return Examples(damaged, clean, batch.errors)

    missing = count - sum(map(len, first))
    batches = [*map(cut, first), *clock.drawn(map(cut, further), missing, _EXAMPLES_SHARE)]
    release_freed_memory()
    columns = zip(*((batch.damaged, batch.clean, batch.errors) for batch in batches), strict=True)
    return Examples(*map(torch.cat, columns))
