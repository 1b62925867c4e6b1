"""Choosing the share and the gains on held-out training texts."""

from dataclasses import replace

import torch
from pydantic import BaseModel

from selfhealing._internal.progress.display import track
from selfhealing._internal.registry.lookup import describe
from selfhealing._internal.torch.batches import joined
from selfhealing.api.reader import Reader, TextTarget
from selfhealing.harness.healing.clean import CleanFit, warn_if_idle
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.held_out import HeldOut

_GRID = {
    "share": (1.0, 0.995, 0.99, 0.97, 0.95, 0.9),
    "kp": (0.0, 0.25, 0.5, 1.0),
    "kd": (0.0, 0.25, 0.5, 1.0),
    "ki": (0.0, 0.25, 0.5, 1.0),
    "c": (0.001, 0.1, 1.0),
}


def tuned(fit: CleanFit, reader: Reader, held: HeldOut) -> Healed:
    """One pass of coordinate search for the best oblivious accuracy within `max_drop`."""
    tuning, controller, allowance = (
        fit.settings.tune,
        fit.settings.controller,
        fit.settings.allowance(),
    )
    assert tuning is not None
    texts = joined(held.inputs)[: tuning.samples]
    rows = held.before[: len(texts)].nonzero()[:, 0].tolist()
    with torch.enable_grad():
        found = tuning.attack.rewrite(
            TextTarget(reader), [texts[n] for n in rows], held.labels[rows]
        )
    attacked = [*(dict(enumerate(texts)) | dict(zip(rows, found, strict=True))).values()]

    def made(setting: dict[str, float]) -> Healed:
        gains = {key: value for key, value in setting.items() if key != "share"}
        own = (
            controller.model_copy(update=gains) if isinstance(controller, BaseModel) else controller
        )
        healed = fit.healed(setting["share"], controller=own)
        healed.recipe = replace(healed.recipe, controller=describe("controller", own))
        return healed

    def right(healed: Healed) -> int:
        return int(held.right(held.scores(healed, [attacked])).sum())

    best = {"share": fit.share} | {
        k: getattr(controller, k) for k in _GRID if hasattr(controller, k)
    }
    record = right(made(best))
    keys = [key for key in best if key != "share" or not fit.settings.embedding.sized]
    trials = [(key, value) for key in keys for value in _GRID[key]]
    for key, value in track(trials, "Tuning"):
        setting = {**best, key: value}
        if setting != best and any(setting.get(gain, 1) for gain in ("kp", "ki", "kd")):
            score = right(healed := made(setting))
            if score > record and allowance.accepts(held.cost(healed)):
                best, record = setting, score
    warn_if_idle((healed := made(best)).law, allowance)
    return fit.costed(healed.noting(share=best["share"]), held)
