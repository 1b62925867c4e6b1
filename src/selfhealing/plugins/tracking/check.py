"""Whether the controller is better than none, on held-out samples.

With the original at hand, the outputs must come significantly nearer to its own. A stored reference
has no outputs. Labels must then show a significant fall in the loss. In both cases, accuracy must
not fall significantly, and a `max_drop` that you give must be kept with 95% confidence. An output
other than the scores counts by how much further it gets from the original's, or else by its change.

With neither the original nor labels, no gain can be measured. The controller is then kept only if
the inputs' statistics are like the stored ones and the outputs' are not, which points to the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.torch.batches import batch_size_for
from selfhealing._internal.tracking.passes import run_to_last_site
from selfhealing._internal.tracking.profiles import differ, pooled, profile_of
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import Site, Steer, leave_alone
from selfhealing.api.cost import Allowance, is_significant
from selfhealing.api.errors import InputError
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Fitting
from selfhealing.api.reference import StoredReference
from selfhealing.api.task import OutputLoss
from selfhealing.plugins.tracking.targets import Target

_ALLOWANCE = Allowance(0.2)
"""It only sets the fewest samples to hold out, since the gain is tested and not bounded."""
_RISK = 0.01
"""The chance that two sets of like samples are taken for different ones."""
_HELD_PART, _MOST_HELD = 8, 512
"""One sample in eight is held out, up to this many."""


@dataclass(frozen=True)
class Check:
    faulty: HeldOut
    progress: Callable[[Tensor], Tensor] | None
    """Maps the healed model's scores to each sample's gain, if that can be measured."""
    max_drop: float | None
    by_original: bool = False
    """Whether the original's answers stand in for labels."""
    doubt: str | None = None
    """Where no gain can be measured, why there may be no fault."""
    healthy: HeldOut | None = None
    """The original on the same samples."""

    @classmethod
    def held_out_of(
        cls, fitting: Fitting, original: Fitting | None, sites: Sequence[Site]
    ) -> "Check":
        """Take the samples out of the data. Without labels, the original's answers are right."""
        most = max(2, min(_MOST_HELD, fitting.data.count() // _HELD_PART))
        allowance, max_drop = fitting.settings.allowance(_ALLOWANCE), fitting.settings.max_drop
        if original is None:
            if fitting.data.labelled:
                faulty = fitting.hold_out(allowance, most)
                return cls(faulty, _by_labels(faulty), max_drop)
            doubt = _doubt_of_a_fault(fitting, sites)
            return cls(fitting.hold_out(allowance, most), None, max_drop, doubt=doubt)
        healthy = original.hold_out(allowance, most)
        fitting.data = original.data
        labels = healthy.labels.split([len(batch) for batch in healthy.inputs])
        faulty = fitting.judged_on(list(zip(healthy.inputs, labels, strict=True)))
        before = healthy.distance(faulty.plain_scores)

        def progress(scores: Tensor) -> Tensor:
            return _nearer(before, healthy.distance(scores))

        return cls(faulty, progress, max_drop, not fitting.data.labelled, healthy=healthy)

    def verdict(self, healed: ClosedLoop) -> tuple[str | None, dict[str, Any]]:
        """Return why the controller isn't kept, if it isn't, and the figures for the summary."""
        scores = self.faulty.scores(healed)
        moved = self._other_outputs(healed)
        cost, before = self.faulty.cost_of(scores, moved), float(self.faulty.before.mean())
        figures: dict[str, Any] = dict(cost.figures())
        if self.progress is not None:
            figures |= {"held_out_before": before, "held_out_after": before - cost.drop}
        if self.by_original and figures["unit"] == "accuracy":
            figures["unit"] = "agreement with the original"
        if self.doubt:
            return self.doubt, figures
        if self.progress and (
            is_significant(cost.lost) or not is_significant(self.progress(scores))
        ):
            return "the held-out samples show no gain", figures
        for name, output in moved.items() if self.healthy else ():
            if is_significant(output.lost):
                return f"the output {name!r} gets further from the original's", figures
        if self.max_drop is not None and not (allowance := Allowance(self.max_drop)).accepts(cost):
            return f"healing may cost {allowance.objection(cost)}, more than max_drop", figures
        return None, figures

    def _other_outputs(self, healed: ClosedLoop) -> dict[str, OutputLoss]:
        """Return what each output other than the scores loses."""
        if self.healthy is None:
            return self.faulty.movements(healed)
        before, after = (self.healthy.movements(model) for model in (self.faulty.model, healed))
        return {
            name: OutputLoss(lost - before[name].lost, unit) for name, (lost, unit) in after.items()
        }


def _nearer(before: Tensor, after: Tensor) -> Tensor:
    """Return the relative fall in each distance, from -1 to 1, so that no one sample decides."""
    return ((before - after) / (before.abs() + after.abs() + 1e-12)).nan_to_num(-1)


def _by_labels(faulty: HeldOut) -> Callable[[Tensor], Tensor]:
    before = faulty.task.training_loss(faulty.plain_scores, faulty.labels)
    return lambda scores: _nearer(before, faulty.task.training_loss(scores, faulty.labels))


def _doubt_of_a_fault(fitting: Fitting, sites: Sequence[Site]) -> str | None:
    """Return why the states' difference from the stored ones may be no fault, if it may."""
    stored = fitting.reference
    assert isinstance(stored, StoredReference)
    if not stored.profiles:
        raise InputError(
            "on texts, a stored reference can't show that healing helps: give labels, or the "
            "original model as the reference"
        )
    inputs, scores = [], []
    for batch, _ in fitting.batches(fitting.data.samples, batch_size_for(fitting.data.example)):
        inputs.append(pooled(batch))
        scores.append(pooled(fitting.scores_in(batch, fitting.rollout(sites, batch)(leave_alone))))
    if differ(stored.profiles["inputs"], profile_of(inputs), _RISK):
        return "without labels, the inputs must be like the stored reference's, and they aren't"
    if not differ(stored.profiles["scores"], profile_of(scores), _RISK):
        return "the model's outputs are like the stored reference's"
    return None


def state_errors(
    fitting: Fitting, target: Target, sites: Sequence[Site], batch: Any, steer: Steer
) -> list[float]:
    """Return the size of the error that leaves each site, over that of the original's state."""
    errors: list[float] = []

    def watch(index: int, state: Tensor) -> Tensor:
        ours, error = rows(state := steer(index, state))
        norms = torch.stack([error.norm(), (ours + error).norm().clamp(min=1e-30)])
        errors.append(round(float((norms[0] / norms[1]).nan_to_num(1e9, 1e9)), 4))
        return state

    with target.beside(batch) as rows:
        run_to_last_site(fitting.rollout(sites, batch), watch, len(sites))
    return errors
