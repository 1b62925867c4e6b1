"""Linear control at no cost per value, by merging it into the layer that comes before it.

With a layer Wx + b and a control Mx + o, the pass runs the layer on MW and Mb + o. A batch
normalisation between them is linear too, and goes in as well. The model is not changed: the merged
weights are computed in each pass, and handed to the layer's operation in place of its own.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from selfhealing._torch.intercept import Intercept
from selfhealing._torch.precision import without_autocast
from selfhealing.api.control import Affine, Law, Site
from selfhealing.api.scores import placement
from selfhealing.harness.core.guard import frozen
from selfhealing.harness.healing.hooks import EAGER, hooked
from selfhealing.harness.healing.loop import INPUT, bind, did_not_act
from selfhealing.harness.healing.sites import hookable

_LAYERS = {each.forward for each in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)}
_OPERATIONS = {"conv1d", "conv2d", "conv3d", "linear"}


@dataclass(frozen=True)
class Merge:
    """The names of the modules that a site's control goes into."""

    layer: str
    norm: str | None


def find_merges(
    model: nn.Module, sites: Sequence[Site], law: Law, shape: Sequence[int] | None
) -> dict[int, Merge]:
    """By their indices, the sites whose control can be merged. One pass shows what feeds them."""
    linear = [n for n, site in enumerate(sites) if site.name != INPUT and law.affine(n)]
    if shape is None or not linear:
        return {}
    calls: dict[str, tuple[Any, Any]] = {}
    modules = {name: each for name, each in hookable(model) if _is_layer(each) or _is_norm(each)}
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

    def merge(site: Site) -> Merge | None:
        if site.name not in calls:
            return None
        (given, output), name, norm = calls[site.name], site.name, None
        if _is_norm(modules[name]):
            if id(given) not in makers or uses.of(given) != 1:  # a shortcut may take it too
                return None
            name, norm = makers[id(given)], name
            if any(other.name == name for other in sites):
                return None
        layer: Any = modules[name]
        if not _is_layer(layer) or uses.of(layer.weight) != 1:
            return None
        axis = output.ndim - 1 if isinstance(layer, nn.Linear) else 1
        fits = site.feature_axis % output.ndim == axis and (norm is None or axis == 1)
        return Merge(name, norm) if fits and output.ndim > 1 else None

    return {index: found for index in linear if (found := merge(sites[index]))}


def merged_pass(
    model: nn.Module,
    sites: Sequence[Site],
    law: Law,
    merges: Mapping[int, Merge],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """The model's output under `law`. Sites without a merge are steered as usual."""
    steps = {}
    for index, merge in merges.items():
        layer = model.get_submodule(merge.layer)
        norm = None if merge.norm is None else model.get_submodule(merge.norm)
        # Another's hook there must see, and may change, the model's own values.
        watched = layer._forward_hooks or (
            norm and (norm._forward_hooks or norm._forward_pre_hooks)
        )
        if not watched and (control := law.affine(index)):
            steps[index] = _Step(layer, norm, control)
    others = [index for index in range(len(sites)) if index not in steps]
    with EAGER, _Merging(list(steps.values())):
        if others:
            rollout = bind(model, [sites[index] for index in others], args, kwargs)
            output = rollout(lambda place, state: law.steer(others[place], state))
        else:
            output = model(*args, **kwargs)
    for index, step in steps.items():
        if not step.acted:
            raise did_not_act(sites[index])
    return output


class _Step:
    """One layer in one pass."""

    def __init__(self, layer: Any, norm: Any, control: Affine) -> None:
        self.layer, self.norm, self.control = layer, norm, control
        self.output: Tensor | None = None
        self.acted = False

    def run_layer(self, run: Callable[..., Tensor], args: Sequence[Any]) -> Tensor:
        with without_autocast(self.layer.weight.device):
            weight, bias = self._merged()
        output = run(args[0], weight, bias, *args[3:])
        if (then := self.control.then) and isinstance(self.layer, nn.Linear):
            output = then(output.flatten(0, -2)).view(output.shape)
        elif then:
            output = then(output)
        self.output, self.acted = (None, True) if self.norm is None else (output, False)
        return output

    def skip_norm(self, given: Tensor) -> Tensor:
        self.output, self.acted = None, given is self.output
        return given

    def _merged(self) -> tuple[Tensor, Tensor]:
        weight, norm, matrix = self.layer.weight, self.norm, self.control.matrix
        bias, offset, dtype = self.layer.bias, self.control.offset, matrix.dtype
        if norm is not None:
            scale = (norm.running_var.to(dtype) + norm.eps).rsqrt()
            scale = scale if norm.weight is None else scale * norm.weight
            offset = offset if norm.bias is None else offset.addmv(matrix, norm.bias.to(dtype))
            matrix = matrix * scale
            offset = offset.addmv(matrix, norm.running_mean.to(dtype), alpha=-1)
        offset = offset if bias is None else offset.addmv(matrix, bias.to(dtype))
        merged = (matrix @ weight.flatten(1).to(dtype)).view(weight.shape).to(weight.dtype)
        if not weight.is_contiguous():  # its layout decides that of the output
            merged = torch.empty_like(weight).copy_(merged)
        return merged, offset.to(weight.dtype)


class _Merging(Intercept):
    def __init__(self, steps: Sequence[_Step]) -> None:
        super().__init__()
        self._layers = {id(step.layer.weight): step for step in steps}
        self._norms = {id(step.norm.running_mean): step for step in steps if step.norm is not None}

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        if name in _OPERATIONS and len(args) > 2 and (step := self._layers.get(id(args[1]))):
            return step.run_layer(run, args)
        if name == "batch_norm" and len(args) > 1 and (step := self._norms.get(id(args[1]))):
            return step.skip_norm(args[0])
        return run(*args)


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
        if getattr(func, "__name__", "") not in ("dim", "size", "__len__") and not isinstance(
            result, torch.Size | torch.dtype | torch.device
        ):
            self._kept += (given := tree_leaves((args, kwargs)))
            self._counts.update(map(id, given))
        return result

    def of(self, tensor: Tensor) -> int:
        return self._counts[id(tensor)]


def _is_layer(module: nn.Module) -> bool:
    plain = type(module).forward in _LAYERS and "forward" not in vars(module)
    return plain and "weight" in module._parameters and getattr(module, "groups", 1) == 1


def _is_norm(module: nn.Module) -> bool:
    plain = type(module).forward is nn.BatchNorm2d.forward and "forward" not in vars(module)
    return plain and module.running_mean is not None
