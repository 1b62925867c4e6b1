"""Linear control at no cost per value, by folding it into the layer that comes before it.

With a layer Wx + b and a control Mx + o, the pass runs the layer on MW and Mb + o. A batch
normalisation between them is linear too, and goes in as well. The model is not changed.

The folded weights are kept with a copy of the values that they came from, and each pass compares
that copy with the present values. Torch's version counters would miss `.data` and NumPy.

This applies to maps of up to 128 features. Exported graphs hold the product too, unless the input
is a site. Other sites, and compiled graphs, apply the map to the states.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from selfhealing._internal.torch.precision import without_autocast
from selfhealing.api.control import Affine, Law, Site
from selfhealing.api.scores import placement
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.healing.hooks import has_own_forward, hooked, replaced
from selfhealing.harness.healing.rollout import bind, did_not_act
from selfhealing.harness.healing.sites import hookable

_LAYERS = {layer.forward for layer in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)}


@dataclass(frozen=True)
class Place:
    """The names of the modules that a site's control goes into."""

    layer: str
    norm: str | None


class Folds:
    """Runs a model with its linear controls folded in, and keeps the folded weights."""

    def __init__(self, places: Mapping[int, Place]) -> None:
        self.places = places
        """By their indices, the sites whose control can be folded."""
        self._kept: tuple[Any, list[tuple[Tensor, Tensor]]] = None, []

    def __reduce__(self) -> tuple[Any, ...]:
        return Folds, (self.places,)

    @classmethod
    def find(
        cls, model: nn.Module, sites: Sequence[Site], law: Law, shape: Sequence[int] | None
    ) -> "Folds":
        """Find the sites that can be folded, by one pass on an input of this `shape`."""
        linear = [
            index for index, site in enumerate(sites) if not site.is_input and law.affine(index)
        ]
        return cls(_places(model, sites, linear, shape) if linear and shape is not None else {})

    def steps(self, model: nn.Module, law: Law) -> dict[int, "Step"]:
        """Return the folds that hold for the model as it is now."""
        steps = {}
        for index, place in self.places.items():
            layer, norm = _module(model, place.layer), place.norm and _module(model, place.norm)
            plain = _is_layer(layer) and (not norm or _is_norm(norm))
            # Someone else's hook there must see, and may change, the model's own values.
            watched = (
                part._forward_hooks or part._forward_pre_hooks for part in (layer, norm or layer)
            )
            if plain and not any(watched) and (control := law.affine(index)):
                steps[index] = Step(layer, norm or None, control)
        return steps

    def run(
        self,
        model: nn.Module,
        sites: Sequence[Site],
        law: Law,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Return the model's output under `law`. Sites without a fold are steered as usual."""
        steps = self.steps(model, law)
        forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        for step, weights in zip(steps.values(), self._weights([*steps.values()]), strict=True):
            forwards[step.layer] = partial(step.run_layer, *weights)
            if step.norm:
                forwards[step.norm] = step.skip_norm
        others = [index for index in range(len(sites)) if index not in steps]
        with replaced(forwards):
            if others:
                rollout = bind(model, [sites[index] for index in others], args, kwargs)
                output = rollout(lambda place, state: law.steer(others[place], state))
            else:
                output = model(*args, **kwargs)
        for index, step in steps.items():
            if not step.acted:
                raise did_not_act(sites[index])
        return output

    def _weights(self, steps: Sequence["Step"]) -> list[tuple[Tensor, Tensor]]:
        """Return each step's folded weight and bias, which are kept while nothing changes."""
        sources = [tensor for step in steps for tensor in step.sources() if tensor is not None]
        learning = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sources)
        if learning or not steps or any(step.control.then for step in steps):
            return [step.folded() for step in steps]
        content = _Content(sources, [step.norm and step.norm.eps for step in steps])
        known, weights = self._kept
        if content != known:
            with torch.inference_mode(False), torch.no_grad():
                self._kept = content, (weights := [step.folded() for step in steps])
        return weights


class _Content:
    """A copy of some tensors' values, to be compared with a later one."""

    def __init__(self, tensors: Sequence[Tensor], settings: Any) -> None:
        layouts = [(tensor.dtype, tensor.device, tensor.stride()) for tensor in tensors]
        self.settings = settings, layouts
        with torch.no_grad():
            self.values = torch._utils._flatten_dense_tensors(tensors)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Content) or self.settings != other.settings:
            return False
        if not self.values.is_cpu:
            return bool(self.values.equal(other.values))
        ours, theirs = (copy.values.view(torch.uint8).numpy() for copy in (self, other))
        return bool(ours.shape == theirs.shape and (ours == theirs).all())  # quicker than torch


