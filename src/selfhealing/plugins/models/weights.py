"""Loading users' weights. No code in a file is ever run."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from selfhealing.api.errors import InputError

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIX = re.compile(r"\w+\.")
_COMPILED = "_orig_mod."


def load_weights(model: nn.Module, path: Path, optional: str | None = None) -> None:
    """Fill `model` from a safetensors file or a weights-only state dict.

    All of it must fit, though the file may lack the names that start with `optional`.
    """
    wanted = model.state_dict()
    weights = _renamed(read_weights(path), wanted)
    if optional is not None:
        weights = {
            name: each for name, each in wanted.items() if name.startswith(optional)
        } | weights
    for name in sorted(wanted.keys() & weights.keys()):
        if weights[name].shape != wanted[name].shape:
            shapes = tuple(weights[name].shape), tuple(wanted[name].shape)
            raise InputError(
                f"{path} doesn't fit the model: {name} is {shapes[0]}, not {shapes[1]}"
            )
    missing, unexpected = model.load_state_dict(weights, strict=False)
    # safetensors stores a tensor that two names share under one of them.
    filled = {wanted[name].data_ptr() for name in wanted.keys() & weights.keys()}
    missing = [name for name in missing if wanted[name].data_ptr() not in filled]
    if missing or unexpected:
        fault = f"it lacks {missing[0]}" if missing else f"the model has no {unexpected[0]}"
        count = len(missing) + len(unexpected)
        raise InputError(f"{path} doesn't fit the model: {fault} ({count} names differ)")


def _renamed(weights: dict[str, Tensor], wanted: Mapping[str, Any]) -> dict[str, Tensor]:
    """Without what torch.compile, DataParallel, Lightning and other wrappers add to each name."""
    own = {name.replace(_COMPILED, ""): name for name in wanted}
    forms = [{name.replace(_COMPILED, ""): each for name, each in weights.items()}]
    while (shared := _PREFIX.match(next(iter(forms[-1])))) and all(
        name.startswith(shared[0]) for name in forms[-1]
    ):
        forms.append({name.removeprefix(shared[0]): each for name, each in forms[-1].items()})
    best = max(forms, key=lambda form: len(form.keys() & own.keys()))
    return {own.get(name, name): each for name, each in best.items()}


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors file or a weights-only state dict."""
    if not path.is_file():
        raise InputError(f"there is no weights file {path}")
    with path.open("rb") as file:
        start = file.read(256)
    content: Any
    try:
        if start[8:9] == b"{":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any way
        raise InputError(f"{path} holds no weights: {_diagnosis(start, error)}") from None
    for key in _WRAPPERS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    tensors = isinstance(content, Mapping) and all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in content.items()
    )
    if not tensors or not content:
        raise InputError(f"{path} holds no weights: it isn't a state dict")
    return dict(content)


def _diagnosis(start: bytes, error: Exception) -> str:
    if start.lstrip().startswith(b"<") or b"<html" in start.lower():
        return "it is a web page, so the download probably failed"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, so run `git lfs pull`"
    if isinstance(error, pickle.UnpicklingError) and start.startswith((b"PK", b"\x80")):
        return "it pickles Python objects, which are never loaded; save model.state_dict() instead"
    return "it is empty, cut short, or neither a safetensors file nor a state dict"
