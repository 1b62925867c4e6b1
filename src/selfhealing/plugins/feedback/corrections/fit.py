"""Fitting the corrections of a picture, in the order of `fit_corrections`.

Each policy learns in turn how much of its correction brings disturbed pictures nearest to the clean
ones. The corrections with weights then learn to restore patches of what is left. Only the last step
runs the model, to bring its states nearer to the clean ones. No step needs labels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from math import ceil, inf
from time import monotonic

import torch

from selfhealing._internal.torch.memory import release_freed_memory
from selfhealing.api.correction import Corrector
from selfhealing.api.scores import placement
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.corrections.examples import BATCH, Examples, Source
from selfhealing.plugins.feedback.corrections.policies import train_policy
from selfhealing.plugins.feedback.corrections.states import StateDistance, last_block
from selfhealing.plugins.feedback.corrections.training import (
    CorrectorTrainer,
    PatchLoop,
    StateLoop,
    random_patches,
)

_PATCHES_IN_A_STEP, PICTURES_IN_A_STEP = 16, 2
_PIXEL_RATE, _STATE_RATE = 0.003, 0.0005
_KEPT_SIDE = 112
"""Of each example, a square of this side is kept to cut patches from."""
_CLEAN_PICTURES = 96
"""Each corrector's own `fit` gets up to this many."""
_FEWEST_BATCHES = 8
"""However short the time is, the policies learn from so many."""
_POLICIES_SHARE, _EXAMPLES_SHARE, _PIXEL_SHARE = 0.12, 0.15, 0.45
"""With `minutes`, drawing examples and the patches may each take this share of what is left."""
_FEWEST_PASSES = 1000
"""With time for fewer plain passes, all of it goes to the patches, which teach more quickly."""


@dataclass(frozen=True)
class Work:
    """How much each step of the fit does."""

    for_policies: int = 0
    """Disturbed pictures that the policies learn from."""
    examples: int = 0
    """Disturbed pictures that the patches are cut from. They include those."""
    patches: int = 0
    through_model: int = 0
    """Whole pictures that the model's states are restored on."""


def fit_corrections(source: Source, work: Work, seconds: float = inf) -> int:
    """Fit the source's chain within `seconds`. Return the number of disturbed pictures it saw."""
    chain, clock, stream = source.chain, _Clock(monotonic() + seconds), source.stream()
    _fit_on_clean(source)
    examples = clock.drawn(stream, work.for_policies, _POLICIES_SHARE)
    for index, (policy, corrector) in enumerate(zip(chain.policies, chain.all, strict=False)):
        train_policy(policy, corrector, examples)
        for place, batch in enumerate(examples):
            examples[place] = source.corrected(batch, only=index)
    seen = sum(len(batch.errors) for batch in examples)

    block = last_block(source.fitting) if chain.learned and work.through_model else None
    if clock.left() < _FEWEST_PASSES * source.fitting.seconds_per_pass():
        block = None
    if restoring := [corrector for corrector in chain.learned if corrector.restores_pixels]:
        side = min(_KEPT_SIDE, *source.site.grid)
        examples = [_cut(batch, side) for batch in examples]
        release_freed_memory()
        further = (_cut(source.corrected(batch), side) for batch in stream)
        examples += clock.drawn(further, work.examples - work.for_policies, _EXAMPLES_SHARE)
        release_freed_memory()
        kept, examples = _joined(examples), []
        release_freed_memory()
        seen = len(kept.errors)
        _train_on_patches(restoring, kept, work, clock.minutes(_PIXEL_SHARE if block else 1))
        del kept
    if block is not None:
        distance = StateDistance(source.fitting, source.site, block, chain)
        seen += _train_through_model(source, distance, work, clock.minutes(1))
    return seen


@dataclass(frozen=True)
class _Clock:
    end: float

    def left(self) -> float:
        return max(0.1, self.end - monotonic())

    def minutes(self, share: float) -> float | None:
        return None if self.end == inf else share * self.left() / 60

    def drawn(self, batches: Iterator[Examples], count: int, share: float) -> list[Examples]:
        """Return batches with `count` examples, or those that `share` of the time left gives."""
        until = monotonic() + share * self.left()
        numbered = enumerate(islice(batches, max(0, ceil(count / BATCH))))
        timely = takewhile(lambda pair: pair[0] < _FEWEST_BATCHES or monotonic() < until, numbered)
        return [batch for _, batch in timely]


def _fit_on_clean(source: Source) -> None:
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


def _cut(batch: Examples, side: int) -> Examples:
    pairs = random_patches(torch.cat([batch.damaged, batch.clean], 1), side).cpu()
    damaged, clean = pairs.chunk(2, 1)
    return Examples(damaged, clean, batch.errors)


def _joined(batches: Sequence[Examples]) -> Examples:
    columns = zip(*((batch.damaged, batch.clean, batch.errors) for batch in batches), strict=True)
    return Examples(*map(torch.cat, columns))


def _train_on_patches(
    correctors: Sequence[Corrector], examples: Examples, work: Work, minutes: float | None
) -> None:
    trainer = CorrectorTrainer(
        epochs=ceil(work.patches / len(examples.errors)),
        minutes=minutes,
        batch_size=_PATCHES_IN_A_STEP,
        learning_rate=_PIXEL_RATE,
    )
    PatchLoop(trainer, correctors, examples).run()


def _train_through_model(
    source: Source, distance: StateDistance, work: Work, minutes: float | None
) -> int:
    data = source.fitting.data
    inputs = data.example[:PICTURES_IN_A_STEP].to(*placement(source.chain))
    distance.speed_up(inputs, source.pictures(inputs))
    epochs = ceil(work.through_model / len(data.samples))
    pool = samples.drawn(data.samples, max(PICTURES_IN_A_STEP, work.through_model // epochs))
    trainer = CorrectorTrainer(
        epochs=epochs, minutes=minutes, batch_size=PICTURES_IN_A_STEP, learning_rate=_STATE_RATE
    )
    loop = StateLoop(trainer, source, pool, distance)
    loop.run()
    return loop.taken * PICTURES_IN_A_STEP
