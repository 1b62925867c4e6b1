"""Choosing the views that a model is attacked through, from how it behaves.

Before it attacks, the suite probes the model. It watches torch's operations, so it needs no
knowledge of your classes. TorchScript is traced first, so that its operations can be watched too.

- If the model has int8 layers from `torch.ao`, the attacks run the same weights in float, and take
  that twin's gradient.
- If the model gives no gradient at all, the attacks run the cascade on gradients that are estimated
  from scores.
- If the model is random, the attacks average six draws for each gradient (EOT).
- If the model rounds, detaches, leaves torch, or runs under `no_grad`, the attacks pass a
  substitute gradient through that step (BPDA).
- If the model clips its input, or ignores faint values, the attacks take the gradient just inside
  the bounds, or past that step.
- If the model has saturated or oscillating activations, the attacks use a smooth one's gradient.
- If the model ends in a softmax, or disguises its logits, the attacks read the logits before that
  step, with losses that ignore scale.
- If the model came from `heal`, the attacks also try the undefended model's examples, the gradient
  with the controls held constant, and a loss that keeps the controller quiet.
- If the model compares a statistic of the whole sample with a threshold, as a dead band or a
  detector does, every survivor is attacked once from each side of that threshold.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from selfhealing._internal.models.outside import is_black_box
from selfhealing._internal.models.scorer import Scorer
from selfhealing._internal.torch.fast import can_lower_precision, fast_forward
from selfhealing._internal.torch.memory import is_out_of_memory
from selfhealing._internal.torch.state import seeded
from selfhealing.api.attack import Forward, Target
from selfhealing.api.errors import InputError, brief
from selfhealing.api.modality import Finding
from selfhealing.api.threat import Region
from selfhealing.harness.evaluation.suite import forwards
from selfhealing.harness.evaluation.suite.branches import sides_of_branches
from selfhealing.harness.evaluation.suite.head import find_head
from selfhealing.harness.evaluation.suite.probe import Health, dead_values, health
from selfhealing.harness.evaluation.suite.quantised import Dequantised, dequantised
from selfhealing.harness.evaluation.suite.surrogates import Repair, Skip, Smooth, Surrogate
from selfhealing.harness.evaluation.suite.tracing import Traced, is_scripted
from selfhealing.harness.healing.folded_norms import with_folded_norms
from selfhealing.harness.healing.healed import Healed

_PROBED, _PROBED_WITH_SOLVER = 24, 8
_DRAWS = 6
"""Calls of a random model per gradient."""
_LARGE_INPUT = 512
"""With fewer values in a sample, a faster layout or type costs more than it saves."""
_LAYOUT_CLOSENESS, _BFLOAT16_CLOSENESS = 0.99, 0.9
"""The least cosine to the exact gradient. bfloat16 only guides the search, so it may be rougher."""
_HUGE_SCORES = 200
"""A lead of this many logits makes cross-entropy's gradient underflow."""
_REVIVED = 0.05
"""A view gets full effort if it alone gives a gradient to this share of the input's values."""


@dataclass(frozen=True)
class View:
    """One way to run the model under attack."""

    name: str
    target: Target
    always: bool = True
    """Whether it gets full effort at once. Otherwise it must earn that in a trial."""
    finding: Finding | None = None
    """What to report if this view breaks samples that earlier ones missed."""


