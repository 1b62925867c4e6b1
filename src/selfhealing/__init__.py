"""Make a trained PyTorch model correct itself, and measure whether that helped.

The names load on first use, so that the command line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from selfhealing.api.errors import AttackError, InputError
from selfhealing.api.hooks import Ref, hookimpl

if TYPE_CHECKING:
    from selfhealing.harness.evaluation.evaluate import evaluate
    from selfhealing.harness.healing.export import export
    from selfhealing.harness.healing.files import load, save
    from selfhealing.harness.healing.fit import heal
    from selfhealing.harness.navigation.grid import NavigationEnv
    from selfhealing.harness.navigation.policy import train_policy
    from selfhealing.harness.published import pretrained
    from selfhealing.harness.requirements.audit import audit
    from selfhealing.harness.requirements.estimators import (
        ConstrainedClassifier,
        ConstrainedRegressor,
    )
    from selfhealing.harness.requirements.train import train
    from selfhealing.harness.retention.environment import RetentionEnv
    from selfhealing.harness.saved_models import load_models

__all__ = [
    "AttackError",
    "ConstrainedClassifier",
    "ConstrainedRegressor",
    "InputError",
    "NavigationEnv",
    "Ref",
    "RetentionEnv",
    "audit",
    "evaluate",
    "export",
    "heal",
    "hookimpl",
    "load",
    "load_models",
    "pretrained",
    "save",
    "train",
    "train_policy",
]

_LAZY = {
    "ConstrainedClassifier": "requirements.estimators",
    "ConstrainedRegressor": "requirements.estimators",
    "NavigationEnv": "navigation.grid",
    "RetentionEnv": "retention.environment",
    "audit": "requirements.audit",
    "evaluate": "evaluation.evaluate",
    "export": "healing.export",
    "heal": "healing.fit",
    "load": "healing.files",
    "load_models": "saved_models",
    "pretrained": "published",
    "save": "healing.files",
    "train": "requirements.train",
    "train_policy": "navigation.policy",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.harness.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
