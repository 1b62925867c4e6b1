"""Fitting the maps of `alignment.py` to unlabelled shifted inputs.

Each site's map is fitted in closed form, with the earlier sites' maps acting, all in one pass.
Correlations are restored only in narrow maps of many positions, since a vector's follow its class.

A classifier's states also move when only the mix of classes changes. So the clean moments are taken
with the mix that the aligned model sees in the shifted data, if that makes it clearly surer. Its
maps are then refined by information maximisation (Liang et al., 2020), which lowers

    mean H(p) + KL(mean p ‖ mix)

over the predicted probabilities p, if a trial makes it surer of other samples too.

Nothing is adapted unless the closed-form maps show a gain on shifted samples that they weren't
fitted on. If the samples are damaged, and the aligned answers are as varied as clean ones, the
measure is the estimate of accuracy that a monitor uses. Otherwise the outputs must come nearer to
those of clean samples, or a classifier must become clearly surer, which favours no mix of classes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from selfhealing._internal.monitoring.balance import balanced_confidence
from selfhealing._internal.torch.batches import joined
from selfhealing._internal.tracking.moments import Moments, diagonal, some_positions, transport
from selfhealing._internal.tracking.passes import run_to_last_site
from selfhealing.api.control import Rollout, Site, Steer, leave_alone
from selfhealing.api.cost import is_significant
from selfhealing.api.tensors import shapes_of
from selfhealing.plugins.feedback.alignment import Alignment, mixed

_FEWEST_SHIFTED = 16
"""With fewer shifted samples, their two halves have no usable deviations."""
_MOST_MIXED, _POSITIONS_TO_MIX, _MIXING_RIDGE = 64, 64, 0.05
"""Correlations are restored up to this many features and from this many positions, with a ridge."""
_VARIANCE_FLOOR = 1e-4
"""This share of a site's mean variance is added to each feature's, which may be constant."""
_MOST_MIXES, _SURER = 4, 0.85
"""The mix of classes is estimated again while that cuts the entropy to this share of what it was.
Where the mix hadn't changed, estimating it cut the entropy by 11% at most."""
_ONE_CLASS = 0.9
"""If the model gives one answer to this share of the shifted samples, it has either collapsed or
met only that class. Unless a repair makes its answers varied, it is left alone."""
_NEIGHBOURS, _MOST_REFERENCES = 3, 1000
"""An output's distance from clean ones is its mean distance to the nearest of this many."""
_CLEARLY_SURER = 0.9
"""A fall in entropy counts as a gain only below this share, which unshifted data didn't reach."""
_AS_VARIED = 1.5, 0.02
"""A factor and a margin on the clean chance that two answers agree."""
_CONFIDENCE = 0.85
"""Logits are softened until clean samples have this confidence, which needs no labels."""
_CLEARLY_NEARER = 0.95
"""Feedback is kept where its outputs are this near to clean ones, as a share of the maps' distance.
It was then more accurate too, as under noise. With a smaller lead, the maps were as good."""
_BATCH, _RATE = 64, 0.01
"""Information maximisation. The rate is per deviation, and falls to 0 over the second half."""
_HELD_EVERY = 4
"""One in this many batches is kept out of a trial of that, to see whether it carries over."""
_MIX_FLOOR = 0.1
"""Each class's share is raised by this much of an even share, so that none is ruled out."""


@dataclass(frozen=True)
class Plant:
    """The frozen model, as fitting runs it."""

    sites: Sequence[Site]
    rollout: Callable[[Any], Rollout]
    """Binds a batch of inputs at the sites."""
    read: Callable[[Any], Tensor]
    """Finds the task's scores in the model's output. Those of classes must be logits."""
    classifies: bool
    """Whether each sample has one class. Otherwise only the closed form applies."""
    refining: int
    """The samples that information maximisation may take in all. With 0 there is none."""
    at_once: int
    """The most samples in one pass of the closed form, which is exact if that is all of them."""
    is_damaged: bool
    """Whether the shifted samples are known to differ from clean ones of the same class."""

    def scores(self, batches: Sequence[Any], steer: Steer) -> Tensor:
        outputs = (self.read(self.rollout(batch)(steer)) for batch in batches)
        return torch.cat([scores.flatten(1).float() for scores in outputs])


