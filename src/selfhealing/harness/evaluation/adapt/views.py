"""Choosing the views that a model is attacked through, from how it behaves."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from selfhealing.api.attack import Forward, PassCounter, Target
from selfhealing.api.errors import InputError
from selfhealing.api.scores import has_bfloat16
from selfhealing.api.threat import Ball, Region
from selfhealing.harness.classifier import Classifier
from selfhealing.harness.evaluation.adapt import forwards
from selfhealing.harness.evaluation.adapt.head import find_head
from selfhealing.harness.evaluation.adapt.probe import Health, dead_values, health, instability
from selfhealing.harness.evaluation.adapt.surrogates import Repair, Skip, Smooth, Surrogate
from selfhealing.harness.evaluation.findings import Finding
from selfhealing.harness.healing.healed import Healed

_PROBED = 24
_DRAWS = 6
_LARGE_INPUT = 512
_HUGE_SCORES = 200
_REVIVED = 0.05
"""A view isn't kept in reserve if it alone gives a gradient to this share of the input's values."""


@dataclass(frozen=True)
class View:
    name: str
    target: Target
    use: Literal["always", "briefly", "reserve"] = "always"
    """While the exact gradient looks sound, `briefly` gets less effort and `reserve` none."""
    finding: Finding | None = None
    """What to report if this view breaks samples that earlier ones missed."""


@dataclass
class Survey:
    """What probing found."""

    real: Target
    """The model as it is, for the judge."""
    views: list[View] = field(default_factory=list)
    sound: bool = True
    findings: list[Finding] = field(default_factory=list)
    doubts: list[Finding] = field(default_factory=list)
    """Findings that matter only if the exact gradient leaves survivors."""


def survey(model: Classifier, ball: Ball, region: Region, counter: PassCounter) -> Survey:
    """Probe `model` on a few samples of `region`: one batch, halved until the device holds it."""
    order = torch.randperm(len(region)).to(region.centre.device)
    while True:
        few = region[order[: max(2, min(_PROBED, counter.batch_size))]]
        try:
            findings = list(instability(model, few.centre))
            draws = _DRAWS if any(each.code == "randomness" for each in findings) else 1
            found = Survey(Target(model, counter, draws), findings=findings)
            if ball.eps:
                _Surveyor(model, ball, few, found).run()
            return found
        except torch.OutOfMemoryError:
            if len(few) <= 2:
                raise InputError("the device runs out of memory on two samples") from None
            counter.batch_size = len(few) // 2


class _Surveyor:
    def __init__(self, model: Classifier, ball: Ball, region: Region, found: Survey) -> None:
        self.model, self.ball, self.region, self.found = model, ball, region, found
        self.tried: list[Health] = []
        self.causes: list[str] = []
        self.dead = torch.zeros_like(region.centre, dtype=torch.bool)
        """The input values that have no gradient in any view that is sure to run."""

    def run(self) -> None:
        model, found = self.model, self.found
        scores = model(self.region.centre)
        head, softmax = find_head(model, torch.cat([self.region.centre, self.region.random()])) or (
            None,
            False,
        )
        exact: forwards.Scores = model
        if softmax:
            exact = forwards.intercepted(model, Surrogate, head)
        elif (scores >= 0).all() and torch.allclose(scores.sum(1), scores.new_ones(()), atol=1e-3):
            exact = forwards.logged(model)
        state = self._health(exact) or Health(torch.zeros_like(self.region.centre), 1, 0, False)
        self.tried.append(state)
        found.sound = state.sound
        target = Target(
            self._safe(exact, state),
            found.real.counter,
            found.real.draws,
            self._cheap(exact, state),
        )
        found.views.append(View("", target))
        self.dead = dead_values(target, self.region, state)
        self._inside_the_bounds(exact)
        self._surrogates(head, softmax)
        self._add("jittered", forwards.jittered(exact, self.ball), "reserve", None)
        if isinstance(model.model, Healed):
            self._add("controls held", forwards.controls_held(model, model.model), "briefly", None)
            self._add("low loss", forwards.low_running_loss(model, model.model), "briefly", None)
        found.findings += _scale_findings(scores, softmax)
        for finding in _gradient_findings(state, self.causes):
            (found.doubts if finding.code == "misleading-gradient" else found.findings).append(
                finding
            )

    def _inside_the_bounds(self, exact: forwards.Scores) -> None:
        inputs, bounds = self.region.centre, self.region.bounds
        if bounds and (self.dead & ((inputs <= bounds[0]) | (inputs >= bounds[1]))).any():
            cause = "it clips its input, so values on a bound have no gradient"
            self._add("inside the bounds", forwards.inward(exact, *bounds), "always", cause)

    def _surrogates(self, head: int | None, softmax: bool) -> None:
        if head is not None and not softmax:
            forward = forwards.intercepted(self.model, Surrogate, head)
            if self._add("logits", forward, "always", "its last step disguises its logits"):
                self.causes.append("its last step disguises its logits")
        modes: list[tuple[str, type[Surrogate], Literal["always", "reserve"], str]] = [
            ("BPDA", Repair, "always", "its backward pass is incomplete"),
            ("skipping preprocessing", Skip, "reserve", "its preprocessing hides the gradient"),
            ("smoothed", Smooth, "reserve", "its activations are dead or saturated"),
        ]
        for name, mode, use, fallback in modes:
            causes: list[str] = []
            if self._health(forwards.intercepted(self.model, mode, head, causes)):
                cause = _listed(causes) or fallback
                if self._add(name, forwards.intercepted(self.model, mode, head), use, cause):
                    self.causes += causes

    def _add(
        self,
        name: str,
        forward: Forward,
        use: Literal["always", "briefly", "reserve"],
        cause: str | None,
    ) -> bool:
        """Add a view if it runs, and gives a gradient that no earlier one does."""
        state = self._health(forward)
        if state is None or state.zero == 1:
            return False
        if name != "low loss" and any(state.resembles(other) for other in self.tried):
            return False
        self.tried.append(state)
        revived = self.dead & (state.gradient != 0)
        if use == "always" or revived.float().mean() > _REVIVED:
            use, self.dead = "always", self.dead & ~revived
        message = f"The gradient is masked, as {cause}. Attacks that work around this ({name})"
        message += " broke samples that the model's own gradient missed."
        finding = Finding("masked-gradient", message) if cause else None
        real = self.found.real
        self.found.views.append(View(name, Target(forward, real.counter, real.draws), use, finding))
        return True

    def _health(self, forward: Forward) -> Health | None:
        """None if the model can't be run this way, which only means one view fewer."""
        try:
            return health(forward, self.region, self.found.real.counter)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception:
            return None

    def _safe(self, exact: forwards.Scores, state: Health) -> forwards.Scores:
        """A model that fails when asked for a gradient is asked for scores alone."""
        return (
            (lambda inputs: exact(inputs.detach()).detach())
            if state.zero == 1 and self._health(exact) is None
            else exact
        )

    def _cheap(self, exact: forwards.Scores, state: Health) -> Forward | None:
        """Reduced precision, if the hardware has it and it leaves the gradient much the same."""
        inputs = self.region.centre
        if not state.sound or inputs[0].numel() < _LARGE_INPUT or self.found.real.draws > 1:
            return None
        autocast = self.model.dtype == torch.float32 and has_bfloat16(inputs.device)
        for forward in [forwards.reduced(exact, each) for each in dict.fromkeys([autocast, False])]:
            rough = self._health(forward)
            if rough is not None and rough.resembles(state, 0.9):
                return forward
        return None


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


def _gradient_findings(state: Health, causes: list[str]) -> Iterator[Finding]:
    ending = f", as {_listed(causes)}" if causes else ""
    ending += ". Surrogate gradients (BPDA) and score-based search were tried."
    if state.zero >= 0.1:
        yield Finding(
            "zero-gradient", f"The gradient is zero on {state.zero:.0%} of samples{ending}"
        )
    if state.nan:
        yield Finding(
            "nan-gradient", f"The gradient holds NaN on {state.nan:.0%} of samples{ending}"
        )
    if state.misleading:
        yield Finding("misleading-gradient", f"The gradient fails to predict the loss{ending}")
