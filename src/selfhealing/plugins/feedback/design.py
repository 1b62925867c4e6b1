"""Which parts of feedback a model gets, by its input's size and by what the user asked for.

Signals, tables and the smallest pictures are steered at the input and inside the model. A picture
of at least 32 pixels a side is corrected first. From 128 pixels nothing else is done, since such a
model affords too few steps of training for a learned map inside it.
"""

from collections.abc import Sequence

from selfhealing._internal.registry.lookup import build
from selfhealing.api.control import INPUT, Site
from selfhealing.api.correction import Correction
from selfhealing.api.errors import InputError
from selfhealing.api.heal_settings import HealSettings
from selfhealing.api.method import Fitting
from selfhealing.plugins.feedback.distillation import Distillation
from selfhealing.plugins.feedback.law import Feedback
from selfhealing.plugins.feedback.statistics import Statistics, is_picture

_LEAST_CORRECTED_SIDE, _LEAST_LARGE_SIDE, _MOST_CHANNELS = 32, 128, 4
"""More channels than this are no photograph, for which the corrections were made."""
_CORRECTIONS = ("despeckle", "notch", "deconvolution", "levels", "network")
"""Deconvolution needs a picture that is still a linear blur, so it comes before the levels."""
_FROM_SPECTRUM = ("notch", "deconvolution")
"""A small picture has too few frequencies for these to find a fault among."""
_PASSES_FOR_MODEL = 3000
"""With time for fewer plain passes, the model is hardly run. The corrections' policies then go by
the pixels, and the check on held-out samples is a short one."""
_OF_ANY_TRAINING = {"disturbances", "minutes"}
"""The trainer's options that the corrections follow too."""


def designed(fitting: Fitting, sites: list[Site]) -> list[Site]:
    """Fill in the controller's and the embedding's open options. Return the sites they need."""
    settings = fitting.settings
    controller, embedding = settings.controller, settings.embedding
    if not isinstance(controller, Feedback) or not isinstance(embedding, Statistics):
        return sites
    corrections, steering = controller.corrections, controller.steering
    is_large = _side_of_one_picture(sites) >= _LEAST_LARGE_SIDE
    if corrections is None:
        corrections = usual_corrections(sites)
    if steering is None:
        steering = not (is_large and corrections) or _asks_for_steering(settings, controller)
    if not steering:
        _check_without_steering(settings, controller, bool(corrections))
    detail = bool(corrections) if embedding.detail is None else embedding.detail
    parts = {
        "controller": controller.model_copy(
            update={"corrections": corrections, "steering": steering}
        ),
        "embedding": embedding.model_copy(update={"detail": detail}),
    }
    fitting.settings = settings.model_copy(update=parts)
    needs_inner_sites = steering or settings.sites is not None or fitting.data.shifted is not None
    return sites if needs_inner_sites else sites[:1]


def is_short(fitting: Fitting) -> bool:
    if not (minutes := fitting.settings.minutes):
        return False
    return 60 * minutes < _PASSES_FOR_MODEL * fitting.seconds_per_pass()


def steers(settings: HealSettings) -> bool:
    """Return whether the trainer has a learned map to train."""
    controller = settings.controller
    return not isinstance(controller, Feedback) or controller.steering is not False


def corrects(settings: HealSettings) -> bool:
    return isinstance(settings.controller, Feedback) and bool(settings.controller.corrections)


def _side_of_one_picture(sites: Sequence[Site]) -> int:
    """Return the picture's shorter side, or 0 unless a photograph is the model's one input."""
    first, *others = sites
    if not is_picture(first) or any(site.is_input for site in others):
        return 0
    return min(first.grid) if first.features <= _MOST_CHANNELS else 0


def usual_corrections(sites: Sequence[Site]) -> tuple[Correction, ...]:
    """Return the corrections that suit the input, which are none unless it is a picture."""
    if (side := _side_of_one_picture(sites)) < _LEAST_CORRECTED_SIDE:
        return ()
    is_large = side >= _LEAST_LARGE_SIDE
    names = (name for name in _CORRECTIONS if is_large or name not in _FROM_SPECTRUM)
    return tuple(build("correction", name) for name in names)


def _asks_for_steering(settings: HealSettings, controller: Feedback) -> bool:
    return bool(set(settings.sites or ()) - {INPUT} or _steering_options(settings, controller))


def _steering_options(settings: HealSettings, controller: Feedback) -> list[str]:
    """Return the options that the user gave, and that only steering has a use for."""
    trainer = settings.trainer
    if not isinstance(trainer, Distillation):
        return ["trainer"]
    given = trainer.model_dump(exclude_defaults=True, exclude={*_OF_ANY_TRAINING, "layouts"})
    given |= controller.model_dump(exclude_defaults=True, include={"hidden", "rank"})
    return list(given)


def _check_without_steering(settings: HealSettings, controller: Feedback, corrects: bool) -> None:
    if not corrects:
        raise InputError("without steering, feedback needs corrections, or it can do nothing")
    if unused := _steering_options(settings, controller):
        raise InputError(f"{unused[0]} is for steering, which is switched off")
