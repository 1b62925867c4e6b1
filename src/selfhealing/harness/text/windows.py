"""The samples of a model that generates text: windows of its tokens, which need no padding."""

from collections.abc import Mapping, Sequence
from typing import Any

from selfhealing.api.errors import InputError
from selfhealing.api.reader import Reader, Tokens

_LONGEST, _SHORTEST, _WANTED = 256, 8, 64
"""Windows have 256 tokens, or fewer if there would be under 64 of them."""


def windows(reader: Reader, items: Sequence[Any]) -> list[Tokens]:
    """Join texts or rows of tokens, with the end token between texts, and cut them evenly."""
    if isinstance(items[0], Mapping):
        ids = [token for row in items for token in row["input_ids"]]
    else:
        tokenizer = reader.plain_tokenizer
        rows = tokenizer(["\n".join(text) for text in items], verbose=False)["input_ids"]
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        ids = [token for row in rows for token in (*row, *end)]
    room = getattr(reader.config, "max_position_embeddings", None) or _LONGEST
    length = max(_SHORTEST, min(_LONGEST, room, len(ids) // _WANTED))
    if len(ids) < _SHORTEST**2:
        raise InputError(f"the texts have only {len(ids)} tokens: give some thousands")
    starts = range(0, len(ids) - length + 1, length)
    return [{"input_ids": ids[start : start + length]} for start in starts]
