"""The short ways to name a model or a data set in an experiment file."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from selfhealing._internal.models.prepared import Conventions
from selfhealing._internal.registry.lookup import installed
from selfhealing.api.errors import InputError
from selfhealing.api.options import Options, user_path

_READERS = dict.fromkeys((".npz", ".npy", ".safetensors"), "arrays")
_READERS |= dict.fromkeys((".jsonl", ".ndjson"), "texts")
"""The data set plugin that reads each kind of file."""
_FOLDER_READERS = {".wav": "sample-files", ".npy": "sample-files", ".txt": "text-files"}
"""The plugin that reads a folder of such files. Other folders are taken to hold pictures."""
_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_FOLDER_DEPTH, _FILES_SEEN = 3, 2000
"""A folder's kind is told from so many files, down to those in train/CLASS/."""
_OF_ROWS = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx")
"""The files of rows, which may hold texts or a table."""


def as_table(spec: Any) -> dict[str, Any]:
    """Return a plugin's name or table as a table."""
    if not isinstance(spec, str | Mapping):
        raise ValueError(f"give a name or a table, not {spec!r}")
    return {"name": spec} if isinstance(spec, str) else dict(spec)


def model_table(spec: Any) -> dict[str, Any]:
    """Expand a model's name or table.

    `module:function` is a factory. A folder, or a name with a slash, is Hugging Face's.
    """
    table = as_table(spec)
    name = str(table.get("name"))
    if installed().has("model", name):
        return _with_conventions(table, installed().find("model", name).load())
    suffix = PurePath(name).suffix.lower()
    if suffix in (".onnx", ".pt2"):
        return {**table, "name": suffix[1:], "path": name}
    if re.fullmatch(r".+:[\w.]+", name):
        return {**table, "name": "factory", "factory": name}
    path = user_path(PurePath(name))
    if path.is_file():
        raise InputError(
            f"{name} is a file: name the function that builds the model, as in model.py:build, "
            "and give a file of weights as `weights`, or export the model as .onnx or .pt2"
        )
    if name.startswith("timm/") and not path.is_dir():
        return {"pretrained": True, **table, "name": "timm", "id": name.removeprefix("timm/")}
    on_hub = "/" in name or "\\" in name or path.is_dir()
    return {**table, "name": "huggingface", "id": name} if on_hub else table


def _with_conventions(table: dict[str, Any], plugin: object) -> dict[str, Any]:
    """Wrap the model if its table has keys, such as `mean`, that its plugin doesn't take itself."""

    def takes(key: str) -> bool:
        return isinstance(plugin, type) and issubclass(plugin, Options) and plugin.has_option(key)

    conventions = {
        key: table[key] for key in table if Conventions.has_option(key) and not takes(key)
    }
    if not conventions:
        return table
    inner = {key: value for key, value in table.items() if key not in conventions}
    return {"name": "with-conventions", "model": inner, **conventions}


def data_table(spec: Any, rows: str = "texts") -> dict[str, Any]:
    """Expand a data set's name or table.

    A path alone stands for the reader that suits it. That of a file of rows is `rows`.
    """
    table = as_table(spec)
    name = table.get("name")
    if isinstance(name, str) and name.lower() not in installed().entries["dataset"]:
        path = PurePath(name)
        if path.suffix or len(path.parts) > 1 or user_path(path).is_dir():
            table = {"path": table.pop("name"), **table}
    if "name" not in table and "path" in table:
        path = PurePath(str(table["path"]))
        readers = _READERS | dict.fromkeys(_OF_ROWS, rows)
        table["name"] = readers.get(path.suffix.lower()) or _folder_reader(user_path(path))
    return table


def _folder_reader(folder: Path) -> str:
    """Name the plugin that reads `folder`. Texts beside other samples are only notes on them."""
    if any(folder.glob("*idx3-ubyte*")):
        return "idx"
    suffixes: set[str] = set()
    for depth in range(_FOLDER_DEPTH):
        files = islice(folder.glob("*/" * depth + "[!.]*"), _FILES_SEEN)
        suffixes |= {file.suffix.lower() for file in files}
    if suffixes.intersection(_PICTURES):
        return "images"
    return next((name for end, name in _FOLDER_READERS.items() if end in suffixes), "images")
