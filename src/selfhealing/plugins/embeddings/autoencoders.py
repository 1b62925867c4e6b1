"""The dissertation's embeddings: autoencoders trained on clean data by Equation 3.4.

    minimise  w·CE(output, y) + Σₜ ‖Eₜ(xₜ) − xₜ‖²,  where each state is replaced by Eₜ(xₜ)

Each squared error is a mean over the state's values, relative to their variance, so that one
weight w suits every site.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import safetensors.torch
import torch
from pydantic import Field, PositiveInt
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional

from selfhealing.api.control import Site, System
from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import Number, UserPath
from selfhealing.plugins.embeddings.networks import Networks, StateNetwork
from selfhealing.plugins.trainers.erm import ERM

_TRAINING_OPTIONS = {"epochs", "learning_rate", "batch_size", "augment", "model_weight"}


class Autoencoder(Networks):
    """Two layers at every site. On a grid, the encoder halves the resolution.

    It is trained by Equation 3.4. `model_weight = 0` drops the model's own loss from that.
    """

    bottleneck: Number = Field(default=0.25, gt=0, le=4)
    """The code's size, as a share of the state's."""
    model_weight: Number = Field(default=0.1, ge=0)
    """The weight w of the model's own loss. At 0, the embeddings learn from the data alone."""
    epochs: PositiveInt = 5
    """Passes over the fitting data."""
    learning_rate: Number = Field(default=0.005, gt=0)
    """The peak rate of AdamW."""
    batch_size: int = Field(default=64, ge=2)
    """Samples per step."""
    augment: bool = False
    """Shift images by up to an eighth of their side, and mirror half of them."""
    input_from: UserPath | None = None
    """A saved controller, for any model, whose input embedding is reused instead of trained."""

    def body(self, site: Site) -> nn.Module:
        if len(site.grid) != 2:
            code_size = max(1, round(self.bottleneck * site.features))
            return nn.Sequential(
                nn.Linear(site.features, code_size), nn.ELU(), nn.Linear(code_size, site.features)
            )
        code_size = max(1, round(4 * self.bottleneck * site.features))
        padding = tuple(1 - side % 2 for side in site.grid)
        decode = nn.ConvTranspose2d(
            code_size, site.features, 3, 2, 1, output_padding=(padding[0], padding[1])
        )
        return nn.Sequential(nn.Conv2d(site.features, code_size, 3, 2, 1), nn.ELU(), decode)

    def error(self, network: StateNetwork, difference: Tensor) -> Tensor:
        """Return one site's term of the loss, given its reconstruction less its state."""
        return (difference / network.std).square().mean()

    def phases(self, projections: Sequence[nn.Module]) -> Iterator[dict[str, Any]]:
        """Prepare each phase of training in turn, and yield the options in which it differs."""
        yield {}

    def learn(self, system: System, projections: Sequence[nn.Module]) -> None:
        if self.input_from is not None:
            self._load_input_embedding(system.sites[0], projections[0])
        projected = _Projected(system, projections, self.error)
        options = self.model_dump(include=_TRAINING_OPTIONS)
        if any(weight.requires_grad for weight in projected.parameters()):
            for phase in self.phases(projections):
                _Equation34(**options | phase).train(projected, system.data())
        projected.eval()

    def _load_input_embedding(self, site: Site, projection: nn.Module) -> None:
        """Load the input embedding of the controller in `input_from`, and freeze it."""
        if site.name != "input":
            raise InputError("input_from needs 'input' among the sites")
        prefix = "law.projections.0."
        try:
            saved = safetensors.torch.load_file(str(self.input_from)).items()
            projection.load_state_dict(
                {
                    name.removeprefix(prefix): tensor
                    for name, tensor in saved
                    if name.startswith(prefix)
                }
            )
        except (OSError, SafetensorError, RuntimeError) as error:
            raise InputError(
                f"{self.input_from} has no such input embedding: {brief(error)}"
            ) from None
        projection.requires_grad_(False)


