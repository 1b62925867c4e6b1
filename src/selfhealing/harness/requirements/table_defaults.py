"""The estimators' defaults for their trainer, chosen by how well they fit training rows."""

from typing import Any

from selfhealing.api.requirements import Task
from selfhealing.harness.requirements.result import ROUNDING

_FEW_ROWS = 256
"""So few rows make one batch, for which a weight of 2 is exactly a row that is there twice."""
_MOST_ROWS, _MOST_STEPS = 2048, 2000
"""In a batch, and in all: by then a batch's rates are precise, and a linear model has settled."""
_BETAS = (0.7, 0.99)
"""Adam with little momentum, so that the weights follow the multipliers without circling."""
_FOR_CLASSES = {"learning_rate": 0.12}
_FOR_AMOUNTS = {"learning_rate": 0.04, "dual_rate": 0.15, "damping": 13}
"""Standardised amounts need smaller weights than logits do, and so shorter steps."""
_FOR_BOUND_CLASSES = {"error_weight": 1.0, "dual_rate": 0.5, "damping": 8}
"""Under requirements, the least cross-entropy is no longer the least error, so both count."""


def table_defaults(task: Task, linear: bool, bound: bool) -> dict[str, Any]:
    """`bound` says whether there are requirements."""
    # What counts as negligible must shrink with a target that is given in very large units.
    small, rows = min(1.0, task.target_variance), len(task.train)
    adam = {"eps": 1e-8 * small, "fused": True}
    found = {"optimiser_options": adam, "tolerance": ROUNDING * small}
    if not linear:
        return found
    if rows <= _FEW_ROWS and not (task.classes or bound):  # plain least squares, solved exactly
        exact = {"line_search_fn": "strong_wolfe", "tolerance_grad": 0, "tolerance_change": 0}
        whole = {"batch_size": rows, "epochs": 3, "schedule": "constant"}
        return {"optimiser": "lbfgs", "optimiser_options": exact, **whole}
    size = rows if rows <= _FEW_ROWS else min(_MOST_ROWS, -(-rows // 4))
    return {
        **found,
        **(_FOR_CLASSES if task.classes else _FOR_AMOUNTS),
        **(_FOR_BOUND_CLASSES if task.classes and bound else {}),
        "optimiser_options": {**adam, "betas": _BETAS},
        "batch_size": size,
        "epochs": 60 if size == rows else max(5, min(20, _MOST_STEPS * size // rows)),
    }


def membership_defaults(task: Task, linear: bool) -> dict[str, Any]:
    """For the model of a row's group. It must hold on new rows, so it is brief and decays."""
    found = {**table_defaults(task, linear, bound=False), "epochs": 8}
    return {**found, "optimiser_options": {**found["optimiser_options"], "weight_decay": 1e-4}}
