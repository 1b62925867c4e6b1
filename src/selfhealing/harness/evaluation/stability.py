"""Tests of whether a model's scores depend on anything but the input."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.state import seeded
from selfhealing.api.attack import Target
from selfhealing.api.modality import Finding
from selfhealing.api.scores import placement
from selfhealing.harness.evaluation.judge import rows_of

RANDOM = Finding(
    "randomness",
    "The model is random, so accuracy is its mean over fresh draws, and attacks on tensors "
    "averaged their gradients (EOT).",
)
_BATCH_DEPENDENT = Finding(
    "batch-dependence",
    "A sample's scores depend on its batch mates, so the figures hold only for these "
    "batches, and an attacker who picks the batch can do better.",
    trusted=False,
)
_PROBED = 24


def stateful(names: list[str]) -> Finding:
    return Finding(
        "stateful",
        f"The model is stateful: it changes its {names[0]!r} when it is called in eval mode. The "
        "figures hold only for this order of calls, and an attacker can steer that state.",
        trusted=False,
    )


def instability(
    model: nn.Module, target: Target, inputs: Any, changed: Callable[[], list[str]]
) -> Iterator[Finding]:
    """Findings for scores that change from call to call, or with the rest of the batch."""
    inputs = inputs[:_PROBED]
    first, half = target.scores(inputs), max(1, len(inputs) // 2)
    spread = (first - first.mean(1, keepdim=True)).abs().nan_to_num(0, 0, 0).mean()
    noise = max(1e-4, 8 * torch.finfo(placement(model)[1] or first.dtype).eps) * spread

    def change(other: Tensor, reference: Tensor = first) -> Tensor:
        return (other - reference[: len(other)]).abs().nan_to_num(0, 0, 0).mean(1)

    def from_one_seed() -> Tensor:
        with seeded(0):
            return target.scores(inputs)

    repeated = torch.stack([change(target.scores(inputs)) for _ in range(3)])
    if repeated.max() > noise:
        before = _attributes(model)
        drifts = change(from_one_seed(), from_one_seed()).max() > noise
        moved = [name for name, value in _attributes(model).items() if before.get(name) != value]
        if drifts and (names := changed() or moved):
            yield stateful(names)
            return
        yield RANDOM
    mates = rows_of(inputs, torch.tensor([*range(half), *[len(inputs) - 1] * half]))
    if change(target.scores(mates)[:half]).median() > noise + 3 * repeated.mean():
        yield _BATCH_DEPENDENT


def _attributes(model: nn.Module) -> dict[str, object]:
    """The numbers and tensors that a model holds beside its weights and buffers."""
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | Tensor)
    }
