"""Running out of memory, and handing freed memory back to the system."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_REFUSALS = ("MPS backend out of memory", "Invalid buffer size", "DefaultCPUAllocator:")
"""The allocators of MPS and of the CPU raise a plain RuntimeError, which has one of these."""
_RELEASE_EVERY = 4
"""Releasing takes some milliseconds, and so does mapping that memory again."""
_Item = TypeVar("_Item")


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` says that a device has no room, so that a smaller batch may run."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _REFUSALS)


def release_freed_memory() -> None:
    """Hand freed memory back to the system, where glibc would keep it.

    glibc keeps freed blocks of up to 32 MiB, and rarely fits the next batch into one. A pass over
    many large batches would then grow by about half a batch with each.
    """
    if _malloc_trim is not None:
        _malloc_trim(0)


def releasing_memory(batches: Iterable[_Item]) -> Iterator[_Item]:
    """Yield `batches`, and release freed memory after every few."""
    for number, batch in enumerate(batches):
        if number % _RELEASE_EVERY == 0:
            release_freed_memory()
        yield batch