@dataclass
class Survey:
    """What probing found."""

    real: Target
    """The model as it is."""
    views: list[View] = field(default_factory=list)
    """The first has the exact gradient."""
    shortcut: View | None = None
    """A far cheaper model that is much like this one. What it breaks needs no other attack."""
    watchable: Target | None = None
    """The exact view as operations that can be watched, which TorchScript's can't."""
    sound: bool = True
    differentiable: bool = True
    """Whether any probed sample has a gradient."""
    black_box: bool = False
    """Whether the model is no torch code, so that the lack of a gradient hides nothing."""
    findings: list[Finding] = field(default_factory=list)
    doubts: list[Finding] = field(default_factory=list)
    """Findings that matter only if the exact gradient leaves survivors."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each view that couldn't run failed."""

    @property
    def scores_only(self) -> bool:
        return not self.differentiable and len(self.views) == 1

    def health(self, name: str, forward: Forward, region: Region) -> Health | None:
        """Probe a view's gradient. If it can't run, return None, and note why if it has a name."""
        try:
            return health(forward, region, self.real.counter)
        except Exception as error:  # a model can fail in any way when it is run otherwise
            if is_out_of_memory(error):
                raise
            if name:
                self.failures[name] = brief(error)
            return None


def survey(real: Target, region: Region, random: bool) -> Survey:
    """Probe the model on a few samples of `region`: one batch, halved until the device holds it."""
    order, counter = torch.randperm(len(region)).to(region.centre.device), real.counter
    most = _PROBED_WITH_SOLVER if _runs_solver(cast(Scorer, real.forward)) else _PROBED
    while True:
        probed = region[order[: max(2, min(most, counter.batch_size))]]
        try:
            result = Survey(replace(real, draws=_DRAWS if random else 1))
            _Surveyor(cast(Scorer, real.forward), probed, result).run()
            return result
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if len(probed) <= 2:
                raise InputError("the device runs out of memory on two samples") from None
            counter.batch_size = len(probed) // 2


def _runs_solver(model: Scorer) -> bool:
    """Say whether each pass runs a solver, which takes as long as tens of plain ones."""
    return isinstance(model.model, Healed) and model.model.law.iterative


