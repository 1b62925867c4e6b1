"""A fixed template around each text, as a prompt is."""

import re
from collections.abc import Sequence
from itertools import takewhile
from string import Formatter
from typing import Any

from selfhealing.api.errors import InputError
from selfhealing.api.words import UNSPACED

_FIELDS = (["text"], ["premise", "hypothesis"])
_SPACE_FOLLOWS = re.compile(r"([\w:;,.?!)]|[-=]>)\Z")
"""The ends of a template after which a writer would put a space before the next word."""


class Prompt:
    """Stands in for a tokenizer, and puts each text into `template`.

    Texts are tokenized apart from the template. So braces and special tokens' names in them stay
    text, and a long text is cut without loss to the template.
    """

    def __init__(self, tokenizer: Any, template: str, closed: bool = True) -> None:
        """Unless it is `closed`, the tokenizer's end token is left out, for a model to go on."""
        self.tokenizer, self.template, self.closed = tokenizer, template, closed
        pieces, fields = _parsed(template)
        # Most tokenizers join a space to the word after it.
        self._gaps = [" " * piece.endswith(" ") for piece in pieces[:-1]]
        pieces[:-1] = [piece.removesuffix(" ") for piece in pieces[:-1]]
        self._fixed = tokenizer(pieces, add_special_tokens=False)["input_ids"]
        self._order = [sorted(fields, reverse=True).index(field) for field in fields]
        probe = tokenizer("a", return_special_tokens_mask=True)
        ids, special = probe["input_ids"], probe["special_tokens_mask"]
        lead = ids[: special.index(0)]
        if self._fixed[0][: len(lead)] != lead:
            self._fixed[0] = lead + self._fixed[0]
        if closed:
            self._fixed[-1] = self._fixed[-1] + ids[len(ids) - special[::-1].index(0) :]

    def leading_to(self, words: Sequence[str]) -> list[int]:
        """End the prompt where `words` would part ways after it, and give each one's next token.

        They are tokenized together with the template's end, since a word's token depends on what
        precedes it, and may swallow a space or a mark there.
        """
        end = _parsed(self.template)[0][-1]
        lead = end or "a"
        gap = " " if _SPACE_FOLLOWS.search(lead) and not UNSPACED.match(lead[-1]) else ""
        joined = [lead + (word if word[:1].isspace() else gap + word) for word in words]
        if not all(word.strip() for word in words):
            raise InputError("a label word is empty")
        alone, *rows = self.tokenizer([lead, *joined], add_special_tokens=False)["input_ids"]
        shared = len([*takewhile(lambda ids: len({*ids}) == 1, zip(alone, *rows, strict=False))])
        while (
            all(row[shared + 1 :] and row[shared] == rows[0][shared] for row in rows)
            and not self.tokenizer.decode(rows[0][shared]).strip()
        ):
            shared += 1  # a space that is a token of its own, as before digits
        self._fixed[-1] = rows[0][0 if end else len(alone) : shared]
        return [row[shared] for row in rows]

    def get_vocab(self) -> dict[str, int]:
        return dict(self.tokenizer.get_vocab())

    def filled(self, text: Sequence[str], longest: int) -> tuple[list[int], list[tuple[int, int]]]:
        """The prompt's token ids, and each one's span in the last part of `text`, or (0, 0)."""
        if len(text) != len(self._order):
            wanted = "{text}" if len(text) == 1 else "{premise} and {hypothesis}"
            raise InputError(f"for this data, the template must hold {wanted}")
        if (room := (longest - sum(map(len, self._fixed))) // len(text)) < 1:
            raise InputError(f"the template leaves no room for a text in {longest} tokens")
        ids, spans = list(self._fixed[0]), [(0, 0)] * len(self._fixed[0])
        for part, gap, after in zip(self._order, self._gaps, self._fixed[1:], strict=True):
            own, places = self._plain(gap + text[part], room)
            places = [(max(0, start - len(gap)), end - len(gap)) for start, end in places]
            ids += own + after
            spans += places if part == len(text) - 1 else [(0, 0)] * len(own)
            spans += [(0, 0)] * len(after)
        return ids, spans

    def _plain(self, text: str, room: int) -> tuple[list[int], list[tuple[int, int]]]:
        found = self.tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=True,
            truncation=True,
            max_length=room,
            return_offsets_mapping=self.tokenizer.is_fast,
        )
        ids = found["input_ids"]
        return ids, found.get("offset_mapping", [(0, len(text))] * len(ids))


def _parsed(template: str) -> tuple[list[str], list[str]]:
    """The fixed pieces, and the fields between them."""
    pieces, fields = [""], []
    try:
        for literal, field, _, _ in Formatter().parse(template):
            pieces[-1] += literal
            if field is not None:
                fields.append(field)
                pieces.append("")
    except ValueError:
        fields = []
    if sorted(fields, reverse=True) not in _FIELDS:
        raise InputError(
            "a template holds {text} once, or {premise} and {hypothesis}: double any other brace"
        )
    return pieces, fields
