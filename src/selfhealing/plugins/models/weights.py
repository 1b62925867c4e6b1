"""Loading users' weights. No code in a file is ever run."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from selfhealing.api.errors import InputError

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")


def load_weights(model: nn.Module, path: Path) -> None:
    """Fill `model` from a safetensors file or a weights-only state dict. All of it must fit."""
    weights, wanted = _read(path), model.state_dict()
    for prefix in _PREFIXES:  # left by DataParallel, torch.compile and Lightning
        if weights.keys() != wanted.keys() and all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): each for name, each in weights.items()}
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


def _read(path: Path) -> dict[str, Tensor]:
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
    tensors = isinstance(content, Mapping) and all(isinstance(v, Tensor) for v in content.values())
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