class _Surveyor:
    """Probes one model on a few samples, and fills in its survey."""

    def __init__(self, model: Scorer, region: Region, survey: Survey) -> None:
        self.model, self.region, self.survey = model, region, survey
        self.tried: list[Health] = []
        self.causes: list[str] = []
        self.dead = torch.zeros_like(region.centre, dtype=torch.bool)
        """The input values that have no gradient in any view that is sure to run."""

    def run(self) -> None:
        """Fill in the survey: the exact view first, then each other that gives a new gradient."""
        model, survey = self.model, self.survey
        if is_black_box(model.model):
            survey.views.append(View("", survey.real))
            survey.sound, survey.differentiable, survey.black_box = False, False, True
            return
        scores, watched = model(self.region.centre), self._watchable()
        points = torch.cat([self.region.centre, self.region.random()])
        head, softmax = find_head(watched, points) or (None, False)
        exact: forwards.Scores = model
        watched_exact: forwards.Scores = watched
        if softmax:
            exact = watched_exact = forwards.intercepted(watched, Surrogate, head)
        elif _are_probabilities(scores):
            exact, watched_exact = forwards.logged(model), forwards.logged(watched)
        exact_health = survey.health("exact gradient", exact, self.region)
        if exact_health is None:
            exact_health = Health(torch.zeros_like(self.region.centre), 1, 0, misleading=False)
            exact = forwards.detached(exact)
        self.tried.append(exact_health)
        survey.sound, survey.differentiable = exact_health.sound, exact_health.zero < 1
        target = self._fastest(exact, exact_health)
        survey.views.append(View("", target))
        survey.watchable = (
            target if watched is model else replace(survey.real, forward=watched_exact)
        )
        self.dead = dead_values(target, self.region, exact_health)

        self._inside_the_bounds(exact)
        self._float_twin(watched, exact)
        self._surrogates(watched, head, softmax)
        self._branches(watched)
        rough = cast(forwards.Scores, target.rough.forward)
        self._add("jittered", forwards.jittered(rough, self.region))
        if isinstance(model.model, Healed):
            self._against_control(model.model)

        if model.form == "classes":
            survey.findings += _scale_findings(scores, softmax)
        for finding in _gradient_findings(exact_health, self.causes, survey.scores_only):
            if finding.code == "misleading-gradient":
                survey.doubts.append(finding)
            else:
                survey.findings.append(finding)

    def _branches(self, model: Scorer) -> None:
        """Add a view for each side of the model's thresholds on whole samples."""
        survey = self.survey
        if not survey.differentiable or _runs_solver(
            model
        ):  # a solver's own tests are no thresholds
            return
        try:
            sides = list(sides_of_branches(model, self.region))
        except Exception as error:  # a model can fail in any way when it is watched
            if is_out_of_memory(error):
                raise
            survey.failures["thresholds"] = brief(error)
            return
        for name, forward in sides:
            if survey.health(name, forward, self.region):
                survey.views.append(View(name, replace(survey.real, forward=forward)))

    def _against_control(self, healed: Healed) -> None:
        """Add the views that are for a healed model."""
        model, survey = self.model, self.survey
        self._add("controls held", forwards.controls_held(model, healed))
        self._add("low loss", forwards.low_running_loss(model, healed))
        cheap = partial(model.through, healed.unsolved)
        if _runs_solver(model) and survey.health("", cheap, self.region):
            survey.shortcut = View("without the solver", replace(survey.real, forward=cheap))

    def _watchable(self) -> Scorer:
        """Return the model as operations that can be watched, for which TorchScript is traced."""
        if not is_scripted(self.model.model):
            return self.model
        traced = replace(self.model, model=Traced(self.model.model))
        if self.survey.health("TorchScript trace", traced, self.region) is None:
            return self.model
        if self.survey.real.draws > 1 or self._agree(traced, self.model):
            return traced
        self.survey.failures["TorchScript trace"] = "it gives other scores than the model"
        return self.model

    def _agree(self, first: forwards.Scores, second: forwards.Scores) -> bool:
        """Say whether two views give the same scores on random points of the region."""
        with seeded(0):
            points = self.region.random()
        one, other = first(points), second(points)
        return bool((one - other).norm() <= 1e-4 * other.norm())

    def _inside_the_bounds(self, exact: forwards.Scores) -> None:
        """Add a view just inside the bounds, if values on them have no gradient."""
        inputs, bounds = self.region.centre, self.region.bounds
        if bounds and (self.dead & ((inputs <= bounds[0]) | (inputs >= bounds[1]))).any():
            cause = "it clips its input, so values on a bound have no gradient"
            self._add("inside the bounds", forwards.inward(exact, *bounds), True, cause)

    def _float_twin(self, model: Scorer, exact: forwards.Scores) -> None:
        """Add the views through float weights, if the model has quantised layers."""
        with Dequantised() as probe, suppress(Exception):  # `_add` reports why it can't run
            model(self.region.centre)
        if probe.used:
            twin, cause = dequantised(model), "its layers are quantised"
            if self._add("float twin", twin, True, cause):
                self.causes.append(cause)
                both = replace(self.survey.real, forward=forwards.borrowing(exact, twin))
                self.survey.views.append(View("float twin's gradient", both))

    def _surrogates(self, model: Scorer, head: int | None, softmax: bool) -> None:
        """Add the views with another backward pass, and note what each works around."""
        if head is not None and not softmax:
            forward = forwards.intercepted(model, Surrogate, head)
            if self._add("logits", forward, True, "its last step disguises its logits"):
                self.causes.append("its last step disguises its logits")
        modes: list[tuple[str, type[Surrogate], bool, str]] = [
            ("BPDA", Repair, True, "its backward pass is incomplete"),
            ("skipping preprocessing", Skip, False, "its preprocessing hides the gradient"),
            ("smoothed", Smooth, False, "its activations are dead or saturated"),
        ]
        for name, mode, always, fallback in modes:
            causes: list[str] = []
            noting = forwards.intercepted(model, mode, head, causes)
            if self.survey.health(name, noting, self.region[:2]):
                cause = _listed(causes) or fallback
                if self._add(name, forwards.intercepted(model, mode, head), always, cause):
                    self.causes += causes

    def _add(
        self, name: str, forward: Forward, always: bool = False, cause: str | None = None
    ) -> bool:
        """Add a view if it runs, and gives a gradient that no earlier one does."""
        probed = self.survey.health(name, forward, self.region)
        if probed is None or probed.zero == 1:
            return False
        if name != "low loss" and any(probed.resembles(other) for other in self.tried):
            return False
        self.tried.append(probed)
        revived = self.dead & (probed.gradient != 0)
        if always or (revived.float().mean() > _REVIVED and not self.survey.sound):
            always, self.dead = True, self.dead & ~revived
        target = replace(self.survey.real, forward=forward)
        self.survey.views.append(View(name, target, always, masked(cause, name) if cause else None))
        return True

    def _fastest(self, exact: forwards.Scores, exact_health: Health) -> Target:
        """Return the exact view with each speed-up that leaves it the same, or nearly."""
        target, inputs = replace(self.survey.real, forward=exact), self.region.centre
        if not exact_health.sound or inputs[0].numel() < _LARGE_INPUT or target.draws > 1:
            return target

        def keeps_gradient(forward: Forward, closeness: float) -> bool:
            probed = self.survey.health("", forward, self.region)
            return probed is not None and probed.resembles(exact_health, closeness)

        is_plain = exact is self.model and not isinstance(self.model.model, Healed)
        if is_plain and (run := with_folded_norms(self.model.model, inputs.shape[1:])):
            folded = partial(self.model.through, run)
            if keeps_gradient(folded, _LAYOUT_CLOSENESS) and self._agree(folded, exact):
                target, exact = replace(target, forward=folded), folded
        faster = fast_forward(exact)
        if keeps_gradient(faster, _LAYOUT_CLOSENESS) and self._agree(faster, exact):
            target = replace(target, forward=faster)
        if can_lower_precision(inputs.device, self.model.dtype):
            cheap = fast_forward(exact, bfloat16=True)
            if keeps_gradient(cheap, _BFLOAT16_CLOSENESS):
                return replace(target, cheap=cheap)
        return target


