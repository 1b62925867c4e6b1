"""A Hugging Face image classifier, prepared by its publisher's own processor."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from PIL import Image
from pydantic import AfterValidator, model_validator
from torch import Tensor, nn
from transformers import AutoModelForImageClassification
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import Plugin, user_path
from selfhealing.plugins.models.processors import taken_apart
from selfhealing.plugins.models.published import TrainedModel


def _local(name: str) -> str:
    return str(folder) if (folder := user_path(Path(name))).is_dir() else name


HubName = Annotated[str, AfterValidator(_local)]


class OnHub(Plugin):
    id: HubName
    """The model's name on the hub, or a folder that `save_pretrained` wrote."""
    revision: str | None = None
    """A branch, tag or commit."""

    @model_validator(mode="after")
    def _revision_of_the_hub(self) -> "OnHub":
        if self.revision is not None and Path(self.id).is_dir():
            raise ValueError("a folder has no revisions: leave out revision")
        return self


class HuggingFace(OnHub, TrainedModel):
    """Takes pixels from 0 to 1. Class names are matched to the model's own."""

    def network(self) -> tuple[nn.Module, dict[str, Any]]:
        source: dict[str, Any] = {"revision": self.revision, "trust_remote_code": False}
        try:
            network, loading = AutoModelForImageClassification.from_pretrained(
                self.id, output_loading_info=True, **source
            )
            processor = AutoImageProcessor.from_pretrained(self.id, **source)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"cannot load the model {self.id!r}: {brief(error)}") from None
        if loading["missing_keys"] and self.weights is None:
            raise InputError(f"{self.id} has no trained {sorted(loading['missing_keys'])[0]}")
        config = network.config
        channels = getattr(config, "num_channels", 3)
        published = taken_apart(partial(_processed, processor), channels, self.id)
        labels = tuple(config.id2label[index] for index in range(config.num_labels))
        # Half precision would round small perturbations away.
        return network.float(), {**published, "labels": labels, "scores": "logits"}


def _processed(processor: Any, picture: Image.Image) -> Tensor:
    values: Tensor = processor(picture, return_tensors="pt")["pixel_values"][0]
    return values