def fit_maps(
    alignment: Alignment,
    plant: Plant,
    reference: "CleanReference",
    shifted: Sequence[Any],
    rival: Tensor | None,
) -> bool:
    """Fit the maps of `alignment`, if there is evidence of a gain. Return whether there is.

    `shifted` is at least two batches of inputs, in a random order.
    `rival` is the scores that feedback gives on `shifted`. If it is clearly better, it is kept.
    Fitting draws on torch's global generator.
    """
    with torch.no_grad():
        plain = plant.scores(shifted, leave_alone)
        if len(plain) < _FEWEST_SHIFTED:
            return False
        mix, maps = _fit_with_mix(plant, reference, shifted)
        if not _shows_gain(plant, reference, mix, shifted, plain):
            return False
        if rival is not None:
            aligned = reference.distances(plant.scores(shifted, _steering(maps))).mean()
            if reference.distances(rival.flatten(1).float()).mean() < _CLEARLY_NEARER * aligned:
                return False
    if plant.classifies and plant.refining and _refining_carries_over(plant, maps, mix, shifted):
        maps = _maximise_information(plant, maps, mix, shifted)
    for index, site_map in maps.items():
        feature_map: Any = alignment.maps[index]
        feature_map.scale = site_map.scale.to(feature_map.scale)
        feature_map.mixing = site_map.mixing
        centre = mixed(site_map.shifted_mean[None, None], site_map.mixing)[0, 0]
        offset = site_map.mean - site_map.scale * centre
        feature_map.offset = offset.to(feature_map.offset)
    return True


class _SiteMap(NamedTuple):
    """One site's map, in the terms that refining changes."""

    shifted_mean: Tensor
    scale: Tensor
    mean: Tensor
    std: Tensor
    """The clean deviation, which is the unit of a change to `mean`."""
    mixing: Tensor | None


_Maps = dict[int, _SiteMap]
"""By the site's index."""


def _steering(maps: _Maps) -> Steer:
    def steer(index: int, state: Tensor) -> Tensor:
        if (site_map := maps.get(index)) is None:
            return state
        centred = mixed(state - site_map.shifted_mean, site_map.mixing)
        return torch.addcmul(site_map.mean, centred, site_map.scale)

    return steer


def _moments(state: Tensor) -> Tensor:
    """Return each sample's mean and mean square over the positions, as (batch, 2, features)."""
    variance, mean = torch.var_mean(state.float(), 1, correction=0)
    mean = mean.cpu().double()
    return torch.stack([mean, variance.cpu() + mean.square()], 1)


def _variance(moments: Tensor) -> Tensor:
    return (moments[1] - moments[0].square()).clamp(min=0)


def _can_mix(site: Site) -> bool:
    return 1 < site.features <= _MOST_MIXED and site.positions >= _POSITIONS_TO_MIX


