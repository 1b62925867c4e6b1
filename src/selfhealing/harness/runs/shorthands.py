"""The short ways to name a model or a data set in an experiment file."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from selfhealing.api.options import user_path
from selfhealing.harness.registry import installed

_READERS = dict.fromkeys((".npz", ".safetensors"), "arrays") | dict.fromkeys(
    (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".parquet", ".pq", ".xlsx"), "texts"
)


def as_table(spec: Any) -> dict[str, Any]:
    if not isinstance(spec, str | Mapping):
        raise ValueError(f"give a name or a table, not {spec!r}")
    return {"name": spec} if isinstance(spec, str) else dict(spec)


def model_table(spec: Any) -> dict[str, Any]:
    """A name with a colon is a factory, and one with a slash is on the Hugging Face hub."""
    table = as_table(spec)
    name = str(table.get("name"))
    if ":" in name:
        return {**table, "name": "factory", "factory": name}
    return {**table, "name": "huggingface", "id": name} if "/" in name else table


def data_table(spec: Any) -> dict[str, Any]:
    """A path alone stands for the reader that suits it."""
    table = as_table(spec)
    name = table.get("name")
    if isinstance(name, str) and name.lower() not in installed().entries["dataset"]:
        path = PurePath(name)
        if path.suffix or len(path.parts) > 1 or user_path(path).is_dir():
            table = {"path": table.pop("name"), **table}
    if "name" not in table and "path" in table:
        table["name"] = _READERS.get(PurePath(str(table["path"])).suffix.lower(), "images")
    return table
