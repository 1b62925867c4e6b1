"""Opening controllers that earlier releases saved.

Format 1 doesn't name the method, so that is read from the rest of the recipe.

Release 0.1.0 resized the pictures of a Hugging Face image classifier inside the model, and put the
data's classes first among its outputs. Such a controller's sites and scores refer to that
arrangement, so it is rebuilt around the network.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfhealing._internal.models.prepared import Normalise, Prepared
from selfhealing.api.closed_loop import Recipe
from selfhealing.api.scores import placement
from selfhealing.harness.core.identity import weights_digest


def stored_recipe(notes: Mapping[str, Any]) -> Recipe:
    """Return the recipe in a saved controller's notes, of any format."""
    fields = dict(notes["recipe"])
    if fields.get("smoothing") is None:
        fields["bounds"] = None  # 0.2.0 stored each column's extremes, which are users' cells
    if "method" not in fields:
        fields["method"] = {"name": _method_name(fields, notes["sites"][0].get("tokens", False))}
    return Recipe(**fields)


def _method_name(recipe: Mapping[str, Any], on_texts: bool) -> str:
    if on_texts:
        return "text-threat" if recipe.get("threat") else "text-subspace"
    if recipe.get("smoothing"):
        return "smoothing"
    if recipe.get("threat"):
        return "threat"
    return "feedback" if recipe["controller"]["name"] == "feedback" else "subspace"


class ResizingClassifier(nn.Module):
    columns: Tensor
    """The network's class numbers, in the order of the scores."""

    def __init__(self, network: Any, processor: Mapping[str, Any]) -> None:
        super().__init__()
        self.side, device = _side(processor), placement(network)[0]
        given = processor if processor.get("do_normalize", True) else {}
        mean, std = (
            torch.tensor(given.get(key, plain), device=device).reshape(-1, 1, 1)
            for key, plain in (("image_mean", 0.0), ("image_std", 1.0))
        )
        self.normalise, self.network = Normalise(mean, std), network
        self.register_buffer("columns", torch.arange(network.config.num_labels, device=device))

    def forward(self, pixels: Tensor) -> Tensor:
        if self.side is not None and pixels.shape[-2:] != self.side:
            pixels = functional.interpolate(pixels, self.side, mode="bilinear", antialias=True)
        logits: Tensor = self.network(pixel_values=self.normalise(pixels)).logits
        return logits[:, self.columns]


def as_first_released(
    model: nn.Module, recipe: Recipe, saved: Tensor, probed: Callable[[nn.Module], Tensor]
) -> nn.Module | None:
    """Return the model that `recipe` was made for, if that was 0.1.0's arrangement of `model`.

    The order of its classes wasn't stored, and is read from its scores `saved` on a probe. The
    digest of the weights covers that order, and so confirms it.
    """
    network: Any = model.unprepared if isinstance(model, Prepared) else model
    on_images = len(recipe.input_shape or ()) == 3
    if not on_images or getattr(network, "main_input_name", None) != "pixel_values":
        return None
    from transformers.utils.hub import cached_file

    try:
        revision = getattr(network.config, "_commit_hash", None)
        file = cached_file(network.name_or_path, "preprocessor_config.json", revision=revision)
        old = ResizingClassifier(network, json.loads(Path(str(file)).read_bytes()))
    except (OSError, ValueError):
        return None
    scores = probed(old).float().cpu()
    rows = max(1, len(saved) // scores.shape[1])  # only the first scores are stored
    if rows > len(scores):
        return None
    stored = saved[: rows * scores.shape[1]].reshape(rows, -1)
    first = torch.cdist(stored.T, scores[:rows].T, p=1).argmin(1).tolist()
    old.columns = old.columns.new_tensor([*first, *sorted({*old.columns.tolist()} - {*first})])
    return old if weights_digest(old) == recipe.weights else None


def _side(processor: Mapping[str, Any]) -> tuple[int, int] | None:
    size = processor.get("crop_size" if processor.get("do_center_crop") else "size")
    if not size or not processor.get("do_resize", True):
        return None
    if isinstance(size, int):
        return size, size
    edge = size.get("shortest_edge")
    return size.get("height", edge), size.get("width", edge)
