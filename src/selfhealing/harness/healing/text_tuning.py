"""Choosing the threshold and the gains on held-out training texts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from pydantic import BaseModel
from torch import Tensor

from selfhealing._progress.display import track
from selfhealing.api.control import Controller
from selfhealing.api.reader import Reader, Text, TextTarget
from selfhealing.harness.healing.healed import Healed
from selfhealing.harness.healing.holdout import affordable
from selfhealing.harness.healing.text_settings import TextHealing

_GRID = {
    "share": (1.0, 0.995, 0.99, 0.97, 0.95, 0.9),
    "kp": (0.0, 0.25, 0.5, 1.0),
    "kd": (0.0, 0.25, 0.5, 1.0),
    "ki": (0.0, 0.25, 0.5, 1.0),
    "c": (0.001, 0.1, 1.0),
}


def tuned(
    reader: Reader,
    texts: Sequence[Text],
    labels: Tensor | None,
    how: TextHealing,
    share: float,
    healed: Callable[[float, Controller], Healed],
    loss: Callable[[Healed], Tensor],
) -> tuple[Healed, dict[str, float]]:
    """One pass of coordinate search for the best oblivious accuracy within `max_drop`."""
    assert how.tune is not None
    predictions = reader.scores(reader.encode(texts)).argmax(1)
    labels = predictions if labels is None else labels
    rows = (predictions == labels).nonzero()[:, 0].tolist()
    with torch.enable_grad():
        found = how.tune.attack.rewrite(TextTarget(reader), [texts[n] for n in rows], labels[rows])
    changed = dict(enumerate(texts)) | dict(zip(rows, found, strict=True))
    attacked, controller = reader.encode(list(changed.values())), how.controller

    def made(setting: dict[str, float]) -> Healed:
        options = {key: value for key, value in setting.items() if key != "share"}
        changed = (
            controller.model_copy(update=options)
            if isinstance(controller, BaseModel)
            else controller
        )
        return healed(setting["share"], changed)

    def accuracy(model: Healed) -> float:
        right = replace(reader, model=model).scores(attacked).argmax(1) == labels
        return float(right.float().mean())

    best = {"share": share} | {k: getattr(controller, k) for k in _GRID if hasattr(controller, k)}
    record = accuracy(made(best))
    keys = [key for key in best if key != "share" or not how.embedding.sized]
    trials = [(key, value) for key in keys for value in _GRID[key]]
    for key, value in track(trials, "Tuning"):
        setting = {**best, key: value}
        if setting != best and any(setting.get(gain, 1) for gain in ("kp", "ki", "kd")):
            model = made(setting)
            if (score := accuracy(model)) > record and affordable(loss(model), how.max_drop):
                best, record = setting, score
    model = made(best)
    return model, {"share": best["share"], "drop": float(loss(model).double().mean())}
