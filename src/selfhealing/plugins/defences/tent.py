"""Tent: adaptation at test time by entropy minimisation (Wang et al., 2021)."""

from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils import parameters_to_vector
from torch.optim.adam import adam

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError
from selfhealing.api.options import Number, Plugin
from selfhealing.api.scores import class_scores
from selfhealing.plugins.defences.batch_norm import use_batch_statistics

_NORMALISATIONS = (_NormBase, nn.GroupNorm, nn.LayerNorm)
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


class Tent(Plugin):
    """Batch-norm adaptation, and Adam on the scales and shifts of the normalisation layers."""

    learning_rate: Number = Field(default=1e-3, gt=0)
    """The paper's, for batches of about 100. Smaller batches need a lower one."""
    steps: PositiveInt = 1
    """Updates on each batch."""
    episodic: bool = False
    """Start afresh on each batch, and answer after its updates. Otherwise the updates carry over
    to the next batch, and the answer is that of the pass before the last one."""
    prior: Number = Field(default=4, ge=0)
    """How many samples BatchNorm's training statistics count for. The paper has 0."""

    def defend(self, model: nn.Module, data: Splits) -> nn.Module:
        if data.train.labels.ndim != 1 or data.train.labels.is_floating_point():
            raise InputError("entropy needs one class for each sample")
        layers = (each for each in model.modules() if isinstance(each, _NORMALISATIONS))
        affine = {weight for layer in layers for weight in layer.parameters(recurse=False)}
        if not affine:
            raise InputError("the model has no normalisation layer with a scale or a shift")
        use_batch_statistics(model.requires_grad_(False), self.prior)
        return _Adapting(model, {k: v for k, v in model.named_parameters() if v in affine}, self)


class _Adapting(nn.Module):
    """All that changes is in buffers, the optimiser's state too, so that it can be put back."""

    affine: Tensor
    moments: Tensor
    taken: Tensor

    def __init__(self, model: nn.Module, weights: dict[str, nn.Parameter], options: Tent) -> None:
        super().__init__()
        self.model, self.options = model, options
        self.shapes = {name: each.shape for name, each in weights.items()}
        self.register_buffer("affine", parameters_to_vector(weights.values()))
        self.register_buffer("moments", self.affine.new_zeros(2, len(self.affine)))
        self.register_buffer("taken", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        attacked = x.requires_grad and torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            state = self.affine.clone(), self.moments.clone(), self.taken.clone()
            for _ in range(self.options.steps):
                scores = self._step(x.clone() if attacked else x.detach().clone(), *state)
        if self.options.episodic:
            return self._scores(x, state[0])
        self.affine, self.moments, self.taken = state
        return scores if attacked else scores.detach()

    def _step(self, x: Tensor, affine: Tensor, moments: Tensor, taken: Tensor) -> Tensor:
        """Update the state in place, and return the scores from before that."""
        scores = self._scores(x, leaf := affine.clone().requires_grad_())
        entropy = -(scores.softmax(1) * scores.log_softmax(1).clamp(min=-1e4)).sum(1).mean()
        (slope,) = torch.autograd.grad(entropy, leaf, retain_graph=x.requires_grad)
        if slope.isfinite().all():
            options = {**_ADAM, "lr": self.options.learning_rate, "foreach": False}
            options |= {"amsgrad": False, "maximize": False}
            adam([affine], [slope], [moments[0]], [moments[1]], [], [taken], **options)
        return scores

    def _scores(self, x: Tensor, affine: Tensor) -> Tensor:
        parts = affine.split([shape.numel() for shape in self.shapes.values()])
        named = zip(self.shapes.items(), parts, strict=True)
        weights = {name: part.view(shape) for (name, shape), part in named}
        return class_scores(functional_call(self.model, weights, (x,)))
