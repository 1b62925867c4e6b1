"""Using the caller's model, random state and settings, and leaving them as they were."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._internal.torch.packed import is_packed
from selfhealing._internal.torch.state import backend_settings, in_eval_mode, seeded
from selfhealing.api.errors import InputError

_MOST_COPIED = 2**26
"""A model with more weights than this has only its buffers watched: a copy would cost too much."""


def shard_seed(seed: int, start: int) -> int:
    """Return the seed of the shard that starts at the sample `start`, wherever it runs."""
    return int(np.random.SeedSequence([seed % 2**64, start]).generate_state(1)[0])


@contextmanager
def frozen(model: nn.Module, seed: int) -> Iterator[None]:
    """Work on `model` frozen, in eval mode and seeded, whatever the caller's grad mode."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.inference_mode(False), torch.no_grad(), seeded(seed), in_eval_mode(model):
        try:
            for weight in trainable:
                weight.requires_grad_(False)
            yield
        finally:
            for weight in trainable:
                weight.requires_grad_(True)


@contextmanager
def restored(model: nn.Module) -> Iterator[Callable[[], list[str]]]:
    """Undo what `model` does to its own tensors inside the block.

    It yields a function that lists the names of those changed so far.
    """
    watched = dict(model.named_buffers())
    if sum(weight.numel() for weight in model.parameters()) <= _MOST_COPIED:
        watched |= model.named_parameters()
    # A quantiser's own type of tensor can't be compared, and no model changes one as it runs.
    watched = {name: part for name, part in watched.items() if not is_packed(part)}
    before = {name: tensor.detach().to("cpu", copy=True) for name, tensor in watched.items()}

    def changed() -> list[str]:
        current = dict(chain(model.named_buffers(), model.named_parameters()))
        return [name for name, old in before.items() if not _is_unchanged(current.get(name), old)]

    try:
        yield changed
    finally:
        for name in changed():
            holder, _, attribute = name.rpartition(".")
            watched[name].data = before[name].to(watched[name].device)
            setattr(model.get_submodule(holder), attribute, watched[name])


def _is_unchanged(current: Tensor | None, old: Tensor) -> bool:
    """Return whether a tensor still has its old values, where NaN is equal to NaN."""
    if current is None or current.shape != old.shape:
        return False
    new, old = current.detach().cpu().to_dense(), old.to_dense()
    return new.equal(old) or bool(((new == old) | (new.isnan() & old.isnan())).all())


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keep float32 products at full precision inside the block.

    They may otherwise be rounded to 10 bits or fewer, which can change an answer.

    torch has `fp32_precision` settings beside its older flags, and reading an older one
    raises an error while the two disagree. `torch.export` and `cudnn.flags` read them, so inside
    the block both kinds say the same.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    with ExitStack() as stack:
        # Parents come first: while they are "none", each child shows its own value.
        levels = [backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]
        levels += [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
        stack.callback(_inherit_again, [(level, level.fp32_precision) for level in levels])
        for level in levels:
            stack.enter_context(backend_settings((level, "fp32_precision", "none")))
        try:
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        except RuntimeError:  # it disagrees with "none", so it is on
            stack.callback(setattr, cudnn, "allow_tf32", True)
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        yield


def _inherit_again(before: list[tuple[Any, str]]) -> None:
    """Have each setting that didn't get its old value back follow its parent again.

    cuDNN's default follows its parent until it is first set, and can't be set back.
    """
    for level, precision in before:
        if level.fp32_precision != precision:
            level.fp32_precision = "none"


def repeatable_kernels() -> AbstractContextManager[None]:
    """Have cuDNN use deterministic kernels inside the block."""
    cudnn = torch.backends.cudnn
    return backend_settings((cudnn, "deterministic", True), (cudnn, "benchmark", False))
