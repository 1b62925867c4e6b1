"""Running stored inputs through a monitor, as if they were arriving."""

from typing import Any

import torch

from selfhealing._internal.models.scorer import run_checked
from selfhealing._internal.progress.display import track
from selfhealing.api.scores import placement
from selfhealing.api.tensors import called
from selfhealing.harness.inputs.batches import any_batches
from selfhealing.harness.monitoring.monitor import Monitor

_BATCH = 32


@torch.no_grad()
def replay(monitor: Monitor, data: Any, batch_size: int | None) -> None:
    """Read the status after each batch, so that every shift gets its cause."""
    model = monitor.model
    batches = any_batches(data, model, batch_size or _BATCH, gaps=True)
    for number, (inputs, _) in enumerate(track(batches, "Watching")):
        if number == 0:
            run_checked(model, inputs[:2])  # which says in one line why they don't fit
        called(monitor, inputs.to(placement(model)[1] or inputs.dtype))
        monitor.status()
