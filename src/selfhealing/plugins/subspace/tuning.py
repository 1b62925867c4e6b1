"""Choosing the share and the gains on held-out training texts."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import BaseModel

from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.lookup import describe
from selfhealing._internal.torch.batches import joined
from selfhealing.api.allowance import RANK_ALLOWANCE, warn_if_idle
from selfhealing.api.closed_loop import ClosedLoop
from selfhealing.api.held_out import HeldOut
from selfhealing.api.method import Embeddings, Fitting
from selfhealing.api.reader import TextTarget

_GRID = {
    "share": (1.0, 0.995, 0.99, 0.97, 0.95, 0.9),
    "kp": (0.0, 0.25, 0.5, 1.0),
    "kd": (0.0, 0.25, 0.5, 1.0),
    "ki": (0.0, 0.25, 0.5, 1.0),
    "c": (0.001, 0.1, 1.0),
}
"""The values to try, in the order of the search. The others are options of the controller."""


def tuned(fitting: Fitting, embeddings: Embeddings, held: HeldOut) -> ClosedLoop:
    """Make one pass of coordinate search for the best oblivious accuracy within `max_drop`."""
    settings, attacked = fitting.settings, _attacked_texts(fitting, held)
    allowance = settings.allowance(RANK_ALLOWANCE)
    options = dict(settings.controller) if isinstance(settings.controller, BaseModel) else {}

    def closed_loop(setting: dict[str, float]) -> ClosedLoop:
        controller = settings.controller
        if isinstance(controller, BaseModel):
            gains = {key: value for key, value in setting.items() if key != "share"}
            controller = controller.model_copy(update=gains)
        healed = embeddings.close_loop(setting["share"], controller=controller)
        healed.recipe = replace(healed.recipe, controller=describe("controller", controller))
        return healed

    def right_under_attack(healed: ClosedLoop) -> int:
        return int(held.right(held.scores(healed, [attacked])).sum())

    best = {"share": embeddings.share} | {key: options[key] for key in _GRID if key in options}
    most_right = right_under_attack(closed_loop(best))
    open_keys = [key for key in best if key != "share" or not settings.embedding.sized]
    trials = [(key, value) for key in open_keys for value in _GRID[key]]
    for key, value in track(trials, "Tuning"):
        setting = {**best, key: value}
        has_gain = any(setting.get(gain, 1) for gain in ("kp", "ki", "kd"))
        if setting != best and has_gain:
            right = right_under_attack(healed := closed_loop(setting))
            if right > most_right and allowance.accepts(held.cost(healed)):
                best, most_right = setting, right
    healed = closed_loop(best)
    warn_if_idle(healed.law, allowance)
    return healed.add_to_summary(share=best["share"])


def _attacked_texts(fitting: Fitting, held: HeldOut) -> list[Any]:
    """Return the first held-out texts. Those that the model gets right are attacked."""
    tuning = fitting.settings.tune
    assert tuning is not None
    texts = list(joined(held.inputs)[: tuning.samples])
    rows = held.before[: len(texts)].nonzero()[:, 0].tolist()
    with torch.enable_grad():
        target = TextTarget(fitting.reader())
        rewritten = tuning.attack.rewrite(target, [texts[row] for row in rows], held.labels[rows])
    for row, text in zip(rows, rewritten, strict=True):
        texts[row] = text
    return texts
