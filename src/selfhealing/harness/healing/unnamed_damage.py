"""The steps of healing that are particular to feedback: its sites, its strength and `detect`.

Feedback acts at the input and after the first ten normalisations, or layers if there are fewer than
three. It keeps a uniform sample of at most 50,000 inputs or 1 GiB, and holds out a third of those,
up to 2,000. If a third is too few for `max_drop`, it holds out up to half.

After training, the dead band is narrowed step by step for as long as `max_drop` allows, until a
fifth of the clean held-out samples lie outside it. The summary gives that share as `controlled`. If
that keeps less than half of the gain on disturbed held-out samples, `heal` warns you and says what
a larger `max_drop` would give. If there is no gain, it returns a controller that does nothing.

With `shifted`, part of each batch has clean inputs made to resemble them in their channels' means
and spectra. In the second half of training another part has the shifted inputs themselves, with the
healed model's own answers made surer. `max_drop` still holds on clean inputs.

`detect` reads the errors at every site. It is calibrated on the held-out samples, so on clean
inputs like those it is at most 0.05 for about 5% of them. That takes 40 distinct samples in all.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, sqrt
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.batches import batch_size_for
from selfhealing.api.control import DeadBandLaw, DetectingLaw, Rollout, Site
from selfhealing.api.cost import NO_COST, Allowance, CleanCost
from selfhealing.api.data import Samples
from selfhealing.api.errors import InputError
from selfhealing.api.layout import apparent_channels
from selfhealing.api.threat import Bounds
from selfhealing.harness.healing.allowance import larger_max_drop, warn_of_nothing, warn_of_too_few
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.healer import FittingData, Healer
from selfhealing.harness.healing.held_out import HeldOut
from selfhealing.harness.healing.rollout import INPUT
from selfhealing.harness.healing.settings import HealSettings
from selfhealing.harness.healing.sites import find_sites, layer_sites, normalisation_sites
from selfhealing.harness.inputs.batches import batches

ALLOWANCE = Allowance(0.01)
"""The clean accuracy that feedback may cost, unless `max_drop` is given."""
_CONTROLLED_SHARES = (0, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.2)
"""The shares of clean samples to try outside the dead band. On corrupted training images, a
ResNet-20 gained nothing by more than a fifth."""
_ONE_SIDED_95 = 1.645
_MOST_SITES = 10
"""Damage shows early, and each site adds about 2% to a pass."""
_FEWEST_NORMALISATIONS = 3
_MOST_DRAWS = 10
_LEAST_TRIED, _TRIED_VALUES = 500, 2**18
"""The gain is measured on this many disturbed inputs, or on small ones with this many values."""
_DETECTOR_SHARE, _LEAST_FOR_DETECTOR = 0.1, 1000
"""The detector and the dead band learn from this share of as many samples as training saw."""


def feedback_sites(model: nn.Module, example: Tensor, names: Sequence[str] | None) -> list[Site]:
    """The named sites, or else the input and the first normalisations, or the first layers."""
    sites = find_sites(model, example, [INPUT] if names is None else names)
    if names is None:
        inner = normalisation_sites(model, example)
        inner = inner if len(inner) >= _FEWEST_NORMALISATIONS else layer_sites(model, example)
        sites += inner[:_MOST_SITES]
    if sites[0].name == INPUT and apparent_channels(example) == "last":
        sites[0] = Site(INPUT, tuple(example.shape[1:3]), example.shape[3], feature_axis=3)
    return sites


def observed_bounds(samples: Samples, default: Bounds) -> Bounds:
    """`default` if the data fills a good part of it, or else the range of each column or of all."""
    size = batch_size_for(samples.take(slice(1))[0])
    extremes = torch.cat([torch.stack(x.aminmax(dim=0)) for x, _ in samples.batches(size)])
    low, high = extremes.aminmax(dim=0) if extremes.ndim == 2 else extremes.aminmax()
    usual = default and default[0] <= low.min() and default[1] / 2 <= high.max() <= default[1]
    return default if usual else (low.tolist(), high.tolist())


@dataclass(frozen=True)
class FeedbackFit:
    """Trains a law under disturbances, and fits its dead band and its detector."""

    healer: Healer
    healed: Healed
    data: FittingData
    held: HeldOut
    settings: HealSettings

    def train(self) -> None:
        """Train the law, and let it act on as many samples as clean accuracy allows."""
        law, allowance = self.healed.law, self.healer.allowance(self.settings)
        if not isinstance(law, DeadBandLaw):
            raise InputError("without a threat, a trained controller's law must be a DeadBandLaw")
        if warn_of_too_few(len(self.held), allowance):
            self._switch_off(law)
            return
        self.healed.noting(**self.healer.train(self.healed, self.data, self.held, self.settings))
        everywhere = self.held.cost(self.healed)
        oddness = self._fit_dead_band(law)
        ranked = oddness[: len(self.held)].sort(descending=True).values
        edges = [ranked[int(share * len(ranked))] for share in _CONTROLLED_SHARES]
        costs = [everywhere.where(oddness > edge) for edge in edges]
        # Stopping at the first that fails keeps the risk of the whole search that of one test.
        failed = (step for step, cost in enumerate(costs) if not allowance.accepts(cost))
        chosen = max(0, next(failed, len(costs)) - 1)
        limited = chosen < len(costs) - 1
        before, after, most = self._right_when_disturbed(law, edges[chosen], edges[-1])
        law.dead_band.edge.fill_(edges[chosen])
        self.healed.noting(
            **costs[chosen].figures(allowance.max_drop if limited else -inf),
            trained=1.0,
            controlled=float((ranked > edges[chosen]).double().mean()),
            disturbed_before=float(before.mean()),
            disturbed_after=float(after.mean()),
        )
        if self.data.shifted is None and not _is_significant(after - before):
            self._switch_off(law)
            self.healed.noting(disturbed_after=float(before.mean()))
            remedy = "give more data, or disturbances that suit it"
            if _is_significant(most - before):
                remedy = f"give more data. {_offer(most, costs, allowance)}"
            warn_of_nothing("feedback wins back no accuracy on disturbed held-out samples", remedy)
        elif _is_significant(most - after) and (after - before).mean() < (most - after).mean():
            warnings.warn(
                f"within max_drop, feedback lifts accuracy on disturbed held-out samples only from "
                f"{before.mean():.1%} to {after.mean():.1%}. {_offer(most, costs, allowance)}",
                stacklevel=1,
            )

    def fit_detector(self) -> None:
        law, held = self.healed.law, self.held.samples
        assert isinstance(law, DetectingLaw)
        assert held is not None

        def errors(samples: Samples, disturbed: bool = False) -> Tensor:
            rollouts = map(self._rollout, self._batches(samples, disturbed))
            return torch.cat([law.with_errors(rollout)[1] for rollout in rollouts])

        some = self._some_samples()
        damaged = None if self.settings.threat else errors(some, disturbed=True)
        law.detector.fit(errors(some), damaged, errors(held))

    def _fit_dead_band(self, law: DeadBandLaw) -> Tensor:
        """Learn what damage looks like at the first site. Return each held sample's oddness."""

        def errors(batches: Iterable[Tensor]) -> Tensor:
            rollouts = map(self._rollout, batches)
            return torch.cat([law.first_errors(_first_state(rollout)) for rollout in rollouts])

        some, shifted = self._some_samples(), self.data.shifted
        damaged = errors(self._batches(some, disturbed=True))
        if shifted is not None:  # a third of the damage, as in training
            drawn = torch.randint(len(shifted), (len(some) // 2,))
            damaged = torch.cat([damaged, errors(self._batches(shifted.part(drawn)))])
        law.dead_band.fit(errors(self._batches(some)), damaged)
        oddness: Tensor = law.dead_band(errors(self.held.inputs)).cpu()
        return oddness

    def _switch_off(self, law: DeadBandLaw) -> None:
        law.dead_band.edge.fill_(inf)
        seen = self.healed.recipe.tuning.keys() & {"samples_seen", "disturbed_before"}
        kept = {name: self.healed.recipe.tuning[name] for name in sorted(seen)}
        figures = {**kept, **NO_COST, "trained": 0.0, "controlled": 0.0}
        self.healed.recipe = replace(self.healed.recipe, tuning=figures)

    def _right_when_disturbed(self, law: DeadBandLaw, *edges: Tensor) -> Tensor:
        """Return each sample's share of right disturbed copies: undefended, and at each edge.

        Few samples are disturbed many times each, or a real gain would be lost in the draws' noise.
        """
        held, draws = self.held, []
        tried = max(_LEAST_TRIED, _TRIED_VALUES // self.data.example[0].numel())
        clean = torch.cat(held.inputs)[: min(len(held), tried)]
        for _ in range(min(_MOST_DRAWS, tried // len(clean))):
            damaged = self._disturbed(clean).split(len(held.inputs[0]))
            rows = [held.right(held.scores(held.model, damaged))]
            for edge in edges:
                law.dead_band.edge.fill_(edge)
                rows.append(held.right(held.scores(self.healed, damaged)))
            draws.append(torch.stack(rows).double())
        return torch.stack(draws).mean(0)

    def _some_samples(self) -> Samples:
        seen = self.healed.recipe.tuning.get("samples_seen", 0)
        count = max(_LEAST_FOR_DETECTOR, int(_DETECTOR_SHARE * seen))
        return self.data.samples.part(torch.randperm(len(self.data.samples))[:count])

    def _disturbed(self, inputs: Tensor) -> Tensor:
        trainer: Any = self.settings.trainer
        disturbed: Tensor = trainer.disturbed(inputs, self.data.bounds)
        return disturbed

    def _batches(self, samples: Samples, disturbed: bool = False) -> Iterator[Tensor]:
        """A table's disturbances draw on other rows, so they meet larger batches than the model."""
        for inputs, _ in batches(samples, self.healed.model, batch_size_for(self.data.example)):
            changed = self._disturbed(inputs) if disturbed else inputs
            yield from changed.split(len(self.held.inputs[0]))

    def _rollout(self, inputs: Tensor) -> Rollout:
        return self.healer.rollout(self.healed.model, self.healed.sites, inputs)


def _first_state(rollout: Rollout) -> Tensor:
    seen: list[Tensor] = []

    def note(index: int, state: Tensor) -> Tensor:
        if index == 0:
            seen.append(state.clone())
        return state

    rollout(note)
    return seen[0]


def _is_significant(gains: Tensor) -> bool:
    """Whether the mean gain is above zero with 95% confidence, by the normal approximation."""
    return bool(gains.mean() > _ONE_SIDED_95 * gains.std() / sqrt(len(gains)))


def _offer(right: Tensor, costs: Sequence[CleanCost], allowance: Allowance) -> str:
    """Say what the narrowest dead band would give, and what it would cost."""
    costliest = max(costs, key=allowance.needed_for)
    return (
        f"With {larger_max_drop(costliest, allowance)} it would reach {right.mean():.1%}, and "
        f"cost {allowance.objection(costliest)}"
    )
