"""Healing faults in the weights, with the healthy model as the reference.

It is tracking control, with the original's trajectory as the target. A pass goes through the sites
in order, and fits each one's control with the earlier ones already acting. Two such passes over the
first batch share out the budget, and one over all batches then fits the controls. QwT (Fu et al.,
2025) also corrects a quantised network by regressions in closed form, with a full matrix beside
each block.

Positions whose state or error is over three times that of nine in ten are left out of the fit.

Control may act after each layer and each normalisation that runs once in a pass, but not at the
class scores if the samples lack most classes. The fit reads at most 4,096 samples or 1 GiB, drawn
uniformly, and holds out an eighth of them. A model that generates text is fitted on windows of 256
tokens, each of which counts as a sample.
"""

from collections.abc import Callable, Mapping, Sequence
from math import ceil
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from selfhealing._internal.progress.display import track
from selfhealing._internal.torch.packed import packed_bytes
from selfhealing._internal.tracking.moments import Moments
from selfhealing._internal.tracking.passes import run_to_last_site, samples_in_a_pass
from selfhealing.api.allowance import warn_of_nothing
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import Site, leave_alone
from selfhealing.api.cost import NO_COST
from selfhealing.api.errors import InputError
from selfhealing.api.method import Fitting, Method
from selfhealing.api.reference import StoredReference
from selfhealing.api.tensors import AnyTensors, bytes_per_sample
from selfhealing.plugins.tracking.budget import ranks_within
from selfhealing.plugins.tracking.check import Check, state_errors
from selfhealing.plugins.tracking.control import NO_CONTROL, SCALES, SiteControl
from selfhealing.plugins.tracking.regression import Gains, Regression
from selfhealing.plugins.tracking.targets import Distribution, Target, Trajectory

_BUDGET = 0.05
"""By default the control may take this share of the faulty model's bytes."""
_BYTES_IF_SMALL, _BUDGET_IF_SMALL = 2**15, 0.3
"""That would hardly pay for a small model's scales, so it gets these bytes, up to this share."""
_BYTES_OF_A_GAIN = 4
"""The controller has one number of its own for each site."""
_MOST_SAMPLES, _MOST_BYTES = 4096, 2**30
_PLANNING_PASSES = 2
"""The first sees what scales leave. The second sees which errors an earlier site would remove."""
_PLANNING_ROWS = 4096
"""Planning takes no more samples than give every site this many positions."""
_ROWS_TO_MIX = 2
"""Features are mixed only where a batch has this many rows for each."""
_TRACED_VALUES = 2**21
"""The errors by layer and the time of a pass are measured on a batch of about this size."""
_PASSES_OF_A_SWEEP = 3
"""Both models run, and the moments and regressions take about as long as a third."""
_PARTS = {"embedding": "tracking", "controller": "learned"}


