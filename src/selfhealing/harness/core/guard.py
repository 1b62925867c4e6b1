"""Using the caller's model, random state and settings, and leaving them as they were."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing._torch.state import in_eval_mode, seeded
from selfhealing.api.errors import InputError

_MOST_COPIED = 2**26
"""A model with more weights than this has only its buffers watched: a copy would cost too much."""


def shard_seed(seed: int, start: int) -> int:
    """The seed of the shard that starts at the sample `start`, wherever and whenever it runs."""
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
    """Undo what `model` does to its own tensors. The value lists those changed so far, by name."""
    kept = dict(model.named_buffers())
    if sum(weight.numel() for weight in model.parameters()) <= _MOST_COPIED:
        kept |= model.named_parameters()
    before = {name: each.detach().to("cpu", copy=True) for name, each in kept.items()}

    def changed() -> list[str]:
        now = dict(chain(model.named_buffers(), model.named_parameters()))
        return [name for name, old in before.items() if not _same(now.get(name), old)]

    try:
        yield changed
    finally:
        for name in changed():
            holder, _, attribute = name.rpartition(".")
            kept[name].data = before[name].to(kept[name].device)
            setattr(model.get_submodule(holder), attribute, kept[name])


def _same(now: Tensor | None, old: Tensor) -> bool:
    if now is None or now.shape != old.shape:
        return False
    found, old = now.detach().cpu().to_dense(), old.to_dense()
    return found.equal(old) or bool(((found == old) | (found.isnan() & old.isnan())).all())


@contextmanager
def own_random_stream(device: torch.device) -> Iterator[None]:
    """Keep a model that seeds torch's generators from deciding what is drawn after the block."""
    apart = None if device.type == "cpu" else torch.get_device_module(device)
    own, other = torch.get_rng_state(), apart and apart.get_rng_state(device)
    try:
        yield
    finally:
        if not torch.get_rng_state().equal(own) or (
            apart and not apart.get_rng_state(device).equal(other)
        ):
            torch.set_rng_state(own)
            torch.default_generator.manual_seed(following := int(torch.randint(2**62, ())))
            if apart:
                getattr(apart, "manual_seed_all", apart.manual_seed)(following)


@contextmanager
def backend_settings(*settings: tuple[object, str, object]) -> Iterator[None]:
    """Set each (backend, name, value) of `torch.backends` for the length of the block."""
    with ExitStack() as stack:
        for backend, name, value in settings:
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        yield


def without_tf32() -> AbstractContextManager[None]:
    """CUDA may otherwise round float32 products to 10 bits, which can change an answer."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if not hasattr(cudnn, "conv"):  # before torch 2.9
        return backend_settings((matmul, "allow_tf32", False), (cudnn, "allow_tf32", False))
    backends = (matmul, cudnn.conv, cudnn.rnn)  # type: ignore[attr-defined,unused-ignore]
    return backend_settings(*((each, "fp32_precision", "ieee") for each in backends))


def repeatable_kernels() -> AbstractContextManager[None]:
    cudnn = torch.backends.cudnn
    return backend_settings((cudnn, "deterministic", True), (cudnn, "benchmark", False))