class FCN(Autoencoder):
    """A fully convolutional network (Long et al., 2015) at the input; two layers elsewhere."""

    width: PositiveInt = 16
    """Channels of the input network's first stage."""

    def body(self, site: Site) -> nn.Module:
        if site.name != "input":
            return super().body(site)
        if len(site.grid) != 2:
            raise InputError("this embedding takes images: use autoencoder for other inputs")
        return self.image_network(site.features)

    def image_network(self, channels: int) -> nn.Module:
        """Build the network that reconstructs the input images."""
        return _FCN(channels, self.width)


class SegNet(FCN):
    """SegNet (Badrinarayanan et al., 2017) at the input; two layers elsewhere."""

    def image_network(self, channels: int) -> nn.Module:
        return _SegNet(channels, self.width)


def _stage(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, stride, 1), nn.ELU())


class _FCN(nn.Module):
    """Two strided stages, whose scores are fused and upsampled."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.fine, self.coarse = _stage(channels, width, 2), _stage(width, 2 * width, 2)
        self.skip = nn.Conv2d(width, 2 * channels, 1)
        self.middle = nn.ConvTranspose2d(2 * width, width, 3, 2, 1)
        self.last = nn.ConvTranspose2d(width + 2 * channels, channels, 3, 2, 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images)
        middle = functional.elu(self.middle(self.coarse(fine), fine.shape[2:]))
        restored: Tensor = self.last(torch.cat([middle, self.skip(fine)], 1), images.shape[2:])
        return restored


class _SegNet(nn.Module):
    """The decoder unpools to the places that the encoder's pooling chose."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([_stage(channels, width), _stage(width, width)])
        self.decoder = nn.ModuleList([_stage(width, width), nn.Conv2d(width, channels, 3, 1, 1)])

    def forward(self, images: Tensor) -> Tensor:
        pooled = []
        for stage in self.encoder:
            size = images.shape[2:]
            images, indices = functional.max_pool2d(stage(images), 2, return_indices=True)
            pooled.append((indices, size))
        for stage, (indices, size) in zip(self.decoder, reversed(pooled), strict=True):
            images = stage(functional.max_unpool2d(images, indices, (2, 2), output_size=size))
        return images


class _Projected(nn.Module):
    """The model with each state projected. Returns its output and the summed errors."""

    def __init__(
        self, system: System, projections: Sequence[nn.Module], error: Callable[..., Tensor]
    ) -> None:
        super().__init__()
        self.system, self.projections, self.error = system, nn.ModuleList(projections), error

    def train(self, mode: bool = True) -> "_Projected":
        """Set the mode. A frozen, reused embedding stays in eval mode, to keep its statistics."""
        for projection in self.projections:
            trainable = any(weight.requires_grad for weight in projection.parameters())
            projection.train(mode and trainable)
        return self

    def forward(self, inputs: Tensor, controlled: bool = True) -> tuple[object, Tensor]:
        errors = []

        def project(index: int, state: Tensor) -> Tensor:
            projection, detached = self.projections[index], state.detach()
            nearest: Tensor = projection(state)
            # The error trains its own site only: earlier ones must not shrink states to ease it.
            reconstruction = projection(detached) if state.requires_grad else nearest
            errors.append(self.error(projection, reconstruction - detached))
            return nearest if controlled else state

        return self.system.rollout(inputs)(project), torch.stack(errors).sum()


class _Equation34(ERM):
    """Trains on the reconstruction error plus `model_weight` times the model's own loss."""

    model_weight: float

    def loss(self, model: nn.Module, x: Tensor, y: Tensor, data: Splits, done: float) -> Tensor:
        output, error = model(x, self.model_weight > 0)
        model_loss = data.task.output_loss(output, y).mean() if self.model_weight else 0.0
        total: Tensor = error + self.model_weight * model_loss
        return total