class Step:
    """One layer in one pass."""

    def __init__(self, layer: Any, norm: Any, control: Affine) -> None:
        self.layer, self.norm, self.control = layer, norm, control
        self.output: Tensor | None = None
        self.acted = False

    def sources(self) -> list[Tensor | None]:
        """Return all that `folded` reads."""
        tensors = [self.control.matrix, self.control.offset, *self.layer._parameters.values()]
        if self.norm is None:
            return tensors
        statistics = self.norm._buffers["running_mean"], self.norm._buffers["running_var"]
        return [*tensors, *self.norm._parameters.values(), *statistics]

    def run_layer(self, weight: Tensor, bias: Tensor, input: Tensor) -> Tensor:
        linear, then = isinstance(self.layer, nn.Linear), self.control.then
        output = (functional.linear if linear else self.layer._conv_forward)(input, weight, bias)
        if then:
            output = then(output.flatten(0, -2)).view(output.shape) if linear else then(output)
        if self.norm is None:
            self.acted = True
        else:  # the control has acted only once the normalisation is skipped on this very output
            self.output, self.acted = output, False
        return output

    def skip_norm(self, input: Tensor) -> Tensor:
        self.output, self.acted = None, input is self.output
        return input

    def folded(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of the layer, its normalisation and the control as one."""
        weight, norm, matrix = self.layer.weight, self.norm, self.control.matrix
        bias, offset, dtype = self.layer.bias, self.control.offset, matrix.dtype
        with without_autocast(weight.device):
            if norm is not None:
                scale = (norm.running_var.to(dtype) + norm.eps).rsqrt()
                scale = scale if norm.weight is None else scale * norm.weight
                offset = offset if norm.bias is None else offset.addmv(matrix, norm.bias.to(dtype))
                matrix = matrix * scale
                offset = offset.addmv(matrix, norm.running_mean.to(dtype), alpha=-1)
            offset = offset if bias is None else offset.addmv(matrix, bias.to(dtype))
            folded = (matrix @ weight.flatten(1).to(dtype)).view(weight.shape).to(weight.dtype)
        if not weight.is_contiguous():  # its layout decides that of the output
            folded = torch.empty_like(weight).copy_(folded)
        return folded, offset.to(weight.dtype)


def _module(model: Any, name: str) -> Any:
    """Do as `get_submodule`, which is too slow to call for each layer in each pass."""
    for part in name.split("."):
        model = model._modules[part]
    return model


def _places(
    model: nn.Module, sites: Sequence[Site], linear: Sequence[int], shape: Sequence[int]
) -> dict[int, Place]:
    """Return the layer that feeds each of the `linear` sites, where it alone does so."""
    calls: dict[str, tuple[Any, Any]] = {}
    modules = {name: part for name, part in hookable(model) if _is_layer(part) or _is_norm(part)}
    device, dtype = placement(model)

    def note(name: str, args: Any, output: Any) -> None:
        calls[name] = args[0] if args else None, output

    hooks = {module: partial(note, name) for name, module in modules.items()}
    with frozen(model, 0), hooked(hooks), _Uses() as uses:
        try:
            model(torch.full((2, *shape), 0.5, device=device, dtype=dtype))
        except Exception:  # it may refuse made-up inputs in any way, and hooks serve as well
            return {}
    makers = {id(output): name for name, (_, output) in calls.items()}

    def place(site: Site) -> Place | None:
        if site.name not in calls:
            return None
        taken, output = calls[site.name]
        name, norm = site.name, None
        if _is_norm(modules[name]):
            if id(taken) not in makers or uses.of(taken) != 1:  # a shortcut may take it too
                return None
            name, norm = makers[id(taken)], name
            if any(other.name == name for other in sites):
                return None
        layer: Any = modules[name]
        if not _is_layer(layer) or uses.of(layer.weight) != 1:
            return None
        axis = output.ndim - 1 if isinstance(layer, nn.Linear) else 1
        fits = site.feature_axis % output.ndim == axis and (norm is None or axis == 1)
        return Place(name, norm) if fits and output.ndim > 1 else None

    places = {index: place(sites[index]) for index in linear}
    return {index: known for index, known in places.items() if known}


class _Uses(TorchFunctionMode):
    """Counts the operations that read or change each tensor's values.

    A tensor may be passed by keyword, which an `Intercept` wouldn't show.
    """

    def __init__(self) -> None:
        super().__init__()
        self._counts = Counter[int]()
        self._kept: list[Any] = []  # so that no id is used again

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        reads_shape = getattr(func, "__name__", "") in ("dim", "size", "__len__")
        if not reads_shape and not isinstance(result, torch.Size | torch.dtype | torch.device):
            arguments = tree_leaves((args, kwargs))
            self._kept += arguments
            self._counts.update(map(id, arguments))
        return result

    def of(self, tensor: Tensor) -> int:
        return self._counts[id(tensor)]


def _is_layer(module: nn.Module) -> bool:
    plain = type(module).forward in _LAYERS and not has_own_forward(module)
    return plain and "weight" in module._parameters and getattr(module, "groups", 1) == 1


def _is_norm(module: nn.Module) -> bool:
    plain = type(module).forward is nn.BatchNorm2d.forward and not has_own_forward(module)
    return plain and module._buffers.get("running_mean") is not None
