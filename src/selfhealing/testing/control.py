"""Checks on embeddings and controllers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from selfhealing._internal.registry.lookup import build
from selfhealing.api.control import Controller, DeadBandLaw, Embedding, PairedController
from selfhealing.api.errors import brief
from selfhealing.harness.healing.files import from_record, to_record
from selfhealing.harness.healing.heal import heal
from selfhealing.testing import toys

_UNSAVED = (
    "keep all that it learns in tensor buffers or parameters (register_buffer), "
    "and rebuild it from exactly those in `restore`."
)


def check_embedding(embedding: Any) -> Iterator[str]:
    toys.expect(embedding, Embedding)
    yield from _check_loop(embedding, build("controller", "greedy"))


def check_controller(controller: Any) -> Iterator[str]:
    toys.expect(controller, Controller)
    paired = isinstance(controller, PairedController)
    embedding = controller.embedding if paired else {"name": "pca", "rank": 5}
    yield from _check_loop(build("embedding", embedding), controller)


def _check_loop(embedding: Embedding, controller: Controller) -> Iterator[str]:
    data, model = toys.pictures(), toys.network().double()
    healed = heal(model, data.train, embedding=embedding, controller=controller, max_drop=0.9)
    if healed.recipe.tuning.get("trained") == 0:  # as it is, it would pass by doing nothing
        for weight in healed.law.parameters():
            weight.data += 0.05 * torch.randn_like(weight)
    if isinstance(healed.law, DeadBandLaw):  # which would leave these clean inputs alone
        healed.law.dead_band.edge.fill_(-torch.inf)
    inputs = data.test.take(slice(5))[0].double()
    with torch.no_grad():
        together = healed(inputs)
    if not together.isfinite().all():
        yield "The healed model gives NaN or infinity."
        return
    if not _close(together, torch.cat([healed(one) for one in inputs.split(1)])):
        yield (
            "A sample's output depends on its batch mates: states are (batch, positions, "
            "features), so take no mean, norm or stopping test over axis 0."
        )
    try:
        with torch.inference_mode():
            healed(inputs.clone())
    except RuntimeError:
        yield "It fails under inference_mode: take its own gradients inside torch.enable_grad()."
    if any(weight.grad is not None for weight in model.parameters()):
        yield "It leaves gradients on the model: use torch.autograd.grad, not backward."
    try:
        with torch.no_grad():
            restored = from_record(
                to_record(healed), model, embedding=embedding, controller=controller
            )
            if not _close(together, restored(inputs)):
                yield f"It behaves differently after saving and loading: {_UNSAVED}"
    except Exception as error:  # whatever `restore` raises
        yield f"It can't be saved and loaded ({brief(error)}): {_UNSAVED}"


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-5, atol=1e-7)
