"""Content hashes, by which stored work is recognised.

Stored work is found by a hash of all that it depends on: the weights, data, threat, attacks and
seed, and the version of selfhealing. The hash also covers your own code, which means your functions
and classes, their arguments and attributes, the variables and modules that they refer to, and files
whose paths they hold. A change in any of them is recomputed. If something can't be identified, such
as an open connection in a model's attributes, a warning names it and nothing is reused.
"""

import hashlib
import json
import re
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn, optim

from selfhealing._internal.torch.packed import inner_tensors, is_packed
from selfhealing.api.data import Samples
from selfhealing.api.text import Texts
from selfhealing.harness.core import provenance

_UNIDENTIFIED = "unidentified-"
"""The start of the random key that stands in for the hash of what can't be identified."""
_PLAIN = (bool, int, float, str, type(None))
_BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that every module has, such as its tables of hooks."""
_VALUES_AT_ONCE = 2**23
"""Samples are hashed in batches of about this many values."""


def digest(*parts: Any) -> str:
    """Return a hash of anything.

    For JSON values and tensors it never changes, since stored files hold it.
    """
    try:
        return _hashed(_Description().of(parts))
    except (_Opaque, RecursionError) as error:
        what = error if isinstance(error, _Opaque) else "a deeply nested object"
        warnings.warn(f"{what} can't be identified, so stored work isn't reused", stacklevel=1)
        return _UNIDENTIFIED + uuid4().hex


def identified(key: str) -> bool:
    """Return whether `digest` can ever give `key` again."""
    return not key.startswith(_UNIDENTIFIED)


def weights_digest(model: nn.Module) -> str:
    """Return a hash of a model's named weights and buffers alone."""
    state = model.state_dict()
    return digest({name: value for name, value in state.items() if isinstance(value, Tensor)})


@cache
def package_digest() -> str:
    """Return a hash of this package's source and torch's version, which an upgrade changes."""
    files = sorted(provenance.PACKAGE.rglob("*.py"))
    return digest(str(torch.__version__), [provenance.file_digest(file) for file in files])