class ReferenceMethod(Method):
    """Fits a small linear control at each layer, in closed form and without labels."""

    arguments: ClassVar[frozenset[str]] = Method.arguments | {"reference", "budget"}
    takes_any_model: ClassVar[bool] = True
    resumes: ClassVar[bool] = False
    chosen_by: ClassVar[str | None] = "reference"
    how_to_ask: ClassVar[str] = "give a reference"
    weighted: bool = True
    """Whether an error counts by its effect on the output. Otherwise it counts by its size."""

    @classmethod
    def serves(cls, modality: str) -> bool:
        return modality in ("tensors", "texts")

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        for part in _PARTS.keys() & given.keys():
            raise InputError(f"healing from a reference has its own {part}: name none")
        return {**given, **_PARTS}

    def most_samples(self, example: Any) -> int | None:
        if not isinstance(example, AnyTensors):
            return None  # texts are in memory already
        return max(64, min(_MOST_SAMPLES, _MOST_BYTES // bytes_per_sample(example)))

    def sites(self, fitting: Fitting) -> list[Site]:
        reference = fitting.reference
        if reference is None:
            raise InputError("the method reference needs the healthy model: give reference=")
        if not isinstance(reference, StoredReference):
            return fitting.matching_sites(fitting.of(reference).weighted_sites())
        if fitting.settings.sites is not None:
            raise InputError("a stored reference has its own sites: give them to save_reference")
        return fitting.matching_sites(reference.sites)

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float:
        count = min(_MOST_SAMPLES, fitting.data.count())
        planned = _PLANNING_PASSES * min(count, samples_in_a_pass(sites), _planning_samples(sites))
        return _PASSES_OF_A_SWEEP * (count + planned)

    def samples_in_a_step(self, settings: Any) -> int:
        return 4

    def fit(self, fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
        reference, data = fitting.reference, fitting.data
        data.bounds = data.bounds if data.bounds_given else None  # since no input is changed
        fitting.data = data.with_samples(data.samples.split(_MOST_SAMPLES, fitting.seed)[0])
        original = fitting.of(reference) if isinstance(reference, nn.Module) else None
        check = Check.held_out_of(fitting, original, sites)
        if fitting.settings.sites is None and _lacks_most_classes(check, sites):
            sites = sites[:-1]
        target = _target(reference, original, sites)
        model_bytes = packed_bytes(fitting.model)
        usual = max(_BUDGET, min(_BUDGET_IF_SMALL, _BYTES_IF_SMALL / max(1, model_bytes)))
        budget = (fitting.settings.budget or usual) * model_bytes

        sweeps = _Sweeps(fitting, target, sites, target.sensitivities(self.weighted))
        ranks = sweeps.planned_ranks(int(budget) - _BYTES_OF_A_GAIN * len(sites))
        controls = sweeps.fitted(ranks)

        healed = _closed_loop(fitting, sites, controls)
        objection, figures = check.verdict(healed)
        if objection:
            more = "more data, or a larger budget" if check.progress else "labels"
            warn_of_nothing(objection, f"if the model has a fault, give {more}")
            healed = _closed_loop(fitting, sites, controls := [*map(SiteControl, sites)])
            figures = {"unit": figures["unit"], **NO_COST}

        batch = check.faulty.inputs[0][: samples_in_a_pass(sites, _TRACED_VALUES)]
        if original is not None:
            figures["state_errors"] = _errors_by_site(fitting, target, sites, batch, controls)
        return healed.add_to_summary(
            **figures,
            trained=float(not objection),
            bytes=sum(part.nbytes for part in healed.law.state_dict().values()),
            model_bytes=model_bytes,
            pass_time=round(fitting.time_ratio(healed, batch), 2),
        )


def _lacks_most_classes(check: Check, sites: Sequence[Site]) -> bool:
    """Return whether the last site is the class scores, and most classes never lead there.

    A control at the scores would then hold down the classes that the samples lack.
    """
    if check.healthy is None or not check.healthy.task.class_scores or len(sites) == 1:
        return False
    scores, last = check.healthy.plain_scores, sites[-1]
    is_head = not last.grid and last.features == scores.shape[1]
    return is_head and 2 * len(scores.argmax(1).unique()) < last.features


def _planning_samples(sites: Sequence[Site]) -> int:
    return ceil(_PLANNING_ROWS / min(site.positions for site in sites))


def _target(reference: Any, original: Fitting | None, sites: Sequence[Site]) -> Target:
    return Distribution(reference) if original is None else Trajectory(original, sites)


class _Sweeps:
    """Passes of the faulty model that fit each site's control as they reach it."""

    def __init__(
        self, fitting: Fitting, target: Target, sites: Sequence[Site], weights: Sequence[Tensor]
    ) -> None:
        self.fitting, self.target, self.sites, self.weights = fitting, target, sites, weights
        samples = fitting.data.samples
        self.samples = samples.part(torch.randperm(len(samples)))
        self.batch_size = fitting.settings.batch_size or samples_in_a_pass(sites)

    def planned_ranks(self, budget: int) -> list[int]:
        """Share the budget among the sites, by the errors on the first batch."""
        batch = self.samples.take(slice(min(self.batch_size, _planning_samples(self.sites))))[0]
        ranks, gains = [SCALES] * len(self.sites), dict[int, Gains]()

        def control(index: int, rows: list[Tensor]) -> SiteControl:
            has_enough = len(rows[0]) >= _ROWS_TO_MIX * self.sites[index].features
            mixing = bool(len(gains[index].by_rank)) if index in gains else has_enough
            moments = Moments(mixing and self.target.can_mix(index))
            regression = self._regression(index, moments, rows)
            new = regression.gains()
            gains[index] = gains.get(index, new).averaged_with(new)
            return self._control(index, regression, ranks[index])

        for _ in track(range(_PLANNING_PASSES), "Sharing the budget"):
            self._sweep(batch, control)
            ranks = ranks_within(list(gains.values()), budget)
        return ranks

    def fitted(self, ranks: Sequence[int]) -> list[SiteControl]:
        """Return the controls of these ranks. Each batch refits them on all the rows so far."""
        moments = [Moments(mixing=rank > SCALES) for rank in ranks]
        controls = [SiteControl(site) for site in self.sites]

        def control(index: int, rows: list[Tensor]) -> SiteControl:
            if ranks[index] != NO_CONTROL:
                regression = self._regression(index, moments[index], rows)
                controls[index] = self._control(index, regression, ranks[index])
            return controls[index]

        count = len(self.samples)
        batches = torch.arange(count).tensor_split(ceil(count / self.batch_size))
        for rows in track(batches, "Fitting controls"):
            self._sweep(self.samples.take(rows)[0], control)
        return controls

    def _control(self, index: int, regression: Regression, rank: int) -> SiteControl:
        return regression.control(rank, keeps_variance=index < len(self.sites) - 1)

    def _regression(self, index: int, moments: Moments, rows: list[Tensor]) -> Regression:
        site = self.sites[index]
        if not rows[0].square().sum().isfinite():
            raise InputError(f"the model's state overflows at {site.name!r}, beyond any control")
        moments.add(*rows)
        return Regression(site, self.target.errors(index, moments), self.weights[index])

    def _sweep(self, batch: Any, control: Callable[[int, list[Tensor]], SiteControl]) -> None:
        def steer(index: int, state: Tensor) -> Tensor:
            steered: Tensor = control(index, rows_of(state)).to(state.device)(state)
            return steered

        with self.target.beside(batch) as rows_of:
            run_to_last_site(self.fitting.rollout(self.sites, batch), steer, len(self.sites))


def _closed_loop(
    fitting: Fitting, sites: Sequence[Site], controls: Sequence[SiteControl]
) -> ClosedLoop:
    """Return the model under control at the sites that have any, or else at the first."""
    kept = tuple(index for index, control in enumerate(controls) if control.shift is not None)
    healed = fitting.embeddings(sites).close_loop(1.0, kept or (0,))
    for place, index in enumerate(kept):
        healed.law.projections[place] = controls[index].eval()
    return healed


def _errors_by_site(
    fitting: Fitting,
    target: Target,
    sites: Sequence[Site],
    batch: Any,
    controls: Sequence[SiteControl],
) -> Mapping[str, list[float]]:
    """Return each site's relative error, without and with control."""
    steers = leave_alone, lambda index, state: controls[index](state)
    before, after = (state_errors(fitting, target, sites, batch, steer) for steer in steers)
    return {site.name: [*pair] for site, *pair in zip(sites, before, after, strict=True)}