def _are_probabilities(scores: Tensor) -> bool:
    sum_to_one = torch.allclose(scores.sum(1), scores.new_ones(()), atol=1e-3)
    return bool((scores >= 0).all()) and sum_to_one


def masked(cause: str, view: str) -> Finding:
    """Return the finding that `view` broke samples because `cause` hid their gradient."""
    message = f"The gradient is masked, as {cause}. Attacks that work around this ({view})"
    return Finding(
        "masked-gradient", f"{message} broke samples that the model's own gradient missed."
    )


def _listed(causes: list[str]) -> str:
    distinct = list(dict.fromkeys(causes))
    return " and ".join(distinct[:3]) + (", among others" if distinct[3:] else "")


def _scale_findings(scores: Tensor, softmax: bool) -> Iterator[Finding]:
    if softmax and (scores.amax(1) == 1).float().mean() > 0.5:
        message = "The model ends in a saturated softmax, so the attacks read the logits before it."
        yield Finding("saturated-softmax", message)
    elif (lead := scores.topk(2, dim=1).values.diff().abs().median()) > _HUGE_SCORES:
        message = f"The logits are huge (a median lead of {lead:.3g}), which flattens cross-entropy"
        yield Finding("huge-logits", f"{message}, so the attacks used losses that ignore scale.")


def _gradient_findings(probed: Health, causes: list[str], scores_only: bool) -> Iterator[Finding]:
    ending = f", as {_listed(causes)}" if causes else ""
    ending += ". The attacks used its scores alone." if scores_only else "."
    if probed.zero >= 0.1:
        yield Finding(
            "zero-gradient", f"The gradient is zero on {probed.zero:.0%} of samples{ending}"
        )
    if probed.nan:
        yield Finding(
            "nan-gradient", f"The gradient holds NaN on {probed.nan:.0%} of samples{ending}"
        )
    if probed.misleading:
        yield Finding("misleading-gradient", f"The gradient fails to predict the loss{ending}")