def _hashed(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


class _Opaque(Exception):
    """An object doesn't say what it holds, as a lock, a connection or a generator doesn't."""


class _Description:
    """Turns objects into JSON values that differ whenever the objects can act differently."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Any]] = {}
        """Each object's description. Holding the object keeps its id from being used again."""
        self._depth = 0

    def of(self, part: Any) -> Any:
        """Describe any object. One that holds itself is described as a cycle at that place."""
        if type(part) in _PLAIN:
            return part
        if isinstance(part, Tensor):
            return _tensor(part)
        if id(part) not in self._seen:
            self._seen[id(part)] = part, ["cycle", self._depth]
            self._depth += 1
            self._seen[id(part)] = part, self._value(part)
            self._depth -= 1
        return self._seen[id(part)][1]

    def held(self, part: Any) -> Any:
        """Describe a value that code can reach. A text may name a file that the code reads."""
        if type(part) in (list, tuple) and all(type(item) is str for item in part):
            return [self.held(item) for item in part]
        file_hash = provenance.file_digest(part) if type(part) is str else None
        return [part, file_hash] if file_hash else self.of(part)

    def _value(self, part: Any) -> Any:
        """Describe a container, bytes, an array or a path by content, and all else by a hash."""
        if type(part) in (list, tuple):
            return [self.of(item) for item in part]
        if type(part) in (dict, OrderedDict, MappingProxyType):
            if all(type(key) is str for key in part):
                return {key: self.of(item) for key, item in part.items()}
            return ["pairs", self.of(list(part.items()))]
        if isinstance(part, set | frozenset):
            return ["set", sorted(_hashed(self.of(item)) for item in part)]
        if isinstance(part, bytes | bytearray):
            return ["bytes", hashlib.sha256(part).hexdigest()]
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            return [str(part.dtype), part.shape, self.of(part.tobytes())]
        if isinstance(part, Path):
            return [str(part), provenance.file_digest(part)]
        return _hashed(self._code(part) or self._object(part))

    def _code(self, part: Any) -> Any:
        """Describe a function, a class or a Python module. Return None for anything else."""
        if isinstance(part, FunctionType):
            return self._function(part)
        if isinstance(part, CodeType):
            return [
                part.co_code.hex(),
                part.co_names,
                [self.held(constant) for constant in part.co_consts],
            ]
        if isinstance(part, MethodType):
            return self.of([part.__func__, part.__self__])
        if isinstance(part, staticmethod | classmethod):
            return [type(part).__name__, self.of(part.__func__)]
        if isinstance(part, property | cached_property):
            return ["property", self.of(part.fget if isinstance(part, property) else part.func)]
        if isinstance(part, ModuleType):
            return [part.__name__, provenance.source_digest(getattr(part, "__file__", None))]
        return self._class(part) if isinstance(part, type) else None

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        reached = provenance.captured(function)
        source = [function.__qualname__, provenance.source_digest(code.co_filename)]
        if not provenance.is_installed(code.co_filename):
            reached |= provenance.referred_to(function)
            source.append(self.of(code))
        return [source, {name: self.held(value) for name, value in reached.items()}]

    def _class(self, cls: type) -> Any:
        name, file = [cls.__module__, cls.__qualname__], provenance.file_of(cls)
        if file is not None and provenance.is_installed(file):
            return [name, provenance.source_digest(file)]
        members = {key: self.held(member) for key, member in provenance.members(cls).items()}
        return [name, members, self.of(cls.__bases__)]

    def _object(self, part: Any) -> Any:
        if isinstance(part, Samples):
            first = part.take(slice(1))[0] if len(part) else None
            size = max(1, _VALUES_AT_ONCE // first.numel()) if isinstance(first, Tensor) else 1024
            return [digest(batch) for batch in part.batches(size)] if len(part) else []
        if isinstance(part, Texts):
            return [list(part.texts), _tensor(part.labels)]
        if isinstance(part, nn.Module):
            return self.module(part)
        if isinstance(part, BaseModel):
            return [self.of(type(part)), self._attributes(dict(part))]
        if isinstance(part, optim.Optimizer):
            return self.of([type(part), part.defaults])
        if hasattr(type(part), "get_vocab"):  # a tokenizer, which keeps notes of its last call
            settings = {key: value for key, value in vars(part).items() if type(value) in _PLAIN}
            return [self.of(type(part)), settings, part.get_vocab()]
        return self.reduced(part)

    def module(self, module: nn.Module) -> Any:
        """Describe a torch module by its code and all its attributes, apart from its mode."""
        if "_orig_mod" in module._modules:  # the wrapper that `torch.compile` returns
            return ["compiled", self.of(module._modules["_orig_mod"])]
        if isinstance(module, torch.jit.ScriptModule):
            graph = str(getattr(module, "inlined_graph", ""))
            names = sorted(set(re.findall(r'GetAttr\[name="(\w+)"', graph)) - {"training"})
            read = [getattr(child, name, None) for child in module.modules() for name in names]
            values = [value for value in read if not isinstance(value, nn.Module)]
            return [graph, weights_digest(module), self.of(values)]
        fields = {name: value for name, value in vars(module).items() if name != "training"}
        for name in fields.keys() & _BOOKKEEPING:  # hooks are keyed by a counter of the process
            if isinstance(fields[name], Mapping):
                pairs = fields[name].items()
                fields[name] = [(key if type(key) is str else 0, value) for key, value in pairs]
        if isinstance(module, torch.fx.GraphModule):
            tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
            content = [dict(module.named_buffers()), tensors, list(module.children())]
            return [module.code, weights_digest(module), self.of(content)]
        return [self.of(type(module)), self._attributes(fields)]

    def _attributes(self, fields: Mapping[str, Any]) -> Any:
        return {name: self.held(value) for name, value in fields.items()}

    def reduced(self, part: Any) -> Any:
        """Describe what `copy` would rebuild `part` from, which is how it states its content."""
        if isinstance(part, weakref.ref):  # as recurrent layers keep of their own weights
            return self.of(part())
        if isinstance(part, re.Pattern):
            return self.of([part.pattern, part.flags])
        try:
            recipe = part.__reduce_ex__(4)
        except Exception:  # each class refuses in its own way
            raise _Opaque(f"an object of type {type(part).__qualname__}") from None
        if isinstance(recipe, str):  # a global name, such as that of a cached function
            wrapped = self.of(getattr(part, "__wrapped__", None))
            return [getattr(part, "__module__", None), recipe, wrapped]
        # Only the first two of the recipe's entries are always there.
        make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
        content = self._attributes(state) if type(state) is dict else self.of(state)
        return [self.of([make, arguments, list(items or ()), list(pairs or ())]), content]


def _tensor(tensor: Tensor) -> list[Any]:
    """Describe a tensor by its type, its shape and a hash of its bytes."""
    if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
        return ["lazy"]
    if is_packed(tensor):
        return [type(tensor).__name__, list(tensor.shape), [*map(_tensor, inner_tensors(tensor))]]
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = plain.cpu().contiguous().reshape(-1)
    raw = flat.view(torch.uint8).numpy().data if len(flat) else b""
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(raw).hexdigest()]
