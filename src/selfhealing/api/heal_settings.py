"""The settings of `heal`, which are also those of a defence in an experiment."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PositiveInt

from selfhealing._internal.registry.fields import Built
from selfhealing._internal.registry.threats import threat_settings
from selfhealing.api.control import Controller, Embedding
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Trainer
from selfhealing.api.options import Number, Options
from selfhealing.api.task import PredictionTask
from selfhealing.api.text import Rewriter

FEWEST_VOTES = 32
"""A vote begins with this many noisy passes, which is enough for a clear case."""


class Smoothing(Options):
    sigma: Number = Field(gt=0)
    """The noise's standard deviation, in the data's own units."""
    draws: int = Field(default=1000, ge=FEWEST_VOTES, le=10**7)
    """Noisy passes per certificate, and the most that a prediction takes."""
    alpha: Number = Field(default=0.001, gt=0, lt=0.5)
    """The chance that any one certificate is wrong."""


class Tuning(Options):
    attack: Annotated[Rewriter, Built("attack")] = Field(default="edits")  # type: ignore[assignment]
    """Makes examples against the undefended model, from held-out training texts."""
    samples: PositiveInt = 200
    """The most held-out texts to tune on."""


class HealSettings(Options):
    """Checked settings, with the defaults that `Healer.completed` filled in."""

    method: Annotated[Any, Built("method")]
    """The method of healing. The default is the one that the other keys ask for."""
    preset: str | None = None
    """`paper-pmp`, `paper-pid` or `author-pid`: a system of the dissertation's."""
    sites: tuple[str, ...] | None = None
    """Where control acts: `input`, `penultimate` and submodules' names."""
    embedding: Annotated[Embedding, Built("embedding")]
    """The model of the clean states at each site."""
    controller: Annotated[Controller, Built("controller")]
    """The rule that sets the control."""
    threat: Annotated[Any, PlainSerializer(lambda each: each and threat_settings(each))] = None
    """What to fit against, as the modality reads it."""
    trainer: Annotated[Trainer, Built("trainer")] | None = None
    """How to train the controller. Options alone change the default trainer's."""
    minutes: Number | None = Field(default=None, gt=0)
    """The time budget for the whole fit."""
    max_drop: Number | None = Field(default=None, ge=0, lt=1)
    """The clean accuracy that healing may cost."""
    budget: Number | None = Field(default=None, gt=0)
    """With a reference, the most that the control may take, as a share of the model's bytes."""
    task: Annotated[PredictionTask, Built("task")] | None = None
    """What the labels and the outputs mean. The default is what they show."""
    smoothing: Smoothing | None = None
    """Fit on Gaussian noise and vote over it, which gives certificates."""
    tune: Tuning | None = None
    """For texts, choose the ranks and gains on held-out training data."""
    batch_size: PositiveInt | None = None
    """The most samples in one pass of the model. A larger training step takes several passes."""

    def allowance(self, default: Allowance) -> Allowance:
        """Return `default`, with the user's `max_drop` if they gave one."""
        return default if self.max_drop is None else replace(default, max_drop=self.max_drop)


ARGUMENTS = frozenset({*HealSettings.model_fields, "disturbances", "shifted", "reference"})
"""The arguments of `heal` that a method may take. It hands `disturbances` on to its trainer, and
finds `shifted` with the data and `reference` in its `Fitting`."""
