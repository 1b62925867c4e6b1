"""What `torch.compile` must run and not trace. Importing this loads the compiler, which is slow."""

from typing import Any

import torch

from selfhealing.harness.healing.traced import LIVING


def refresh(healed: Any) -> None:
    """Bring the traceable form of `healed` up to date, outside the graph that is being traced."""
    _refresh(id(healed))  # older releases of torch can hand such a function only constants


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator,unused-ignore]
def _refresh(identity: int) -> None:
    healed = LIVING[identity]
    healed.traceable.refresh(healed.model, healed.sites, healed.law)
