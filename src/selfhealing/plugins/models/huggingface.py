"""A Hugging Face image classifier, with its resizing and normalisation moved inside it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForImageClassification
from transformers.utils.hub import cached_file

from selfhealing.api.data import Splits
from selfhealing.api.errors import InputError, brief
from selfhealing.api.options import Plugin, user_path
from selfhealing.plugins.models.architecture import Normalise


def _local(name: str) -> str:
    return str(folder) if (folder := user_path(Path(name))).is_dir() else name


HubName = Annotated[str, AfterValidator(_local)]


class OnHub(Plugin):
    id: HubName
    """The model's name on the hub, or a folder that `save_pretrained` wrote."""
    revision: str | None = None
    """A branch, tag or commit."""


class HuggingFace(OnHub):
    """Takes pixels from 0 to 1. Class names are matched to the model's own."""

    @property
    def trained(self) -> bool:
        return True

    def build(self, data: Splits) -> nn.Module:
        if len(data.shape) != 3:
            raise InputError(f"{self.id} takes (channels, height, width) images, not {data.shape}")
        try:
            network, loading = AutoModelForImageClassification.from_pretrained(
                self.id, revision=self.revision, trust_remote_code=False, output_loading_info=True
            )
            # The processor classes need torchvision, and aren't differentiable.
            file = cached_file(self.id, "preprocessor_config.json", revision=self.revision)
            settings = json.loads(Path(str(file)).read_bytes())
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"cannot load the model {self.id!r}: {brief(error)}") from None
        if loading["missing_keys"]:
            raise InputError(f"{self.id} has no trained {sorted(loading['missing_keys'])[0]}")
        names = [network.config.id2label[index] for index in range(network.config.num_labels)]
        return _Classifier(network, settings, _columns(data.classes, names, self.id))


class _Classifier(nn.Module):
    columns: Tensor

    def __init__(self, network: nn.Module, settings: dict[str, Any], columns: list[int]) -> None:
        super().__init__()
        self.side = _side(settings)
        normalised = settings.get("do_normalize", True)
        mean, std = (
            torch.tensor(settings.get(key, plain) if normalised else plain).reshape(-1, 1, 1)
            for key, plain in (("image_mean", 0.0), ("image_std", 1.0))
        )
        self.normalise, self.network = Normalise(mean, std), network
        self.register_buffer("columns", torch.tensor(columns))

    def forward(self, pixels: Tensor) -> Tensor:
        if self.side is not None and pixels.shape[-2:] != self.side:
            pixels = functional.interpolate(pixels, self.side, mode="bilinear", antialias=True)
        logits: Tensor = self.network(pixel_values=self.normalise(pixels)).logits
        return logits[:, self.columns]


def _side(settings: dict[str, Any]) -> tuple[int, int] | None:
    size = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
    if not size or not settings.get("do_resize", True):
        return None
    if isinstance(size, int):
        return size, size
    edge = size.get("shortest_edge")
    return size.get("height", edge), size.get("width", edge)


def _columns(classes: Sequence[str], names: Sequence[str], model: str) -> list[int]:
    """The model's outputs with the data's classes first. The others stay, as wrong answers."""

    def plain(text: str) -> str:
        return text.lower().replace("_", " ").strip()

    aliases = [{plain(part) for part in (name, *name.split(","))} for name in names]
    matches = [[i for i, known in enumerate(aliases) if plain(each) in known] for each in classes]
    if all(len(found) == 1 for found in matches):
        first = [found[0] for found in matches]
    elif all(each.isdecimal() and int(each) < len(names) for each in classes):
        first = [int(each) for each in classes]
    else:
        name, found = next(pair for pair in zip(classes, matches, strict=True) if len(pair[1]) != 1)
        raise InputError(
            f"the class {name!r} matches {len(found)} of the labels of {model}: name each class "
            f"by its label (such as {names[0]!r}), or by its number"
        )
    if len(set(first)) < len(first):
        raise InputError(f"two classes of the data name the same label of {model}")
    return [*first, *sorted(set(range(len(names))) - set(first))]
