"""Naming the cause of a shift.

Each candidate's inverse is applied to the recent inputs. It is named if the mean of the watched
features then lies where that of clean samples would, or all but a thirtieth of the way there, and
clearly nearer than without it. The inputs' own statistics rule most candidates out before the model
runs. Of candidates that do about as well, the earliest is named.

Where none is named, the inputs' statistics that changed most are put in words.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.monitoring.clean import Bind, Clean, inputs_in, installed_causes
from selfhealing._internal.monitoring.observer import Observation
from selfhealing._internal.registry.lookup import name_of
from selfhealing.api.cause import Cause
from selfhealing.api.control import Rollout

FEWEST_SAMPLES, MOST_SAMPLES = 16, 128
"""A cause is sought from this many shifted samples, and on no more than that many."""
_DEVIATIONS, _LENIENCE = 4.0, 0.5
"""A clean misfit is at most 1, so many deviations, and this for a slightly different source."""
_LEFT = 1 / 30
_BY_INPUTS, _MOST_TRIED = 2.0, 10
"""A candidate is tried on the model if its inputs' misfit is within this factor of the best."""
_TIE = 0.5
"""A later candidate is named only if its misfit is lower by this many deviations."""
_NOTABLE = 0.4
"""A statistic is mentioned if its mean has moved by so many clean deviations, beyond chance."""
_MOST_STEP = 5
"""One row counts for at most so many deviations, or a rare category would decide."""
_WORDS = {
    "level": ("lower values", "higher values"),
    "contrast": ("less contrast", "more contrast"),
    "colour": ("less colour", "more colour"),
    "fine detail": ("less fine detail (as under blur)", "more fine detail (as under noise)"),
}
UNKNOWN = "the inputs have changed, and the cause is not known"


@dataclass(frozen=True)
class Diagnosis:
    description: str
    cause: Cause | None = None
    fault: str | None = None
    """The cause's name."""
    has_gaps: bool = False
    """Whether inputs hold NaN or infinity, which a controller leaves alone."""
    answers: tuple[Tensor, Tensor] | None = None
    """A classifier's answers under the fault, and its logits once that is undone."""


def diagnosis(
    clean: Clean, bind: Bind, batches: Sequence[Any], further: Sequence[Cause] = ()
) -> Diagnosis:
    """Say what has happened to `batches`. `further` are the user's candidates, which come first."""
    if clean.inputs is None:
        return Diagnosis(UNKNOWN)
    parts = list(inputs_in(clean.observer, bind, batches))
    recent = torch.cat([part for part in parts if part.shape[1:] == parts[-1].shape[1:]])
    known = (kind.candidates(recent, clean.inputs) for kind in installed_causes())
    candidates = [*further, *chain.from_iterable(known)]
    cause = next((cause for cause in candidates if cause.is_evident), None)
    has_gaps = not recent.isfinite().all()
    if cause is None and has_gaps:
        return Diagnosis("some inputs hold NaN or infinity", has_gaps=True)

    def without(cause: Cause | None) -> Iterator[Rollout]:
        for rollout in map(bind, batches):
            undo = cause and partial(cause.undone_at, clean.observer.sites[0])
            yield rollout.with_first_state(undo) if undo else rollout

    def at_inputs(cause: Cause | None) -> Tensor:
        return torch.cat([*map(clean.observer.at_inputs, without(cause))])

    observations: dict[int, Observation] = {}

    def misfit(cause: Cause | None) -> float:
        seen = clean.observer.over(without(cause))
        observations[id(cause)] = seen
        return clean.profile.misfit(seen.features, seen.classes)

    cause = cause or _best(clean, _screened(clean, candidates, at_inputs), misfit)
    if cause is None:
        return Diagnosis(_described(clean, at_inputs(None), recent))
    name = name_of("cause", cause)
    name = cause.description if ":" in name else name
    before, after = (observations.get(id(undone)) for undone in (None, cause))
    answers = None
    if before is not None and after is not None and after.logits is not None:
        answers = before.classes, after.logits
    return Diagnosis(cause.description, cause, name, has_gaps, answers)


def is_shifted(clean: Clean, bind: Bind, batches: Sequence[Any]) -> bool:
    """Return whether `batches` differ from clean samples of the same classes."""
    seen = clean.observer.over(map(bind, batches))
    misfit = clean.profile.misfit(seen.features, seen.classes)
    return not _looks_clean(misfit, 0, clean.profile.misfit_deviation)


def _looks_clean(misfit: float, before: float, deviation: float) -> bool:
    return misfit <= 1 + _LENIENCE + _DEVIATIONS * deviation + _LEFT * before


def _screened(
    clean: Clean, candidates: Sequence[Cause], at_inputs: Callable[[Cause | None], Tensor]
) -> list[Cause]:
    """Return the candidates that the inputs' statistics leave, in their first order."""
    assert clean.input_profile is not None
    before, *after = (clean.input_profile.misfit(at_inputs(cause)) for cause in (None, *candidates))
    deviation, best = clean.input_profile.misfit_deviation, min([before, *after])
    kept = [
        place
        for place, misfit in sorted(enumerate(after), key=lambda pair: pair[1])
        if misfit <= _BY_INPUTS * max(1, best)
        and _looks_clean(misfit / _BY_INPUTS, before, deviation)
    ]
    return [candidates[place] for place in sorted(kept[:_MOST_TRIED])]


def _best(
    clean: Clean, candidates: Sequence[Cause], misfit: Callable[[Cause | None], float]
) -> Cause | None:
    if not candidates:
        return None
    before, *after = map(misfit, (None, *candidates))
    deviation, least = clean.profile.misfit_deviation, min(after)
    is_clearly_nearer = before > max(1, least) * (1 + _DEVIATIONS * deviation)
    if not (is_clearly_nearer and _looks_clean(least, before, deviation)):
        return None
    pairs = zip(candidates, after, strict=True)
    return next(cause for cause, own in pairs if own <= least * (1 + _TIE * deviation))


def _described(clean: Clean, features: Tensor, recent: Tensor) -> str:
    assert clean.input_profile is not None and clean.inputs is not None
    least = _NOTABLE + 3 / len(recent) ** 0.5
    if recent.ndim == 2:
        steps = ((recent - clean.inputs.mean) / clean.inputs.std).nan_to_num(0)
        moves = steps.clamp(-_MOST_STEP, _MOST_STEP).mean(0)
        changes = {
            f"{'higher' if move > 0 else 'lower'} values in the column {name}": abs(move)
            for name, move in zip(clean.inputs.names, moves.tolist(), strict=True)
        }
    else:
        moves, changes = clean.input_profile.standardised(features).mean(0), {}
        for name, size in clean.groups:
            own, moves = moves[:size], moves[size:]
            if len(own) and name in _WORDS:
                changes[_WORDS[name][bool(own.mean() > 0)]] = abs(float(own.mean()))
    largest = sorted(changes, key=changes.__getitem__, reverse=True)[:3]
    words = [change for change in largest if changes[change] > least]
    listed = " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
    return f"the inputs have {listed}" if words else UNKNOWN
