"""What `torch.compile` must run and not trace. Importing this loads the compiler, which is slow."""

import gc
from typing import Any

import torch


def refresh(healed: Any) -> None:
    _refresh(id(healed))  # older releases can hand such a function constants only


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator,unused-ignore]
def _refresh(identity: int) -> None:
    healed = next(each for each in gc.get_objects() if id(each) == identity)
    healed.traceable.refresh(healed.model, healed.sites, healed.law)
