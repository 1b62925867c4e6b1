"""Handing freed memory back to the system."""

import ctypes
import sys

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB, and rarely fits the next batch into one.

    A pass over many large batches would then grow by about half a batch with each.
    """
    if _malloc_trim is not None:
        _malloc_trim(0)
