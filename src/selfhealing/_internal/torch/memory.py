"""Running out of memory, and handing freed memory back to the system."""

import ctypes
import sys

import torch

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_REFUSALS = ("MPS backend out of memory", "Invalid buffer size", "DefaultCPUAllocator:")
"""The allocators of MPS and of the CPU raise a plain RuntimeError, which has one of these."""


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
