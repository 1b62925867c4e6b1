"""All that is kept of the clean data, to tell a stream from it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.monitoring.features import Features
from selfhealing._internal.monitoring.observer import Observation, Observer
from selfhealing._internal.monitoring.profile import Profile
from selfhealing._internal.registry.lookup import installed
from selfhealing._internal.torch.batches import joined
from selfhealing.api.cause import Cause, CleanInputs, channels_first
from selfhealing.api.control import Rollout
from selfhealing.api.errors import InputError
from selfhealing.api.tensors import shapes_of

_MOST_CORRELATED = 512

Bind = Callable[[Any], Rollout]
"""Binds the model to a batch, at an observer's sites."""


@dataclass(frozen=True)
class Clean:
    observer: Observer
    profile: Profile
    groups: Sequence[tuple[str, int]]
    """What the features measure, in order, with the number of each group."""
    input_profile: Profile | None
    inputs: CleanInputs | None
    """It is there if the model has one input, and that is watched."""

    @classmethod
    def measured(
        cls,
        observer: Observer,
        bind: Bind,
        batches: Sequence[Any],
        names: Sequence[str] | None = None,
        for_alarm: bool = False,
    ) -> tuple["Clean", Observation]:
        """Run the model on clean `batches`. `names` are those of a table's columns."""
        seen = observer.over(map(bind, batches))
        if not seen.features.isfinite().all():
            raise InputError("the model's states hold NaN or infinity on the clean data")
        by_site = observer.by_site(bind(batches[0][:2]))[1]
        groups = [(name, part.shape[1]) for site in by_site for name, part in site.items()]
        class_count = 1 if seen.logits is None else seen.logits.shape[1]
        with_faults = partial(_under_subtle_faults, observer, bind, batches if for_alarm else ())
        layout = _layout(observer, by_site)
        profile = Profile.of(seen.features, seen.classes, *layout, class_count, with_faults)
        of_inputs = input_profile(observer, bind, batches) if observer.inputs else None
        inputs = None
        if observer.inputs == 1:
            inputs = clean_inputs(inputs_in(observer, bind, batches), names)
        if names is not None and (inputs is None or inputs.commonest is None):
            raise InputError("columns names those of a table that is the model's one input")
        return cls(observer, profile, groups, of_inputs, inputs), seen


def _under_subtle_faults(
    observer: Observer, bind: Bind, batches: Sequence[Any], rows: Tensor
) -> list[Tensor]:
    """Return the features of these rows of `batches` under each subtle fault."""
    if observer.inputs != 1 or len({*map(shapes_of, batches)}) != 1:
        return []
    sizes = [len(batch) for batch in batches]
    chosen = torch.zeros(sum(sizes), dtype=torch.bool).index_fill(0, rows, True).split(sizes)
    some = joined([batch[own.nonzero()[:, 0]] for batch, own in zip(batches, chosen, strict=True)])
    example, features = next(iter(inputs_in(observer, bind, [some[:1]]))), []
    for cause in (cause for kind in installed_causes() for cause in kind.subtle(example)):
        change = partial(cause.undone_at, observer.sites[0])
        rollouts = (bind(batch).with_first_state(change) for batch in some.split(max(sizes)))
        features.append(torch.cat([*map(observer.to_last_site, rollouts)]))
    return features


def installed_causes() -> Iterator[type[Cause]]:
    for entry in installed().entries["cause"].values():
        with suppress(InputError):  # one that is broken or not installed stops no other
            yield entry.load()


def input_profile(observer: Observer, bind: Bind, batches: Sequence[Any]) -> Profile:
    """Return the profile of the inputs' own features, which takes no pass of the model."""
    features = torch.cat([observer.at_inputs(bind(batch)) for batch in batches])
    layout = _layout(observer, observer.by_input(bind(batches[0][:2])))
    return Profile.of(features, torch.zeros(len(features), dtype=torch.long), *layout)


def _layout(observer: Observer, by_site: Sequence[Features]) -> tuple[Tensor, Tensor]:
    """Return each feature's site, and whether it is a column of a table."""
    sites = [
        index
        for index, features in enumerate(by_site)
        for part in features.values()
        for _ in range(part.shape[1])
    ]
    are_columns = [index < observer.inputs and "values" in by_site[index] for index in sites]
    return torch.tensor(sites), torch.tensor(are_columns)


def inputs_in(observer: Observer, bind: Bind, batches: Iterable[Any]) -> Iterable[Tensor]:
    """Yield each batch's one watched input, with its channels first and on the CPU."""
    for batch in batches:
        found: list[Tensor] = []
        show = bind(batch).show_inputs
        assert show is not None
        show(lambda _, state, to=found: to.append(channels_first(observer.sites[0], state)))  # type: ignore[misc]
        yield found[0].detach().float().cpu()


def clean_inputs(batches: Iterable[Tensor], names: Sequence[str] | None) -> CleanInputs:
    rows, by_sample = [], []
    for inputs in batches:
        if inputs.ndim == 2:
            rows.append(inputs)
        else:
            flat = inputs.flatten(2)
            moments = flat.mean(2), flat.square().mean(2), flat.amin(2), flat.amax(2)
            by_sample.append(torch.stack(moments))
    if rows:
        return _of_a_table(torch.cat(rows), names)
    means, squares, lows, highs = torch.cat(by_sample, 1)
    mean, low, high = means.mean(0), lows.amin(0), highs.amax(0)
    for white in (1.0, 255.0):
        if low.min() >= 0 and white / 2 < high.max() <= white:
            low, high = torch.zeros_like(low), torch.full_like(high, white)
    std = (squares.mean(0) - mean.square()).clamp(min=0).sqrt()
    return CleanInputs(
        [*map(str, range(len(mean)))], mean, std, low, high.where(high > low, low + 1)
    )


def _of_a_table(rows: Tensor, names: Sequence[str] | None) -> CleanInputs:
    count = rows.shape[1]
    if names is not None and len(names) != count:
        raise InputError(f"there are {len(names)} names for the model's {count} columns")
    correlations = None
    if 1 < count <= _MOST_CORRELATED:
        correlations = rows.T.corrcoef().nan_to_num().fill_diagonal_(1)
    commonest = (rows == rows.mode(0).values).float().mean(0)
    shown = [*map(str, range(count))] if names is None else [repr(str(name)) for name in names]
    return CleanInputs(shown, rows.mean(0), rows.std(0), None, None, correlations, commonest)
