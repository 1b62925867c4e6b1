"""Attacked texts for the report, with the changed words marked."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from selfhealing.harness.runs.pages.parts import Passage

_MOST_WORDS = 400


def passage(example: Mapping[str, Any], title: str) -> Passage:
    before, after = (_words(example[key]) for key in ("text", "adversarial"))
    caption = f"{title}: labelled {example['label']}, answered {example['answer']}"
    return Passage(caption, list(_marked(before, after)))


def _words(text: str | Sequence[str]) -> list[str]:
    return (text if isinstance(text, str) else " ‖ ".join(text)).split()[:_MOST_WORDS]


def _marked(before: list[str], after: list[str]) -> Iterator[tuple[str, str]]:
    for tag, a, b, c, d in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        if a < b:
            yield "same" if tag == "equal" else "removed", " ".join(before[a:b])
        if c < d and tag != "equal":
            yield "added", " ".join(after[c:d])
