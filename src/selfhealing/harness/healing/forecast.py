"""Telling the user what `heal` will do, and the time and memory that it expects to take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from selfhealing._internal.progress.display import is_silenced, say
from selfhealing._internal.registry.lookup import name_of
from selfhealing._internal.torch.packed import inner_tensors
from selfhealing._internal.torch.state import seeded
from selfhealing.api.control import Site
from selfhealing.api.errors import InputError
from selfhealing.api.tensors import AnyTensors, bytes_per_sample, parts_of
from selfhealing.harness.healing.fitting import ModelFitting

_FEWEST_SECONDS = 10
"""A shorter fit is over too soon to be worth a message."""
_STEP_FACTOR = 2.5
"""A step's peak memory over what the model alone keeps for its backward pass. The rest is the
controller's own states, the gradients, and what the allocator doesn't hand back."""


def announce(fitting: ModelFitting, sites: Sequence[Site]) -> None:
    """Say what a long fit will do and cost. Timing it changes no random state."""
    if is_silenced():
        return
    settings, data = fitting.settings, fitting.data
    with seeded(fitting.seed):
        passes = settings.method.cost(fitting, sites)
        if passes is None:
            return
        seconds = min(passes * fitting.seconds_per_pass(), fitting.seconds_left())
        if seconds < _FEWEST_SECONDS:
            return
        memory = _further_bytes(fitting)
    method, task = name_of("method", settings.method), name_of("task", data.task)
    task = task.rpartition(":")[2]  # a task that isn't registered goes by its class
    time = f"{seconds / 60:.0f} min" if seconds >= 120 else f"{round(seconds, -1):.0f} s"
    space = f" and {max(0.1, memory / 1e9):.1f} GB more memory" if memory else ""
    places = f"{len(sites)} sites" if len(sites) > 1 else f"the site {sites[0].name}"
    say(
        f"Healing by the method {method}, for the task {task}, at {places} and from "
        f"{data.count():,} samples. That will take roughly {time}{space}."
    )


def _further_bytes(fitting: ModelFitting) -> int | None:
    """Estimate the memory of the samples that are kept and of one training step."""
    example = fitting.data.example
    if not isinstance(example, AnyTensors):
        return None
    kept = fitting.data.count() * bytes_per_sample(example)
    step = fitting.settings.method.samples_in_a_step(fitting.settings)
    step = min(step, fitting.settings.batch_size or step)
    # Gathering the samples holds them twice, before any step is taken.
    return kept + max(kept, round(_STEP_FACTOR * step * _saved_bytes(fitting, example)))


def _saved_bytes(fitting: ModelFitting, example: AnyTensors) -> float:
    """Return what the model keeps of one sample for its backward pass."""
    saved: dict[int, int] = {}
    parts = (part for weight in fitting.model.parameters() for part in inner_tensors(weight))
    weights = {part.untyped_storage().data_ptr() for part in parts}

    def note(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    pair = example[torch.zeros(2, dtype=torch.long)]
    for part in parts_of(pair).values():
        part.requires_grad_(part.is_floating_point())
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            fitting.healer.output(fitting.model, pair)
    except (RuntimeError, InputError):  # a model without gradients, which a fit may not need
        return 0
    return sum(saved.values()) / len(pair)
