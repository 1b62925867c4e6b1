"""A fixed template around each text, as a prompt is."""

from collections.abc import Sequence
from string import Formatter
from typing import Any

from selfhealing.api.errors import InputError

_FIELDS = (["text"], ["premise", "hypothesis"])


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
