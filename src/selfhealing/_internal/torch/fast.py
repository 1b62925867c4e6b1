"""Running a model faster, for attacks and for fits: the channels-last layout, and bfloat16.

None of it changes the model. Each caller checks that the scores stay as close as its job needs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.torch.batches import first_outputs
from selfhealing._internal.torch.intercept import Intercept
from selfhealing.api.data import Samples
from selfhealing.api.tensors import Tensors


def has_bfloat16(device: torch.device) -> bool:
    """Say whether the hardware computes in bfloat16 natively, and so gains by it."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Older releases of torch have no public way to ask, and so search in float32.
    features: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and bool(features.get("avx512_bf16"))


def can_lower_precision(device: torch.device, dtype: torch.dtype | None) -> bool:
    """Say whether a model with weights of this type would run faster in bfloat16 on `device`."""
    return dtype == torch.float32 and has_bfloat16(device)


def in_bfloat16(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Compute in bfloat16 inside the block. If not `enabled`, any outer autocast is suspended."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def fast_forward(
    forward: Callable[[Tensor], Tensor], bfloat16: bool = False
) -> Callable[[Tensor], Tensor]:
    """Return `forward` with images channels-last, and with a faster gradient for grey ones."""

    def fast(inputs: Tensor) -> Tensor:
        grey_images = inputs.ndim == 4 and inputs.shape[1] == 1
        with ExitStack() as stack:
            if grey_images and inputs.is_cpu and inputs.requires_grad:
                stack.enter_context(_GreyConvolution())
            if bfloat16:
                stack.enter_context(in_bfloat16(inputs.device))
            return forward(in_channels_last(inputs))

    return fast


@contextmanager
def channels_last(model: nn.Module, samples: Samples, unpack: bool = False) -> Iterator[None]:
    """Hand `model` its images in the faster layout inside the block, unless it can't take that."""

    def convert(_module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if args and isinstance(args[0], Tensors):
            return args[0].mapped(in_channels_last), *args[1:]
        return (in_channels_last(args[0]), *args[1:]) if args else args

    if isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
        yield
        return
    with model.register_forward_pre_hook(convert) as hook:
        try:
            first_outputs(model, samples, unpack)
        except RuntimeError:  # a `view` that needs the plain layout
            hook.remove()
        yield


def in_channels_last(inputs: Tensor) -> Tensor:
    """Return a copy of images in the faster layout, and anything else as it is."""
    return inputs.clone(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs


class _GreyConvolution(Intercept):
    """Speeds up the input gradient of a convolution on images with one channel.

    The CPU's own kernel works on 16 channels at a time. With one channel, a matrix product and a
    fold give the same several times faster.
    """

    def handle(self, name: str, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        if name == "conv2d" and len(args) == 7 and not isinstance(args[4], str):
            images, weight = args[:2]
            if images.ndim == 4 and images.shape[1] == 1 and not weight.requires_grad:
                return _GradientByFold.apply(images, run, args[1:])  # type: ignore[no-untyped-call,unused-ignore]
        return run(*args)


class _GradientByFold(torch.autograd.Function):
    """A convolution whose gradient to its input is a matrix product and a fold."""

    @staticmethod
    def forward(context: Any, images: Tensor, run: Callable[..., Tensor], rest: Any) -> Tensor:
        context.size, context.rest = images.shape[2:], rest
        return run(images, *rest)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        weight, _, stride, padding, dilation, _ = context.rest
        columns = weight.flatten(1).T.to(gradient) @ gradient.flatten(2)
        shape = context.size, weight.shape[2:], dilation, padding, stride
        return functional.fold(columns.float(), *shape), None, None
