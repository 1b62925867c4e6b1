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

from selfhealing.api.data import Samples
from selfhealing.api.text import Texts
from selfhealing.harness.core import provenance

_UNIDENTIFIED = "unidentified-"
_PLAIN = (bool, int, float, str, type(None))
_BOOKKEEPING = frozenset(vars(nn.Module()))
_VALUES_AT_ONCE = 2**23


def digest(*parts: Any) -> str:
    """A hash of anything. For JSON values and tensors it never changes: stored files hold it."""
    try:
        return _hashed(_Description().of(parts))
    except (_Opaque, RecursionError) as error:
        what = error if isinstance(error, _Opaque) else "a deeply nested object"
        warnings.warn(f"{what} can't be identified, so stored work isn't reused", stacklevel=1)
        return _UNIDENTIFIED + uuid4().hex


def identified(key: str) -> bool:
    """Whether `digest` can ever give `key` again."""
    return not key.startswith(_UNIDENTIFIED)


def weights_digest(model: nn.Module) -> str:
    """A hash of a model's named weights and buffers alone."""
    state = model.state_dict()
    return digest({name: each for name, each in state.items() if isinstance(each, Tensor)})


@cache
def package_digest() -> str:
    """A hash of this package's source and torch's version: an upgrade recomputes results."""
    files = sorted(provenance.PACKAGE.rglob("*.py"))
    return digest(str(torch.__version__), [provenance.file_digest(each) for each in files])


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
        """A value that code can reach. A text may name a file that the code reads."""
        if type(part) in (list, tuple) and all(type(each) is str for each in part):
            return [self.held(each) for each in part]
        named = type(part) is str and provenance.file_digest(part)
        return [part, named] if named else self.of(part)

    def _value(self, part: Any) -> Any:
        if type(part) in (list, tuple):
            return [self.of(each) for each in part]
        if type(part) in (dict, OrderedDict, MappingProxyType):
            if all(type(key) is str for key in part):
                return {key: self.of(each) for key, each in part.items()}
            return ["pairs", self.of(list(part.items()))]
        if isinstance(part, set | frozenset):
            return ["set", sorted(_hashed(self.of(each)) for each in part)]
        if isinstance(part, bytes | bytearray):
            return ["bytes", hashlib.sha256(part).hexdigest()]
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            return [str(part.dtype), part.shape, self.of(part.tobytes())]
        if isinstance(part, Path):
            return [str(part), provenance.file_digest(part)]
        return _hashed(self._code(part) or self._object(part))

    def _code(self, part: Any) -> Any:
        if isinstance(part, FunctionType):
            return self._function(part)
        if isinstance(part, CodeType):
            return [part.co_code.hex(), part.co_names, [self.held(c) for c in part.co_consts]]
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
        found = [function.__qualname__, provenance.source_digest(code.co_filename)]
        if not provenance.is_installed(code.co_filename):
            reached |= provenance.referred_to(function)
            found.append(self.of(code))
        return [found, {name: self.held(each) for name, each in reached.items()}]

    def _class(self, cls: type) -> Any:
        name, file = [cls.__module__, cls.__qualname__], provenance.file_of(cls)
        if file is not None and provenance.is_installed(file):
            return [name, provenance.source_digest(file)]
        members = {key: self.held(each) for key, each in provenance.members(cls).items()}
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
            settings = {key: each for key, each in vars(part).items() if type(each) in _PLAIN}
            return [self.of(type(part)), settings, part.get_vocab()]
        return self.reduced(part)

    def module(self, module: nn.Module) -> Any:
        if "_orig_mod" in module._modules:  # the wrapper that `torch.compile` returns
            return ["compiled", self.of(module._modules["_orig_mod"])]
        if isinstance(module, torch.jit.ScriptModule):
            graph = str(getattr(module, "inlined_graph", ""))
            names = sorted(set(re.findall(r'GetAttr\[name="(\w+)"', graph)) - {"training"})
            read = [getattr(each, name, None) for each in module.modules() for name in names]
            values = [each for each in read if not isinstance(each, nn.Module)]
            return [graph, weights_digest(module), self.of(values)]
        fields = {name: each for name, each in vars(module).items() if name != "training"}
        for name in fields.keys() & _BOOKKEEPING:  # hooks are keyed by a counter of the process
            if isinstance(fields[name], Mapping):
                fields[name] = [(k if type(k) is str else 0, v) for k, v in fields[name].items()]
        if isinstance(module, torch.fx.GraphModule):
            tensors = {name: each for name, each in fields.items() if isinstance(each, Tensor)}
            own = [dict(module.named_buffers()), tensors, list(module.children())]
            return [module.code, weights_digest(module), self.of(own)]
        return [self.of(type(module)), self._attributes(fields)]

    def _attributes(self, fields: Mapping[str, Any]) -> Any:
        return {name: self.held(each) for name, each in fields.items()}

    def reduced(self, part: Any) -> Any:
        """What `copy` would rebuild it from, which is how an object states its content."""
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
        make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
        content = self._attributes(state) if type(state) is dict else self.of(state)
        return [self.of([make, arguments, list(items or ()), list(pairs or ())]), content]


def _tensor(tensor: Tensor) -> list[Any]:
    if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
        return ["lazy"]
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = plain.cpu().contiguous().reshape(-1)
    raw = flat.view(torch.uint8).numpy().data if len(flat) else b""
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha256(raw).hexdigest()]
