"""Tests of whether a model's scores depend on anything but the input."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.torch.state import seeded
from selfhealing.api.attack import Target
from selfhealing.api.modality import Finding
from selfhealing.api.scores import placement
from selfhealing.harness.evaluation.judge import rows_of

_FOR_ATTACKS = {
    "randomness": ", and attacks on tensors averaged their gradients (EOT)",
    "batch-dependence": ", and an attacker who picks the batch can do better",
    "stateful": ", and an attacker can steer that state",
}
"""The clause of each finding that says what it means for an attack."""
RANDOM = Finding(
    "randomness",
    f"The model is random, so accuracy is its mean over fresh draws{_FOR_ATTACKS['randomness']}.",
)
_BATCH_DEPENDENT = Finding(
    "batch-dependence",
    "A sample's scores depend on its batch mates, so the figures hold only for these "
    f"batches{_FOR_ATTACKS['batch-dependence']}.",
    trusted=False,
)
_PROBED, _REPEATS = 24, 3
_LEAST_ROUNDING, _ROUNDING_STEPS = 1e-4, 8
"""Rounding may move scores by this share of their spread, or this many steps of their type."""


def stateful(names: list[str]) -> Finding:
    """Return the finding for a model whose calls change the values that have these names."""
    return Finding(
        "stateful",
        f"The model is stateful: it changes its {names[0]!r} when it is called in eval mode. The "
        f"figures hold only for this order of calls{_FOR_ATTACKS['stateful']}.",
        trusted=False,
    )


def without_attacks(finding: Finding) -> Finding:
    """Return the finding as it stands where nothing was attacked."""
    clause = _FOR_ATTACKS.get(finding.code, "")
    return replace(finding, message=finding.message.replace(clause, ""))


def instability(
    model: nn.Module, target: Target, inputs: Any, changed: Callable[[], list[str]]
) -> Iterator[Finding]:
    """Yield findings for scores that change from call to call, or with the rest of the batch.

    `changed` names the model's weights and buffers that differ from what they were.
    """
    inputs = inputs[:_PROBED]
    first = target.scores(inputs)
    spread = (first - first.mean(1, keepdim=True)).abs().nan_to_num(0, 0, 0).mean()
    precision = torch.finfo(placement(model)[1] or first.dtype).eps
    rounding = max(_LEAST_ROUNDING, _ROUNDING_STEPS * precision) * spread

    def from_one_seed() -> Tensor:
        with seeded(0):
            return target.scores(inputs)

    repeated = torch.stack([_change(target.scores(inputs), first) for _ in range(_REPEATS)])
    if repeated.max() > rounding:
        # Randomness repeats itself from the same seed, and a changing state doesn't.
        before = _attributes(model)
        drifts = _change(from_one_seed(), from_one_seed()).max() > rounding
        moved = [name for name, value in _attributes(model).items() if before.get(name) != value]
        if drifts and (names := changed() or moved):
            yield stateful(names)
            return
        yield RANDOM
    # The first half stays, and copies of the last sample take the place of its batch mates.
    half, last = max(1, len(inputs) // 2), len(inputs) - 1
    with_other_mates = target.scores(rows_of(inputs, torch.tensor([*range(half), *[last] * half])))
    if _change(with_other_mates[:half], first).median() > rounding + 3 * repeated.mean():
        yield _BATCH_DEPENDENT


def _change(scores: Tensor, reference: Tensor) -> Tensor:
    """Return how far each sample's scores lie from those in `reference`, on average."""
    return (scores - reference[: len(scores)]).abs().nan_to_num(0, 0, 0).mean(1)


def _attributes(model: nn.Module) -> dict[str, object]:
    """Return the numbers and tensors that a model holds beside its weights and buffers."""
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | Tensor)
    }
