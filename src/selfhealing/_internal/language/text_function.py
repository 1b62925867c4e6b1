"""Any function from strings to class scores, as a model that attacks can query."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfhealing.api.errors import InputError, brief
from selfhealing.api.reader import Reader, Text, Tokens

_BETWEEN, _BATCH = -1, 64
_FORMS = "for each text, a row of class scores or a mapping from class names to scores"


class TextFunction(nn.Module):
    """`function` takes a list of strings, or of pairs. `example` shows which classes it has."""

    def __init__(self, function: Callable[..., Any], example: Text) -> None:
        super().__init__()
        self.function = function
        (first,) = self._rows([example])
        count = len(first) if isinstance(first, Mapping) else max(2, np.size(first))
        self.names = list(first) if isinstance(first, Mapping) else list(map(str, range(count)))
        config = getattr(getattr(function, "model", None), "config", None)
        if {*(own := getattr(config, "id2label", {})).values()} == {*self.names}:
            self.names = [own[index] for index in sorted(own)]  # a pipeline sorts by score

    def forward(self, texts: Sequence[Text]) -> Tensor:
        try:
            rows = [
                [row[name] for name in self.names] if isinstance(row, Mapping) else row
                for row in self._rows(texts)
            ]
            scores = torch.tensor(np.array(rows, dtype=np.float64)).reshape(len(texts), -1)
        except InputError:
            raise
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(f"the function must return, {_FORMS} ({brief(error)})") from None
        if scores.shape[1] < 2:
            raise InputError(f"the function gives one number, but must return, {_FORMS}")
        return scores

    def _rows(self, texts: Sequence[Text]) -> list[Any]:
        if getattr(self.function, "task", None) in ("text-classification", "sentiment-analysis"):
            given = [dict(zip(("text", "text_pair"), each, strict=False)) for each in texts]
            found = self.function(given, top_k=None, truncation=True)
        else:
            found = self.function([each if len(each) > 1 else each[0] for each in texts])
        found = found.detach().cpu().double().numpy() if isinstance(found, Tensor) else found
        if isinstance(found, str | Mapping) or len(getattr(found, "shape", [1])) == 0:
            found = None
        if not hasattr(found, "__len__") or len(found) != len(texts):
            raise InputError(f"the function must take a list and return, {_FORMS}")
        return [_by_name(row) for row in found]


def _by_name(row: Any) -> Any:
    """A pipeline's list of labels and scores as one mapping."""
    listed = isinstance(row, list) and row and isinstance(row[0], Mapping)
    return {each["label"]: each["score"] for each in row} if listed else row


@dataclass(frozen=True)
class FunctionReader(Reader):
    """Its tokens are a text's characters. A tokenizer, if given, only lends its vocabulary."""

    model: TextFunction
    opaque = True

    @property
    def names(self) -> list[str]:
        return self.model.names

    @property
    def longest(self) -> int:
        return 2**31

    def encode(self, texts: Sequence[Text]) -> list[Tokens]:
        return [
            {"input_ids": [code for part in text for code in (*map(ord, part), _BETWEEN)]}
            for text in texts
        ]

    def readings(self, passages: Sequence[str], defended: bool = True) -> list[tuple[int, ...]]:
        return [tuple(map(ord, passage)) for passage in passages]

    def batches(self, rows: Sequence[Tokens], padded: bool = True) -> Iterator[list[int]]:
        size = self.batch_size or _BATCH
        for start in range(0, len(rows), size):
            yield list(range(start, min(start + size, len(rows))))

    def forward(self, rows: Sequence[Tokens]) -> Tensor:
        return self.model.forward([_text(row["input_ids"]) for row in rows])


def _text(codes: Sequence[int]) -> Text:
    ends = [at for at, code in enumerate(codes) if code == _BETWEEN]
    starts = [0, *(end + 1 for end in ends)]
    return tuple("".join(map(chr, codes[a:b])) for a, b in zip(starts, ends, strict=False))
