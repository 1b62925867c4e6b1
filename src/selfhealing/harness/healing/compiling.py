"""What `torch.compile` must run and not trace. Importing this loads the compiler, which is slow."""

from typing import Any

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator,unused-ignore]
def refresh(healed: Any) -> None:
    healed.traceable.refresh(healed.model, healed.sites, healed.law)
