"""The pieces that a page is made of. All their text is escaped when it is rendered."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tone = Literal["good", "open", "bad"]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    """Sentences to show below it, such as cautions."""
    heading: Sequence[str] = ()
    """Lines to show above it, which say what was measured."""
    verdicts: Sequence[str] = ()
    """The conclusions, which come before everything else."""
    details: Sequence[str] = ()
    """Sentences that a page folds away, and that the terminal leaves to the page."""
    folded: bool = False
    """Whether a page shows only its heading until the reader opens it."""
    bold: Collection[tuple[int, int]] = ()
    """The row and column of each cell that stands out."""
    wraps: bool = False
    """Whether even short cells may break, so that many columns fit the page."""
    tone: Tone | None = None
    """The colour of the verdicts."""
    tones: Mapping[tuple[int, int], Tone] = field(default_factory=dict)
    """The colour of some cells, by row and column."""


@dataclass(frozen=True)
class Picture:
    source: str
    """A `data:` address, so the page needs no other file."""
    caption: str
    figure: "Figure | None" = None
    """What it was drawn from, if it can be saved as PDF or SVG."""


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
