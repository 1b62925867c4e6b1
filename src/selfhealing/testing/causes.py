"""Checks on causes."""

from collections.abc import Iterator
from typing import Any

import torch

from selfhealing._internal.monitoring.clean import clean_inputs
from selfhealing.api.cause import Cause
from selfhealing.api.errors import InputError


def check_cause(cause: Any) -> Iterator[str]:
    if not isinstance(cause, Cause):
        raise InputError("It is no Cause: subclass selfhealing.api.cause.Cause.")
    if not cause.description.strip():
        yield "Its `description` must say what has happened to the inputs."
    pictures, rows = torch.rand(2, 40, 3, 8, 8), torch.rand(2, 40, 5)
    rows[1, :, 0] = 0
    for clean, recent in ((pictures[0], pictures[1] ** 2), (rows[0], rows[1])):
        for candidate in cause.candidates(recent, clean_inputs([clean], None)):
            undone = candidate.undone(given := recent.clone())
            if not given.equal(recent):
                yield "`undone` changes its input: return a new tensor."
            elif undone.shape != recent.shape:
                yield "`undone` must keep the shape: yield no candidate for inputs it doesn't suit."
            elif not torch.allclose(candidate.undone(recent[:1].clone()), undone[:1], atol=1e-5):
                yield "`undone` must treat each sample on its own."
            else:
                continue
            return
