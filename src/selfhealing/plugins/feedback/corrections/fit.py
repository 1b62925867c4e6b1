"""Fitting the corrections of a picture, one after another. It needs no labels.

A correction with weights first learns to restore patches of what the earlier ones leave. Then each
gets its policy, from a trial on the same disturbed pictures.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from math import ceil, inf
from time import monotonic

import torch

from selfhealing._internal.torch.memory import release_freed_memory, releasing_memory
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.corrections.examples import BATCH, Examples, Source
from selfhealing.plugins.feedback.corrections.policies import Scorer, train_policy
from selfhealing.plugins.feedback.corrections.states import LastState, last_block
from selfhealing.plugins.feedback.corrections.training import random_patches, train_on_patches

PASSES_PER_TRIAL, BFLOAT16_PASS = 10, 0.4
"""Trying every correction on one picture takes about so many passes, each this long in bfloat16."""
_KEPT_SIDE = 96
"""Of each example, a square of this side is kept to cut patches from."""
_CLEAN_PICTURES = 96
"""Each corrector's own `fit` gets up to this many."""
_FEWEST_BATCHES, _FEWEST_FOR_MODEL = 8, 200
"""However short the time is, there are so many batches. Too few pictures would make the model's
scores too noisy, and they are then left out."""
_TRIAL_SHARE, _DRAWING_SHARE, _EXAMPLES_SHARE = 0.4, 0.08, 0.2
"""With `minutes`, the shares of what is left for the model's scores, for drawing the pictures that
they are taken on, and for drawing further ones to cut patches from."""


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
    """Fit the source's chain within `seconds`. Return the number of disturbed pictures it saw."""
    chain, clock, stream = source.chain, _Clock(monotonic() + seconds), source.stream()
    clean = _fit_on_clean(source)
    scorer, count = _scorer(source, clean, work.for_policies, clock.left())
    examples = clock.drawn(stream, count, _DRAWING_SHARE)
    seen, trial_seconds = sum(len(batch.errors) for batch in examples), 0.0
    for index, corrector in enumerate(chain.all):
        release_freed_memory()
        if list(corrector.parameters()):
            further = (source.corrected(batch, range(index)) for batch in stream)
            squares = _squares(source, examples, further, work.examples, clock)
            seen = max(seen, len(squares.errors))
            # The trials that are still to come take about as long as those so far.
            minutes = None if seconds == inf else max(0.1, clock.left() - 1.5 * trial_seconds) / 60
            train_on_patches(corrector, squares, work.epochs, minutes)
            del squares
        started = monotonic()
        train_policy(chain.policies[index], corrector, examples, scorer)
        is_last = index + 1 == len(chain.names)
        for place, batch in enumerate(() if is_last else releasing_memory(examples)):
            examples[place] = source.corrected(batch, [index])
        trial_seconds += monotonic() - started
    return seen


def _scorer(source: Source, clean: torch.Tensor, count: int, seconds: float) -> tuple[Scorer, int]:
    """Return what scores the corrections, and on how many pictures there is time to."""
    fitting = source.fitting
    per_picture = PASSES_PER_TRIAL * fitting.seconds_per_pass()
    enough = min(count, _FEWEST_FOR_MODEL)
    if _TRIAL_SHARE * seconds < enough * BFLOAT16_PASS * per_picture:
        return Scorer(None), count
    if (block := last_block(fitting)) is None:
        return Scorer(None), count
    last_state = LastState(fitting, source.site, block, source.chain)
    last_state.speed_up(clean)
    affordable = (
        _TRIAL_SHARE * seconds / per_picture / (BFLOAT16_PASS if last_state.in_bfloat16 else 1)
    )
    if affordable < enough:
        return Scorer(None), count
    return Scorer(last_state), int(min(count, affordable))


@dataclass(frozen=True)
class _Clock:
    end: float

    def left(self) -> float:
        return max(0.1, self.end - monotonic())

    def drawn(self, batches: Iterator[Examples], count: int, share: float) -> list[Examples]:
        """Return batches with `count` examples, or those that `share` of the time left gives."""
        until = monotonic() + share * self.left()
        numbered = enumerate(islice(batches, max(0, ceil(count / BATCH))))
        timely = takewhile(lambda pair: pair[0] < _FEWEST_BATCHES or monotonic() < until, numbered)
        return [batch for _, batch in timely]


def _fit_on_clean(source: Source) -> torch.Tensor:
    """Set the range of the pictures, and show each corrector some clean ones. Return two."""
    fitting, bounds = source.fitting, source.fitting.data.bounds
    if isinstance(bounds, dict):
        bounds = bounds[samples.key_at(source.site, fitting.data.example)]
    low, high = float(torch.as_tensor(bounds[0]).min()), float(torch.as_tensor(bounds[1]).max())
    source.chain.limits.copy_(torch.tensor([low, high if high > low else low + 1]))
    some = samples.drawn(fitting.data.samples, _CLEAN_PICTURES)
    batches = [source.pictures(inputs) for inputs in samples.to_learn_from(fitting, some)]
    height, width = (min(batch.shape[axis] for batch in batches) for axis in (2, 3))
    clean = torch.cat([batch[..., :height, :width] for batch in batches])
    for corrector in source.chain.all:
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

    missing = count - sum(len(batch.errors) for batch in first)
    batches = [*map(cut, first), *clock.drawn(map(cut, further), missing, _EXAMPLES_SHARE)]
    release_freed_memory()
    columns = zip(*((batch.damaged, batch.clean, batch.errors) for batch in batches), strict=True)
    return Examples(*map(torch.cat, columns))