class CleanReference:
    """The clean moments at each aligned site, for each class that the model answers with."""

    def __init__(self, plant: Plant, batches: Sequence[Any]) -> None:
        inner = [index for index, site in enumerate(plant.sites) if not site.is_input]
        self.indices = inner or list(range(len(plant.sites)))
        self._sums: dict[int, Tensor] = {}
        self._counts = torch.zeros((), dtype=torch.float64)
        self.mixed = {index: Moments(True) for index in inner if _can_mix(plant.sites[index])}
        kept: list[Tensor] = []
        for batch in batches:
            states, output = plant.rollout(batch).uncontrolled()
            scores = plant.read(output).flatten(1).float()
            members = torch.ones(len(scores), 1).double()
            if plant.classifies:
                members = nn.functional.one_hot(scores.argmax(1).cpu(), scores.shape[1]).double()
            self._counts = self._counts + members.sum(0)
            for index in self.indices:
                sums = torch.einsum("bk,bmf->kmf", members, _moments(states[index]))
                self._sums[index] = self._sums.get(index, 0) + sums
            for index, moments in self.mixed.items():
                moments.add(*some_positions(states[index]))
            kept += scores[: _MOST_REFERENCES - len(kept)]
        self.scores = torch.stack(kept)

    @property
    def mix(self) -> Tensor:
        return self._counts / self._counts.sum()

    def moments(self, index: int, mix: Tensor) -> Tensor:
        """Return the (2, features) moments that clean data would have with this mix of classes."""
        mix = mix * (self._counts > 0)
        weights = mix / mix.sum() / self._counts.clamp(min=1)
        return torch.einsum("k,kmf->mf", weights, self._sums[index])

    def is_as_varied(self, logits: Tensor) -> bool:
        """Return whether two of these answers agree hardly more often than two clean ones."""
        counts, total = logits.argmax(1).bincount(), len(logits)
        agreeing = (counts * (counts - 1)).sum() / (total * (total - 1))
        return bool(agreeing <= _AS_VARIED[0] * self.mix.square().sum() + _AS_VARIED[1])

    def balanced(self, logits: Tensor) -> Tensor:
        """Return each answer's probability, once the classes have their clean shares."""
        temperatures = torch.logspace(-2, 2, 41).to(logits) * self.scores.std()
        confidences = torch.stack(
            [(self.scores / t).softmax(1).amax(1).mean() for t in temperatures]
        )
        temperature = temperatures[(confidences - _CONFIDENCE).abs().argmin()]
        size = (self.scores.std(1).mean() / logits.std(1).mean()).clamp(max=1)
        softened = (size * logits / temperature).nan_to_num().cpu()
        return balanced_confidence(softened[None], self.mix + 1e-6).flatten()

    def distances(self, scores: Tensor) -> Tensor:
        """Return how far each sample's scores lie from the nearest clean ones."""
        count = min(_NEIGHBOURS, len(self.scores))
        return torch.cdist(scores, self.scores).topk(count, largest=False).values.mean(1)


def _closed_form(
    plant: Plant, reference: CleanReference, mix: Tensor, batches: Sequence[Any]
) -> _Maps:
    """Fit each site's map as a pass reaches it, on all the samples that have reached it so far."""
    maps: _Maps = {}
    shifted = {index: Moments(index in reference.mixed) for index in reference.indices}

    def fit(index: int, state: Tensor) -> Tensor:
        if index in shifted:
            shifted[index].add(*some_positions(state))
            maps[index] = _site_map(reference, index, mix, shifted[index])
        return _steering(maps)(index, state)

    for _, alike in groupby(batches, shapes_of):
        for batch in joined(list(alike)).split(plant.at_once):
            run_to_last_site(plant.rollout(batch), fit, max(shifted) + 1)
    return maps


def _site_map(reference: CleanReference, index: int, mix: Tensor, shifted: Moments) -> _SiteMap:
    clean, (shifted_mean, covariance) = reference.moments(index, mix), shifted.of_states()
    floor = _VARIANCE_FLOOR * _variance(clean).mean() + torch.finfo(torch.float32).tiny
    std = (_variance(clean) + floor).sqrt()
    shifted_std = (diagonal(covariance).clamp(min=0) + floor).sqrt()
    mixing = None
    if shifted.mixing:
        wanted = reference.mixed[index].of_states()[1]
        matrix = transport(_correlations(covariance, floor), _correlations(wanted, floor))
        mixing = (matrix * shifted_std / shifted_std[:, None]).to(reference.scores)
    parts = shifted_mean, std / shifted_std, clean[0], std
    return _SiteMap(*(part.to(reference.scores) for part in parts), mixing)  # type: ignore[call-arg]


def _correlations(covariance: Tensor, floor: Tensor) -> Tensor:
    std = (covariance.diagonal().clamp(min=0) + floor).sqrt()
    return covariance / std / std[:, None] + _MIXING_RIDGE * torch.eye(len(std))


def _fit_with_mix(
    plant: Plant, reference: CleanReference, batches: Sequence[Any]
) -> tuple[Tensor, _Maps]:
    """Return the shifted data's mix of classes, and the maps for that mix."""
    mix = reference.mix
    maps = _closed_form(plant, reference, mix, batches)
    if not plant.classifies:
        return mix, maps
    scores = plant.scores(batches, _steering(maps))
    for _ in range(_MOST_MIXES):
        new_mix = scores.softmax(1).mean(0).cpu().double()
        new_maps = _closed_form(plant, reference, new_mix, batches)
        new_scores = plant.scores(batches, _steering(new_maps))
        if not _entropy(new_scores).mean() < _SURER * _entropy(scores).mean():
            break
        mix, maps, scores = new_mix, new_maps, new_scores
    return mix, maps


