"""Users' texts and token ids, in any of their accepted forms."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from selfhealing._internal.language.sentences import network_of, sentence_transformer_in
from selfhealing._internal.language.text_function import FunctionReader, TextFunction
from selfhealing.api.data import Listed, Samples
from selfhealing.api.errors import InputError, brief
from selfhealing.api.hooks import extra
from selfhealing.api.labels import check_labels, class_labels
from selfhealing.api.reader import Reader, Text
from selfhealing.api.text import Texts, label_name
from selfhealing.harness.inputs.labels import columns_by_name

_FORMS = "(texts, labels), where each text is a string or a pair of strings"


def reads_text(model: object) -> bool:
    """Say whether `model` takes texts or token ids."""
    main_input = getattr(network_of(model), "main_input_name", "")
    return isinstance(model, TextFunction) or main_input == "input_ids"


def as_module(model: Any, data: Any) -> Any:
    """Wrap a function from strings to scores as a module. Return anything else as it is."""
    if isinstance(model, nn.Module) or not callable(model):
        return model
    try:
        example = texts_and_labels(data)[0][0]
    except InputError:
        return model
    return TextFunction(model, example)


def reader_of(model: nn.Module, tokenizer: Any) -> Reader:
    """Join `model` with `tokenizer`, or else with the one that was published beside it."""
    if isinstance(model, TextFunction):
        return FunctionReader(model, tokenizer or getattr(model.function, "tokenizer", None))
    # A model with a template carries its own `prompt`. A healed model passes that on, and any other
    # wrapper may hold such a model as its `model`.
    wrapped = getattr(model, "model", model)
    tokenizer = getattr(model, "prompt", getattr(wrapped, "prompt", tokenizer))
    if tokenizer is None and (sentence_transformer := sentence_transformer_in(model)) is not None:
        tokenizer = sentence_transformer.tokenizer
    if tokenizer is not None:
        return Reader(model, tokenizer)
    name = getattr(model, "name_or_path", "")
    if not name:
        raise InputError("the model has no name by which to find its tokenizer: give tokenizer=")
    if find_spec("transformers") is None:
        raise InputError(f"texts need transformers: {extra('text')}")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{name} has no tokenizer ({brief(error)}): give tokenizer=") from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer: give tokenizer=")
    return Reader(model, tokenizer)


def labelled_texts(data: Any, names: Sequence[str]) -> tuple[list[Text], Tensor | None]:
    """Return the texts, and their labels as numbers of the model's classes `names`."""
    if isinstance(data, Texts):
        return list(data.texts), data.labels
    texts, labels = texts_and_labels(data)
    return texts, numbered_labels(labels, len(texts), names)


def texts_and_labels(data: Any) -> tuple[list[Text], Any]:
    """Return the checked texts of `data`, and its labels as they are, or None."""
    if isinstance(data, Samples) and isinstance(data.source, Listed):
        return data.take()
    if isinstance(data, Texts):
        return list(data.texts), data.labels
    if isinstance(data, DataLoader):
        data = data.dataset
    if isinstance(data, Dataset):
        data = tuple(zip(*iter(DataLoader(data, batch_size=None)), strict=True))
    paired = isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], str)
    raw, labels = data if paired else (data, None)
    if isinstance(raw, str | Mapping | Tensor) or not hasattr(raw, "__len__"):
        raise InputError(f"data must be {_FORMS}, not {type(raw).__name__}")
    texts = [_text(text, row) for row, text in enumerate(getattr(raw, "values", raw))]
    if len({len(text) for text in texts}) != 1:
        raise InputError("the data mixes single texts and pairs" if texts else "the data is empty")
    return texts, labels


def _text(raw: Any, row: int) -> Text:
    parts = tuple(raw) if isinstance(raw, tuple | list | np.ndarray) else (raw,)
    if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
        raise InputError(f"data must be {_FORMS}, but text {row} is {repr(raw)[:40]}")
    return tuple(map(str, parts))


def numbered_labels(raw: Any, count: int, names: Sequence[str]) -> Tensor | None:
    """Return labels, which may be names, as numbers of the model's classes `names`."""
    if raw is None:
        return None
    values = [label.tolist() if hasattr(label, "tolist") else label for label in raw]
    if len(values) != count:
        raise InputError(f"there are {count} texts but {len(values)} labels")
    if any(isinstance(label, str) for label in values):
        classes = sorted(set(map(label_name, values)))
        columns = columns_by_name(classes, list(map(label_name, names)), False)
        values = [columns[classes.index(label_name(label))] for label in values]
    labels = class_labels(torch.tensor(values))
    check_labels(labels, len(names))
    return labels
