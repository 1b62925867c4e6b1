"""Feedback as a method of healing: its defaults, its sites and its cost.

Feedback acts at the input and after the first ten normalisations, or layers if there are fewer than
three. It keeps a uniform sample of at most 50,000 inputs or 1 GiB, and holds out a third of those,
up to 2,000. If a third is too few for `max_drop`, it holds out up to half.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from selfhealing._internal.monitoring.observer import input_and_inner_sites
from selfhealing._internal.registry.lookup import installed, name_of, option_names
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.control import ModelDependent, ModelSummary, PairedController, Site
from selfhealing.api.data import DisturbingTrainer
from selfhealing.api.errors import InputError
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.method import Fitting, Method
from selfhealing.api.tensors import bytes_per_sample
from selfhealing.plugins.feedback.design import designed, steers
from selfhealing.plugins.feedback.effort import expected_seconds
from selfhealing.plugins.feedback.fit import fit_feedback

_MOST_SITES = 10
"""Damage shows early, and each site adds about 2% to a pass."""
_MOST_KEPT, _MOST_BYTES, _FEWEST_KEPT = 50_000, 2**30, 1000
"""Memory doesn't grow with the data, but large inputs still leave enough for the allowance."""


class FeedbackMethod(Method):
    """Learns to undo random disturbances. It is what `heal` does with no other argument."""

    arguments: ClassVar[frozenset[str]] = Method.arguments | {
        "disturbances",
        "shifted",
        "trainer",
        "minutes",
    }
    takes_any_model: ClassVar[bool] = True
    how_to_ask: ClassVar[str] = "give no threat, embedding or controller"

    @classmethod
    def is_asked_for(cls, given: Mapping[str, Any], modality: str) -> bool:
        if given.keys() & {"threat", "smoothing"}:
            return False
        if "controller" in given:
            return paired_embedding(given["controller"]) is not None
        return "embedding" not in given

    def completed(self, given: dict[str, Any]) -> dict[str, Any]:
        controller = given.get("controller", "feedback")
        embedding = paired_embedding(controller) or "statistics"
        others = {key: value for key, value in given.items() if key != "disturbances"}
        defaults = {"embedding": embedding, "controller": controller}
        return {**defaults, **others, "trainer": _trainer(given)}

    def check(self, settings: HealSettings) -> None:
        if not isinstance(settings.trainer, DisturbingTrainer):
            raise InputError(f"the trainer {name_of('trainer', settings.trainer)} needs a threat")

    def most_samples(self, example: Any) -> int:
        fitting_in_memory: int = _MOST_BYTES // bytes_per_sample(example)
        return max(_FEWEST_KEPT, min(_MOST_KEPT, fitting_in_memory))

    def sites(self, fitting: Fitting) -> list[Site]:
        sites = designed(fitting, feedback_sites(fitting))
        if isinstance(trainer := fitting.settings.trainer, ModelDependent):
            trainer = trainer.for_model(ModelSummary.of(fitting.model, sites))
            fitting.settings = fitting.settings.model_copy(update={"trainer": trainer})
        return sites

    def cost(self, fitting: Fitting, sites: Sequence[Site]) -> float | None:
        return expected_seconds(fitting, sites) / fitting.seconds_per_pass()

    def samples_in_a_step(self, settings: HealSettings) -> int:
        return super().samples_in_a_step(settings) if steers(settings) else 1

    def fit(self, fitting: Fitting, sites: Sequence[Site]) -> ClosedLoop:
        return fit_feedback(fitting, sites)


def paired_embedding(controller: Any) -> str | None:
    """Return the embedding that a controller, as the user gave it, works with alone."""
    with suppress(InputError):  # which the settings report, with their key
        name = controller.get("name") if isinstance(controller, Mapping) else controller
        kind = installed().find("controller", name).load() if isinstance(name, str) else controller
        if isinstance(kind, PairedController):
            return kind.embedding
    return None


def feedback_sites(fitting: Fitting) -> list[Site]:
    """Return the named sites, or else the input and the first normalisations or layers."""
    inputs, inner = input_and_inner_sites(fitting)
    return [*inputs, *(inner if fitting.settings.sites else inner[:_MOST_SITES])]


def _trainer(given: Mapping[str, Any]) -> Any:
    """Return the trainer, with the arguments of `heal` that are options of it."""
    trainer = given.get("trainer", {})
    if isinstance(trainer, str):
        trainer = {"name": trainer}
    if isinstance(trainer, Mapping):
        trainer = {"name": "distillation", **trainer}
        if "disturbances" not in option_names("trainer", trainer["name"]):
            raise InputError(f"the trainer {trainer['name']} needs a threat to fit against")
    for key in ("disturbances", "minutes"):
        if key in given:
            if not isinstance(trainer, dict) or trainer.get(key) not in (None, given[key]):
                raise InputError(f"{key} is the trainer's own here: give it there alone")
            trainer[key] = given[key]
    return trainer