def _shows_gain(
    plant: Plant, reference: CleanReference, mix: Tensor, batches: Sequence[Any], plain: Tensor
) -> bool:
    """Fit on each half of the shifted samples, and test for a gain on the other half."""
    first, second = batches[::2], batches[1::2]
    by_batch = plain.split([len(batch) for batch in batches])
    before = torch.cat([*by_batch[::2], *by_batch[1::2]])
    after = torch.cat(
        [
            plant.scores(judged, _steering(_closed_form(plant, reference, mix, fitted)))
            for judged, fitted in ((first, second), (second, first))
        ]
    )
    return is_better(plant, reference, before, after)


def is_better(plant: Plant, reference: CleanReference, before: Tensor, after: Tensor) -> bool:
    """Return whether the scores `after` a repair are significantly better than those `before`."""
    if plant.classifies and plant.is_damaged and reference.is_as_varied(after):
        return is_significant(reference.balanced(after) - reference.balanced(before))
    if plant.classifies and _is_one_class(before):
        return False
    if is_significant(reference.distances(before) - reference.distances(after)):
        return True
    return plant.classifies and is_significant(_CLEARLY_SURER * _entropy(before) - _entropy(after))


def _refining_carries_over(plant: Plant, maps: _Maps, mix: Tensor, batches: Sequence[Any]) -> bool:
    """Refine on some of the samples, and return whether the model is then surer of the others.

    A large model can become sure of each fitted sample alone, which costs it accuracy on new ones.
    """
    held = batches[::_HELD_EVERY]
    fitted = [batch for number, batch in enumerate(batches) if number % _HELD_EVERY]
    refined = _maximise_information(plant, maps, mix, fitted)
    with torch.no_grad():
        before, after = (
            _entropy(plant.scores(held, _steering(tried))) for tried in (maps, refined)
        )
    return bool(after.mean() < _SURER * before.mean())


def _maximise_information(plant: Plant, maps: _Maps, mix: Tensor, batches: Sequence[Any]) -> _Maps:
    """Refine each feature's scale and shift, for sure answers that keep the mix of classes."""
    changes = {
        index: site_map.mean.new_zeros(2, len(site_map.mean), requires_grad=True)
        for index, site_map in maps.items()
    }

    def changed() -> _Maps:
        return {
            index: site_map._replace(
                scale=site_map.scale * changes[index][0].exp(),
                mean=site_map.mean + site_map.std * changes[index][1],
            )
            for index, site_map in maps.items()
        }

    weights = list(changes.values())
    optimiser = torch.optim.Adam(weights, _RATE)
    log_mix = (mix + _MIX_FLOOR / len(mix)).log().to(weights[0])
    steps = max(1, plant.refining // _BATCH)
    for step in range(steps):
        with torch.enable_grad():
            scores = plant.scores(_drawn(batches), _steering(changed()))
            seen = scores.softmax(1).mean(0)
            divergence = (seen * (seen.clamp(min=1e-6).log() - log_mix)).sum()
            slopes = torch.autograd.grad(
                _entropy(scores).mean() + divergence, weights, materialize_grads=True
            )
        for weight, slope in zip(weights, slopes, strict=True):
            weight.grad = slope.nan_to_num(0, 0, 0)
        optimiser.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / steps))
        optimiser.step()
    with torch.no_grad():
        return changed()


def _drawn(batches: Sequence[Any]) -> list[Any]:
    """Return random batches that hold enough samples for one step."""
    drawn, count = [], 0
    for number in torch.randperm(len(batches)).tolist():
        drawn.append(batches[number])
        count += len(batches[number])
        if count >= _BATCH:
            break
    return drawn


def _entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1).clamp(min=-1e4)).sum(1)


def _is_one_class(logits: Tensor) -> bool:
    return bool(logits.argmax(1).bincount().max() >= _ONE_CLASS * len(logits))
