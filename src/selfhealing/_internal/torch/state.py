"""The global random generators and a model's modes: setting them, and putting them back."""

import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


def seed_all(seed: int) -> None:
    """Seed torch's, NumPy's and Python's global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is slow without a GPU
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def random_state() -> dict[str, Any]:
    """Return the state of the global generators, as tensors and plain values."""
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [name, torch.from_numpy(np.asarray(keys, np.int64)), *rest],
        "cpu": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_available() else [],
        "mps": torch.mps.get_rng_state() if torch.backends.mps.is_available() else None,
    }


def set_random_state(state: Mapping[str, Any]) -> None:
    """Put the global generators back in a state that `random_state` returned."""
    version, words, gaussian = state["python"]
    name, keys, *rest = state["numpy"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["cpu"])
    torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
    if state["mps"] is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for the length of the block."""
    before = random_state()
    try:
        seed_all(seed)
        yield
    finally:
        set_random_state(before)


def set_mode(model: nn.Module, training: bool) -> None:
    """Call `model.train(training)`, or set the flags of an exported module, which refuses that."""
    try:
        model.train(training)
    except NotImplementedError:
        for module in model.modules():
            module.training = training


@contextmanager
def backend_settings(*settings: tuple[object, str, object]) -> Iterator[None]:
    """Set each (backend, name, value) of `torch.backends` for the length of the block."""
    with ExitStack() as stack:
        for backend, name, value in settings:
            stack.callback(setattr, backend, name, getattr(backend, name))
            setattr(backend, name, value)
        yield


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put every submodule in eval mode, then each back in its own mode.

    cuDNN's recurrent layers have no backward pass in eval mode, so a model that has any runs
    without cuDNN. Their weights' names show them in TorchScript and exported graphs too.
    """
    recurrent = any("weight_hh_l" in name for name, _ in model.named_parameters())
    training = {module for module in model.modules() if module.training}
    try:
        if training:
            set_mode(model, False)
        without_cudnn = [(torch.backends.cudnn, "enabled", False)] if recurrent else []
        with backend_settings(*without_cudnn):
            yield
    finally:
        # `train` rather than the flag alone: some modules merge or split weights in it.
        for module in model.modules() if training else ():
            if module.training != (module in training):
                set_mode(module, module in training)


@contextmanager
def own_random_stream(device: torch.device) -> Iterator[None]:
    """Keep a model that seeds torch's generators from deciding what is drawn after the block."""
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    cpu_state = torch.get_rng_state()
    device_state = accelerator.get_rng_state(device) if accelerator else None
    try:
        yield
    finally:
        changed = not torch.get_rng_state().equal(cpu_state)
        if accelerator and not changed:
            changed = not accelerator.get_rng_state(device).equal(device_state)
        if changed:
            # What follows is seeded from the state before the block, whatever the model did.
            torch.set_rng_state(cpu_state)
            seed = int(torch.randint(2**62, ()))
            torch.default_generator.manual_seed(seed)
            if accelerator:
                getattr(accelerator, "manual_seed_all", accelerator.manual_seed)(seed)
