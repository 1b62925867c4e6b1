"""The repair of a lasting shift alone, without training. It is what a monitor heals with.

A model that feedback has healed keeps its controller, in a copy that gains the repair.
"""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Annotated, Any, ClassVar

from selfhealing._internal.registry.fields import Built
from selfhealing.api.allowance import warn_of_nothing
from selfhealing.api.cause import Cause
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import Site
from selfhealing.api.cost import NO_COST, CleanCost
from selfhealing.api.errors import InputError
from selfhealing.api.method import Fitting, Method
from selfhealing.api.tensors import bytes_per_sample
from selfhealing.plugins.feedback import samples
from selfhealing.plugins.feedback.adaptation import adapt, undo_everywhere
from selfhealing.plugins.feedback.dead_band import BandFit
from selfhealing.plugins.feedback.effort import ALLOWANCE, Effort
from selfhealing.plugins.feedback.law import FeedbackLaw
from selfhealing.plugins.feedback.method import feedback_sites

_MOST_KEPT, _MOST_BYTES, _FEWEST_KEPT = 2000, 2**29, 700
_HELD, _FOR_STATISTICS, _FOR_GATE, _MOST_SHIFTED = 400, 256, 500, 512
"""Few enough samples for each step that a small network is repaired in seconds."""
_WITHOUT_GATE = 64
"""Where there is no gate to fit, a rough figure for the cost on clean data is enough."""
_PASSES_OF_EACH_SHIFTED = 6
_PARTS = {
    "embedding": {"name": "statistics", "detail": True},
    "controller": {"name": "feedback", "corrections": (), "steering": False},
    "trainer": "distillation",  # whose disturbances the gate leaves to a model's own feedback
}


class AlignmentMethod(Method):
    """Fits only the repair that `shifted` adds to feedback."""

    arguments: ClassVar[frozenset[str]] = Method.arguments | {"shifted"}
    takes_any_model: ClassVar[bool] = True
    resumes: ClassVar[bool] = False
    cause: Annotated[Cause, Built("cause")] | None = None
    """A fault that is known to affect every input. It is undone for all, whatever `max_drop`."""
    diagnosed: bool = False
    """Whether the shifted inputs are known to be damaged, by no cause that has a name."""

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        for part in _PARTS.keys() & given.keys():
            raise InputError(f"the method alignment has its own {part}: name none")
        return {**given, **_PARTS}

    def most_samples(self, example: Any) -> int:
        fitting_in_memory: int = _MOST_BYTES // bytes_per_sample(example)
        return max(_FEWEST_KEPT, min(_MOST_KEPT, fitting_in_memory))

    def sites(self, fitting: Fitting) -> list[Site]:
        if (healed := _healed_by_feedback(fitting)) is not None:
            return list(healed.sites)
        return feedback_sites(fitting)

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float:
        shifted = min(_MOST_SHIFTED, len(fitting.data.shifted or ()))
        return _HELD + 2 * _FOR_STATISTICS + _PASSES_OF_EACH_SHIFTED * shifted

    def samples_in_a_step(self, settings: Any) -> int:
        return 4  # a pass without gradients on a few dozen takes about as much memory

    def fit(self, fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
        if (earlier := _healed_by_feedback(fitting)) is not None:
            fitting = fitting.of(earlier.model)
        fitting.data.bounds = samples.bounds_of(fitting, fitting.data.samples, sites)
        band = self._band(fitting, sites, earlier)
        allowance, shifted = fitting.settings.allowance(ALLOWANCE), fitting.data.shifted
        cost: CleanCost | None = None
        if self.cause is not None:
            cost = undo_everywhere(band, self.cause)
            warnings.warn(
                f"{self.cause.description}: fix the pipeline. The healed model undoes that for "
                "every input, so stop using it once the pipeline is fixed",
                stacklevel=1,
            )
        elif shifted is None:
            warn_of_nothing("there are no shifted inputs", "give some, or wait for an alarm")
        else:
            cost = adapt(band, shifted, allowance, self.diagnosed)
        if cost is None:
            figures = {"unit": band.held.task.unit, **NO_COST, "trained": 0.0, "aligned": 0.0}
            return earlier or band.healed.add_to_summary(**figures)
        cost = cost if earlier is None else band.held.cost(band.healed)
        return band.healed.add_to_summary(**cost.figures(), trained=1.0)

    def _band(self, fitting: Fitting, sites: Sequence[Site], earlier: ClosedLoop | None) -> BandFit:
        """Return a law without an alignment, and the samples to fit one on."""
        few = _WITHOUT_GATE if self.cause is not None or fitting.data.shifted is None else None
        held = fitting.hold_out(fitting.settings.allowance(ALLOWANCE), _HELD, few)
        if earlier is None:
            healed = fitting.close_loop(
                sites, samples.for_statistics(fitting, few or _FOR_STATISTICS)
            )
        else:
            healed = earlier.with_outer(None)
            healed.law = deepcopy(earlier.law)
        law = healed.law
        assert isinstance(law, FeedbackLaw)
        law.alignment = None
        if earlier is None:
            law.dead_band.edge.fill_(float("inf"))
        counts = {"statistics": _FOR_STATISTICS, "dead_band": _FOR_GATE, "shifted": _MOST_SHIFTED}
        return BandFit(fitting, healed, law, held, Effort.closed_form(**counts))


def _healed_by_feedback(fitting: Fitting) -> ClosedLoop | None:
    model = fitting.model
    return model if isinstance(model, ClosedLoop) and isinstance(model.law, FeedbackLaw) else None
