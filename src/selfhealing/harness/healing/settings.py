"""The settings of `heal`, which are also those of a defence in an experiment."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PositiveInt

from selfhealing._internal.registry.fields import Built
from selfhealing._internal.registry.threats import threat_settings
from selfhealing.api.control import Controller, Embedding
from selfhealing.api.cost import Allowance
from selfhealing.api.data import Trainer
from selfhealing.api.errors import unknown
from selfhealing.api.options import Number, Options
from selfhealing.api.text import Rewriter
from selfhealing.harness.healing.smoothing import Smoothing

SUBSPACE_ALLOWANCE = Allowance(0.02, risk=0.01)
"""The risk is small because many ranks and sets of sites are tried on the same samples."""
THREAT_ALLOWANCE = Allowance(0.15, class_factor=2)
"""Robustness costs 5 to 10 points on natural images, and most on the hard classes. Held-out
training samples show more, since the model has often learned them by heart."""

PRESETS: dict[str, dict[str, Any]] = {
    "paper-pmp": {
        "sites": ("input", "penultimate"),
        "embedding": {"name": "vgg-fcn"},
        # The author's step is 4/255 with momentum 0.9, on the mean over 256 samples of twice our
        # loss. Over ten steps, that moves each sample as far as this rate does.
        "controller": {"name": "pmp", "solver": "linearised-msa", "learning_rate": 0.0005},
    },
    "paper-pid": {
        "embedding": {
            "name": "tucker",
            "modes": "features",
            "measure": "singular-values",
            "variance": 0.99,
        },
        "controller": {"name": "pid", "kp": 0.5, "ki": 0.0, "kd": 0.5},
    },
    "author-pid": {
        "sites": ("word-embeddings", "early-blocks"),
        "embedding": {"name": "tucker", "modes": "features", "variance": 0.99, "centred": False},
        "controller": {"name": "pid", "kp": 0.5, "ki": 0.0, "kd": 0.5, "form": "averaged"},
    },
}


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given, over their preset's. A table without a name adds to it."""
    settings = {key: value for key, value in given.items() if value is not None}
    if isinstance(settings.get("tune"), bool):
        settings |= {"tune": {}} if settings.pop("tune") else {}
    name = settings.get("preset")
    if name is not None and str(name) not in PRESETS:
        raise unknown("preset", name, PRESETS)
    for key, default in PRESETS.get(str(name), {}).items():
        own = settings.get(key, default)
        adds = isinstance(default, Mapping) and isinstance(own, Mapping) and "name" not in own
        settings[key] = {**default, **own} if adds else own
    return settings


class Tuning(Options):
    attack: Annotated[Rewriter, Built("attack")] = Field(default="edits")  # type: ignore[assignment]
    """Makes examples against the undefended model, from held-out training texts."""
    samples: PositiveInt = 200
    """The most held-out texts to tune on."""


class HealSettings(Options):
    """Checked settings, with the defaults that `Healer.completed` filled in."""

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
    """The time budget for training."""
    max_drop: Number | None = Field(default=None, ge=0, lt=1)
    """The clean accuracy that healing may cost."""
    task: Literal["classes", "masks"] | None = None
    """Says that the outputs are class scores, where there are no labels to show it."""
    smoothing: Smoothing | None = None
    """Fit on Gaussian noise and vote over it, which gives certificates."""
    tune: Tuning | None = None
    """For texts, choose the ranks and gains on held-out training data."""
    batch_size: PositiveInt | None = None
    """The most samples in one pass of the model. A larger training step takes several passes."""

    def allowance(self, default: Allowance = SUBSPACE_ALLOWANCE) -> Allowance:
        """Return `default`, with the user's `max_drop` if they gave one."""
        return default if self.max_drop is None else replace(default, max_drop=self.max_drop)
