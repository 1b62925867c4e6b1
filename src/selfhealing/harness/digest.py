"""Content hashes, by which stored work is recognised."""

import hashlib
import inspect
import json
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from selfhealing.api.data import Samples
from selfhealing.api.text import Texts


def digest(*parts: Any) -> str:
    """A hash of JSON values, tensors, samples, modules and plugins, nested in any way."""
    text = json.dumps(parts, sort_keys=True, default=_content)
    return hashlib.sha256(text.encode()).hexdigest()


def weights_digest(model: nn.Module) -> str:
    """A hash of a model's named weights and buffers alone."""
    state = model.state_dict()
    return digest({name: each for name, each in state.items() if isinstance(each, Tensor)})


def _content(part: Any) -> Any:
    if isinstance(part, Tensor):
        flat = part.detach().cpu().contiguous().reshape(-1)
        raw = flat.view(torch.uint8).numpy().data if len(flat) else b""
        return [str(part.dtype), list(part.shape), hashlib.sha256(raw).hexdigest()]
    if isinstance(part, Samples):
        return [digest(batch) for batch in part.batches(1024)]
    if isinstance(part, Texts):
        return [part.texts, part.labels]
    if isinstance(part, nn.Module):
        return [weights_digest(part), [_module(module) for module in part.modules()]]
    if isinstance(part, BaseModel):
        return [_code(type(part)), getattr(part, "version", 0), dict(part)]
    if isinstance(part, Mapping):
        return dict(part)
    if isinstance(part, Path):
        return str(part)
    return [_code(type(part)), _settings(part)]


def _module(module: nn.Module) -> list[Any]:
    return [_code(type(module)), module.extra_repr(), dict(module._buffers), _settings(module)]


def _settings(holder: object) -> dict[str, Any]:
    plain = (bool, int, float, str, Tensor)
    fields = getattr(holder, "__dict__", {}).items()
    return {name: each for name, each in fields if isinstance(each, plain) and name != "training"}


def _code(cls: type) -> list[str]:
    """A class's name and the text of its file, so that editing it counts as a change."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    ours_or_torch = cls.__module__.partition(".")[0] in ("torch", "selfhealing")
    text = b"" if ours_or_torch or not file or not Path(file).is_file() else Path(file).read_bytes()
    return [cls.__module__, cls.__qualname__, hashlib.sha256(text).hexdigest()]


@cache
def package_digest() -> str:
    """A hash of this package's source and torch's version: an upgrade recomputes results."""
    files = sorted(Path(inspect.getfile(Samples)).parents[1].rglob("*.py"))
    return digest(torch.__version__, [hashlib.sha256(f.read_bytes()).hexdigest() for f in files])
