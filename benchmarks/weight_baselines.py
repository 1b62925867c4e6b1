"""Other repairs of a faulty model. Each changes the model's own weights, and so adds no bytes."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn import functional

BATCH = 64
LAYERS = (nn.Conv2d, nn.Linear)


@torch.no_grad()
def recalibrated(faulty, x):
    """Estimate each batch normalisation's statistics anew."""
    model = deepcopy(faulty)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.reset_running_stats()
            norm.momentum = None
            norm.train()
    for batch in x.split(BATCH):
        model(batch)
    return model.eval()


class _Reached(Exception):
    pass


@torch.no_grad()
def _at_layer(model, name, x, measure):
    """Return the sum over batches of `measure(layer, input, output)`."""
    parts = []

    def hook(layer, inputs, output):
        parts.append(measure(layer, inputs[0], output))
        raise _Reached

    with model.get_submodule(name).register_forward_hook(hook):
        for batch in x.split(BATCH):
            try:  # noqa: SIM105
                model(batch)
            except _Reached:
                pass
    return sum(parts)


def _layer_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, LAYERS)]


@torch.no_grad()
def bias_corrected(faulty, original, x):
    """Nagel et al.'s (2019) empirical bias correction, layer by layer."""

    def channel_means(_layer, _input, output):
        return output.transpose(0, 1).flatten(1).mean(1) * len(output) / len(x)

    model = deepcopy(faulty)
    for name in _layer_names(model):
        wanted, present = (_at_layer(which, name, x, channel_means) for which in (original, model))
        layer = model.get_submodule(name)
        layer.bias = nn.Parameter(wanted - present + (0 if layer.bias is None else layer.bias))
    return model


@torch.no_grad()
def gptq(original, x, bits):
    """GPTQ (Frantar et al., 2023) on the grid of `rounding`, with columns in order of size."""

    def products(layer, inputs, _output):
        if isinstance(layer, nn.Conv2d):
            options = layer.kernel_size, layer.dilation, layer.padding, layer.stride
            inputs = functional.unfold(inputs, *options).mT
        rows = inputs.flatten(0, -2)
        return (rows.T @ rows).double()

    model, top = deepcopy(original), 2 ** (bits - 1) - 1
    for name in _layer_names(model):
        layer, hessian = model.get_submodule(name), _at_layer(model, name, x, products)
        order = hessian.diagonal().argsort(descending=True)
        hessian = hessian[order][:, order]
        hessian += 0.01 * hessian.diagonal().mean() * torch.eye(len(order))
        factor = torch.linalg.cholesky(hessian.inverse(), upper=True)
        weight = layer.weight.flatten(1).double()[:, order]
        step = weight.abs().amax(1).clamp(min=1e-30) / top
        for column in range(len(order)):
            rounded = (weight[:, column] / step).round().clamp(-top, top) * step
            error = (weight[:, column] - rounded) / factor[column, column]
            weight[:, column:] -= error[:, None] * factor[column, column:]
        layer.weight.copy_(weight[:, order.argsort()].view(layer.weight.shape))
    return model
