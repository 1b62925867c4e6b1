"""Sites, embeddings and controllers: the parts of a closed loop.

A state is always a tensor of shape (batch, positions, features).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from threading import local
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from selfhealing.api.correction import Corrected
from selfhealing.api.data import Splits

INPUT = "input"
"""The name of the site at the model's input. Of several inputs, each is `input:` and its key."""

_DEEP_LAYERS = 8
"""With this many layers before the head, there are enough activations between linear controls."""


def is_input_name(name: str) -> bool:
    """Return whether a site of this name is an input of the model, and no submodule."""
    return name == INPUT or name.startswith(f"{INPUT}:")


@dataclass(frozen=True)
class Site:
    """A place where control acts: `"input"`, or the output of the submodule `name`."""

    name: str
    grid: tuple[int, ...]
    """The sizes of the position axes: (height, width), (tokens,), or () for a vector."""
    features: int
    batch_axis: int = 0
    feature_axis: int = -1
    tokens: bool = False
    """Whether the positions are a text's tokens. `grid` is then the longest text in fitting."""
    causal: bool = False
    """Whether a token's state must not depend on later ones, as in a decoder."""
    implied_feature: bool = False
    """Whether the tensor has one feature and no axis for it, as a recording may."""
    position: int | None = None
    keyword: str | None = None
    """Of several inputs, this one's position and name among the model's arguments."""

    @property
    def is_input(self) -> bool:
        return is_input_name(self.name)

    @property
    def positions(self) -> int:
        return prod(self.grid)

    @property
    def size(self) -> int:
        """The number of values in one sample's state."""
        return self.positions * self.features

    def state(self, tensor: Tensor) -> Tensor:
        """Return the model's tensor as (batch, positions, features); a view where possible."""
        moved = self._moved(tensor)
        return moved[:, None] if moved.ndim == 2 else moved.flatten(1, -2)

    def grid_in(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the sizes of the position axes in the model's tensor."""
        return tuple(self._moved(tensor).shape[1:-1])

    def tensor(self, state: Tensor, like: Tensor) -> Tensor:
        """Undo `state`, and give the result the shape, type and memory layout of `like`."""
        shaped = state.reshape(self._moved(like).shape).to(like.dtype)
        if like.ndim == 1:
            return shaped[:, 0]
        restored = shaped.movedim((0, -1), (self.batch_axis, self.feature_axis))
        if self.implied_feature:
            restored = restored.squeeze(-1)
        if torch.compiler.is_compiling():  # the batch size is a symbol, which strides may hold
            return restored.contiguous() if like.is_contiguous() else restored
        # Strides, not `contiguous()`: with one channel they alone tell the two layouts apart.
        if restored.stride() != like.stride():
            return torch.empty_like(like).copy_(restored)
        # Models work in place, and the backward pass of that on a view costs more than a copy.
        return restored.clone() if restored.requires_grad else restored

    def _moved(self, tensor: Tensor) -> Tensor:
        if tensor.ndim == 1:
            return tensor[:, None]
        if self.implied_feature:
            tensor = tensor[..., None]
        return tensor.movedim((self.batch_axis, self.feature_axis), (0, -1))


_thread = local()
"""Holds the mask and the grid. `torch.compile` can trace this, but no context variable."""


@contextmanager
def masked(mask: Tensor | None) -> Iterator[None]:
    """Make `mask`, of shape (batch, tokens), what `real_positions` answers from."""
    outer, _thread.mask = getattr(_thread, "mask", None), mask
    try:
        yield
    finally:
        _thread.mask = outer


def real_positions(state: Tensor) -> Tensor:
    """Return (batch, positions), False at padding. Code that mixes positions must ask this."""
    mask: Tensor | None = getattr(_thread, "mask", None)
    if mask is None:
        return torch.ones(state.shape[:2], dtype=torch.bool, device=state.device)
    return mask[:, -state.shape[1] :]


@contextmanager
def on_grid(grid: tuple[int, ...]) -> Iterator[None]:
    """Make `grid` what `input_grid` answers."""
    outer, _thread.grid = getattr(_thread, "grid", None), grid
    try:
        yield
    finally:
        _thread.grid = outer


def input_grid(site: Site) -> tuple[int, ...]:
    """Return the sizes of the position axes of the input that is being steered.

    They differ from `site.grid` when the input has another size than in fitting.
    """
    grid: tuple[int, ...] | None = getattr(_thread, "grid", None)
    return site.grid if grid is None else grid


class Fit(Protocol):
    """An embedding being fitted at one site. Its memory doesn't grow with the samples seen."""

    def update(self, state: Tensor) -> None:
        """Take in one batch of clean states, which holds no padding."""

    def projection(self, share: float) -> nn.Module:
        """Return a module that maps a state to the nearest point of the embedding.

        `share`, from 0 to 1, is how much of the clean states' variance to keep. It applies
        when the embedding's own options leave its size open.
        """


@runtime_checkable
class Embedding(Protocol):
    """A model of where clean states lie."""

    @property
    def sized(self) -> bool:
        """Whether the options fix the embedding's size. If not, `heal` chooses it."""

    def start(self, site: Site) -> Fit:
        """Begin fitting at `site`."""

    def restore(self, site: Site, tensors: Mapping[str, Tensor]) -> nn.Module:
        """Rebuild a projection from its `state_dict()`."""


Steer = Callable[[int, Tensor], Tensor]
"""Maps a site's index and its state x to the controlled state x + u."""


def leave_alone(_index: int, state: Tensor) -> Tensor:
    """Steer nothing. A rollout then runs the plain model, without hooks."""
    return state


@dataclass  # older releases of torch.compile lose the fields of a frozen one
class Rollout:
    """The model, bound to the caller's input."""

    run: Callable[[Steer], Any]
    stages: Sequence[Callable[[Tensor], Tensor]] | None = None
    """If the model is a plain chain: the maps from each site's state to the next site's."""
    tokens: bool = False
    """Whether the input is text, which may be padded."""
    show_inputs: Callable[[Callable[[int, Tensor], object]], None] | None = None
    """If any inputs are sites: shows each one's index and state to a function. No model runs."""

    def __call__(self, steer: Steer) -> Any:
        """Run the model once, steering each site in turn, and return its output."""
        return self.run(steer)

    def with_first_state(self, change: Callable[[Tensor], Tensor]) -> "Rollout":
        """Return the rollout in which the first site's state is changed before anything sees it."""

        def changed(act: Callable[[int, Tensor], Any]) -> Steer:
            return lambda index, state: act(index, change(state) if index == 0 else state)

        show = self.show_inputs
        show_changed = None if show is None else lambda watch: show(changed(watch))
        return Rollout(lambda steer: self.run(changed(steer)), None, self.tokens, show_changed)

    def uncontrolled(self) -> tuple[list[Tensor], Any]:
        """Run the model without control. Return every site's state, and the output."""
        states: list[Tensor] = []

        def keep(_index: int, state: Tensor) -> Tensor:
            states.append(state.clone())  # the model may go on to change it in place
            return state

        return states, self.run(keep)


@dataclass(frozen=True)
class Affine:
    """The controlled state `matrix` @ x + `offset`, for the features x at each position."""

    matrix: Tensor
    offset: Tensor
    then: Callable[[Tensor], Tensor] | None = None
    """What follows while the law trains. It takes a tensor with the features on axis 1."""


class LinearProjection(nn.Module):
    """A projection on an affine subspace, which `pid` and the choice of ranks can look into."""

    site: Site
    mean: Tensor
    basis: Tensor
    """Orthonormal columns that span the subspace of the features, or of the whole state."""

    @property
    def idle(self) -> bool:
        """Whether it keeps every direction, and so changes no state."""
        return self.basis.shape[1] == len(self.basis)


class PositionProjection(LinearProjection):
    """A linear projection that also has a subspace across the positions."""

    def across(self, state: Tensor) -> Tensor:
        """Project `state` in its position axes alone."""
        raise NotImplementedError


class AffineProjection(nn.Module):
    """A learned affine map. It scales itself, so that a controller adds no gain to it."""

    def affine(self) -> Affine | None:
        """Return the map as a matrix, so that it can be merged into the layer before it."""
        raise NotImplementedError


class Law(nn.Module):
    """A fitted controller. A closed-form one defines `steer`; an iterative one, `forward`."""

    iterative: ClassVar[bool] = False
    """Whether it runs a solver for each input, which no exported graph can hold."""

    def __init__(self, projections: Sequence[nn.Module]) -> None:
        super().__init__()
        self.projections = nn.ModuleList(projections)

    def steer(self, index: int, state: Tensor) -> Tensor:
        """Return the controlled state at the site `index`."""
        raise NotImplementedError

    def affine(self, index: int) -> Affine | None:
        """Return `steer` as a matrix, if it is one. It is then merged into the layer before it."""
        return None

    def forward(self, rollout: Rollout) -> Any:
        """Return the output of the model's last rollout, which must be the controlled one."""
        return rollout(self.steer)


@runtime_checkable
class ScalarGains(Protocol):
    """A law that removes, at each site, a fixed share of what lies off the subspace."""

    def site_gains(self) -> Sequence[float]:
        """Return that share for each site."""


class DetectingLaw(Law):
    """A law that also says how unlike the clean data each sample is."""

    detector: Any
    """A module from errors to p-values, with `fit(clean, disturbed, calibration)`. Its
    `calibration` has a value for each held-out sample."""

    def with_errors(self, rollout: Rollout) -> tuple[Any, Tensor]:
        """Return the controlled output, and the (batch, errors) that the control was set from."""
        raise NotImplementedError

    def with_p_values(self, rollout: Rollout) -> tuple[Any, Tensor]:
        output, errors = self.with_errors(rollout)
        return output, self.detector(errors)


class DeadBandLaw(DetectingLaw):
    """A law that leaves a sample alone while its first errors are like clean data's.

    Those are the errors at the model's inputs or, if none of them is a site, at the first site.
    """

    dead_band: Any
    """A module from those errors to their oddness, with `fit(clean, disturbed, faulted)`. Control
    acts where that is above its `edge`, a tensor of one value that `heal` sets."""

    def first_errors(self, rollout: Rollout) -> Tensor:
        """Return those errors, as (batch, errors)."""
        raise NotImplementedError


class CorrectingLaw(Law):
    """A law that may correct a picture before the model sees it."""

    @property
    def corrections(self) -> list[str]:
        """The names of its corrections, in order. It may have none."""
        raise NotImplementedError

    def corrected(self, rollout: Rollout) -> Corrected:
        """Return what those do to the input. No model runs."""
        raise NotImplementedError


@dataclass(frozen=True)
class System:
    """The frozen model as a controller sees it while fitting."""

    sites: Sequence[Site]
    rollout: Callable[[Any], Rollout]
    """Binds a batch of inputs."""
    batches: Callable[[], Iterator[tuple[Tensor, Tensor | None]]]
    """Starts a pass over the fitting data, as (inputs, labels)."""
    data: Callable[[], Splits]
    """Gathers the fitting data, labelled, for a trainer's shuffled passes."""


@dataclass(frozen=True)
class ModelSummary:
    """What `heal` knows about a model before it fits against a threat."""

    weights: int
    sites: Sequence[Site]
    """The sites that the caller named, or else one after every layer before the head."""
    deep: bool
    """Whether those are a deep model's layers, so that a small control at each is enough."""

    @classmethod
    def of(cls, model: nn.Module, sites: Sequence[Site]) -> "ModelSummary":
        """Summarise `model` with `sites` as its layers."""
        weights = sum(weight.numel() for weight in model.parameters())
        return cls(weights, sites, deep=len(sites) >= _DEEP_LAYERS)


@runtime_checkable
class ModelDependent(Protocol):
    """An embedding or a trainer with options that follow the model, unless they are given."""

    def for_model(self, summary: ModelSummary) -> Any:
        """Return a copy with those options filled in."""


@runtime_checkable
class Layerwise(Protocol):
    """An embedding that may be small enough to go after every layer of a model."""

    @property
    def at_every_layer(self) -> bool:
        """Whether to fit it at the sites of the `ModelSummary`, in place of the usual ones."""


@runtime_checkable
class Spectral(Protocol):
    """An embedding of which one fit serves any share of the variance."""

    def share_apart(self) -> tuple[Embedding, float]:
        """Return the embedding without the share that its options fix, and that share or 1."""


@runtime_checkable
class PairedController(Protocol):
    """A controller that works with one embedding alone."""

    embedding: ClassVar[str]
    """That embedding's name. Without a threat, such a controller is fitted as feedback is."""


@runtime_checkable
class Learnable(Protocol):
    """An embedding whose projections have weights that it trains on clean data."""

    def learn(self, system: System, projections: Sequence[nn.Module]) -> None: ...


@runtime_checkable
class SignalController(Protocol):
    """A controller that also needs embeddings of signals that it derives from the states.

    Their projections follow the sites' own, in the same order as `signal_sites` and `signals`.
    """

    def signal_sites(self, sites: Sequence[Site]) -> list[int]:
        """Return, for each signal, the index of the site whose shape it has."""

    def signals(self, sites: Sequence[Site], states: Sequence[Tensor]) -> list[Tensor]: ...


@runtime_checkable
class Controller(Protocol):
    """A rule that maps states to controls."""

    def prepare(self, system: System) -> Callable[[Sequence[nn.Module]], Law]:
        """Study the model once, and return the function from projections to a law.

        `heal` calls that function for each size of embedding that it tries.
        """

    def restore(self, projections: Sequence[nn.Module], tensors: Mapping[str, Tensor]) -> Law:
        """Rebuild a law from its projections and the rest of its `state_dict()`."""
