"""Packing a shard's work for a worker. Models and large tensors travel once, apart from it.

These pickles pass only between processes of one cluster, as all of Dask's tasks do.
"""

import hashlib
import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from selfhealing._internal.registry.lookup import installed
from selfhealing.api.data import Listed, Samples
from selfhealing.api.errors import InputError, brief
from selfhealing.api.hooks import PROJECT
from selfhealing.api.requirements import numbered
from selfhealing.harness.core.identity import package_digest
from selfhealing.harness.core.storage import Record
from selfhealing.harness.healing.healed import Healed

_LARGE, _MOST_KEPT = 2**22, 8
_kept: dict[str, Any] = {}
_one_at_a_time = Lock()
"""Shards seed the process's own generators, so a worker's threads must take turns."""


class Packer:
    def __init__(self, share: Callable[[bytes], Any]) -> None:
        """`share` sends bytes to the cluster, and returns what stands for them in a task."""
        self._share, self._shared = share, WeakIdKeyDictionary()

    def pack(self, compute: Callable[[], Record]) -> tuple[Any, ...]:
        """The arguments of `unpack_and_run`."""
        _send_local_code()
        used: dict[str, Any] = {}

        def shared(part: Any) -> str | None:
            model = isinstance(part, nn.Module) and not isinstance(part, Healed)
            if not (model or (isinstance(part, Tensor) and part.nbytes > _LARGE)):
                return None
            if part not in self._shared:
                content = _dumped(part)
                self._shared[part] = hashlib.sha256(content).hexdigest(), self._share(content)
            key, used[key] = self._shared[part]
            return str(key)

        return package_digest(), dict(installed().sources), _dumped(compute, shared), used


def unpack_and_run(
    version: str, plugins: Mapping[str, bytes], work: bytes, shared: Mapping[str, bytes]
) -> Record:
    def load(key: str) -> Any:
        _kept[key] = _kept.pop(key) if key in _kept else pickle.loads(shared[key])
        return _kept[key]

    if version != package_digest():
        raise InputError("a worker has another version of selfhealing or torch: install the same")
    with _one_at_a_time:
        for name, source in plugins.items():
            if installed().sources.get(name) != source:
                installed().add_source(name, source)
        reader = type("Reader", (pickle.Unpickler,), {"persistent_load": staticmethod(load)})
        try:
            compute = reader(BytesIO(work)).load()
        except ImportError as error:
            raise InputError(f"a worker lacks a package: {brief(error)}") from None
        for stale in list(_kept)[:-_MOST_KEPT]:
            del _kept[stale]
        record = compute()
        return Record({name: t.detach().cpu() for name, t in record.tensors.items()}, record.notes)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    shared: Callable[[Any], str | None] | None = None

    def persistent_id(self, part: Any) -> str | None:
        return self.shared(part) if self.shared else None

    def reducer_override(self, part: Any) -> Any:
        if type(part) is Tensor and part.untyped_storage().nbytes() > 2 * part.nbytes:
            return part.clone().__reduce_ex__(self.proto)  # a view would take its whole storage
        if isinstance(part, Samples) and not isinstance(part.source, Tensor):
            inputs, labels = part.take()  # its files aren't on the worker
            if isinstance(inputs, Tensor):
                return numbered, (inputs, labels, part.ids)
            return Samples.of, (Listed(inputs), labels)
        return super().reducer_override(part)


def _dumped(part: Any, shared: Callable[[Any], str | None] | None = None) -> bytes:
    pickler = _Pickler(content := BytesIO())
    pickler.shared = shared
    try:
        with torch.no_grad():
            pickler.dump(part)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(f"the model can't be sent to workers: {brief(error)}") from None
    return content.getvalue()


def _send_local_code() -> None:
    """Have modules that aren't installed, such as a user's model file, go by value."""
    library = sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith(PROJECT) or module.__name__ != name:
            continue
        if Path(file).is_absolute() and not file.startswith(library) and "-packages" not in file:
            cloudpickle.register_pickle_by_value(module)
