"""Models from timm by name: as published, or as an architecture to train."""

from typing import Any

import timm
import timm.data
from pydantic import model_validator
from torch import nn

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.plugins.models.architecture import Architecture, image_entry
from selfhealing.plugins.models.processors import taken_apart
from selfhealing.plugins.models.published import TrainedModel


class Timm(Architecture, TrainedModel):
    """With `pretrained`, the published model. Otherwise the network is the stage `network`."""

    id: str
    """Its name in timm, such as `resnet18.a1_in1k`."""
    pretrained: bool = False
    """Load its published weights, with their preprocessing and their classes."""
    new_head: bool = False
    """With `pretrained`: give it a head for the data's classes, and train it."""

    @model_validator(mode="after")
    def _head_of_a_published_model(self) -> "Timm":
        if self.new_head and not self.pretrained:
            raise ValueError("new_head goes with pretrained = true")
        return self

    @property
    def _as_published(self) -> bool:
        return self.pretrained and not self.new_head

    @property
    def trained(self) -> bool:
        return self._as_published or self.weights is not None

    def build(self, data: Splits) -> nn.Module:
        return self.load() if self._as_published else super().build(data)

    def network(self) -> tuple[nn.Module, dict[str, Any]]:
        if not self._as_published:
            raise InputError(f"{self.id} loads as published only with pretrained = true")
        network = self._created()
        if not network.num_classes:
            raise InputError(f"{self.id} was published without a head: set new_head = true")
        config = timm.data.resolve_model_data_config(network)
        pipeline = timm.data.create_transform(**config)
        labels = network.pretrained_cfg.get("label_names")
        if not labels and (subset := timm.data.infer_imagenet_subset(network)):
            known = timm.data.ImageNetInfo(subset)
            labels = [f"{known.label_name_to_description(n)}, {n}" for n in known.label_names()]
        published = taken_apart(pipeline, config["input_size"][0], self.id)
        return network, {**published, "labels": tuple(labels) if labels else None}

    def stages(self, shape: tuple[int, ...], classes: int) -> dict[str, nn.Module]:
        entry, channels = image_entry(shape)
        return {**entry, "network": self._created(num_classes=classes, in_chans=channels)}

    def _created(self, **options: int) -> Any:
        try:
            return timm.create_model(self.id, self.pretrained, **options)
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"timm cannot make {self.id!r}: {brief(error)}") from None
