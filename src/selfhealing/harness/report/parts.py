"""The pieces that a page is made of. All their text is escaped when it is rendered."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    """Sentences to show below it, such as verdicts."""
    heading: Sequence[str] = ()
    """Lines to show above it, which say what was measured."""


@dataclass(frozen=True)
class Picture:
    source: str
    """A `data:` address, so the page needs no other file."""
    caption: str


@dataclass(frozen=True)
class Passage:
    caption: str
    parts: Sequence[tuple[str, str]]
    """Pieces of text, each marked "same", "removed" or "added"."""


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    code: str = ""
    """Preformatted text, folded away until the reader opens it."""
    passages: Sequence[Passage] = ()
