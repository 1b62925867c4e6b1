"""From frames of raw cells to labelled texts."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from selfhealing._internal.tables.encoding import MISSING, column_key, find_column
from selfhealing.api.errors import InputError
from selfhealing.api.reader import Text
from selfhealing.api.text import Texts, TextSplits, label_name
from selfhealing.datasets.own import USUAL_TEST_SHARE

MOST_CHARACTERS, MOST_CLASSES = 1_000_000, 1000
LABELS = ("label", "gold_label", "labels", "class", "target", "sentiment", "category", "y")
_TEXTS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("context", "hypothesis"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text",),
    ("sentence",),
)


@dataclass(frozen=True)
class Labelled:
    """Texts whose labels are still names."""

    texts: list[Text]
    names: list[str]


def labelled(frame: pd.DataFrame, text: Sequence[str] | None, label: str | None) -> Labelled:
    """The named columns of `frame`, or else those with the usual names."""
    column = find_column(label, frame.columns) if label else label_column(frame)
    columns = [find_column(name, frame.columns) for name in text or _text_columns(frame, column)]
    if frame.empty:
        raise InputError("it has no rows")
    names = frame[column].astype(object).where(frame[column].notna(), "").map(label_name)
    if len(blank := frame.index[names.isin(MISSING)]):
        rows = ", ".join(map(str, blank[:5]))
        raise InputError(f"{len(blank)} rows have no {column}, starting with rows {rows}")
    cells = frame[columns].astype(object)
    for name in columns:
        if len(null := cells.index[cells[name].isna()]):
            rows = ", ".join(map(str, null[:5]))
            raise InputError(f"{len(null)} rows have a null {name}, starting with rows {rows}")
        if len(odd := cells.index[~cells[name].map(pd.api.types.is_scalar)]):
            raise InputError(f"the {name} of row {odd[0]} is a list or an object, not a text")
    texts = [tuple(str(cell).strip() for cell in row) for row in cells.itertuples(index=False)]
    if max(len(part) for each in texts for part in each) > MOST_CHARACTERS:
        raise InputError(f"a text is over {MOST_CHARACTERS:,} characters long, which is the limit")
    return Labelled(texts, names.tolist())


def task(
    train: Labelled, test: Labelled | None, classes: Sequence[str] = (), share: float | None = None
) -> TextSplits:
    """Without a `test` part, a fixed random `share` of `train` is set aside.

    Without a `share` it is a fifth, and a run that fits nothing tests on all the texts.
    """
    found = sorted({*train.names, *(test.names if test else ())})
    numbered = all(name.isdecimal() for name in found)
    if len(found) > MOST_CLASSES:
        raise InputError(f"there are {len(found):,} labels, and the limit is {MOST_CLASSES:,}")
    if stray := [name for name in found if classes and name not in classes]:
        raise InputError(f"the label {stray[0]!r} is none of {', '.join(classes)}")
    order = tuple(classes or (sorted(found, key=int) if numbered else found))
    places = {name: place for place, name in enumerate(order)}

    def part(given: Labelled) -> Texts:
        return Texts.of(given.texts, torch.tensor([places[name] for name in given.names]))

    if test is not None:
        if share is not None:
            raise InputError("these texts have a test part of their own: leave out test_share")
        return TextSplits(part(train), part(test), order, bool(classes))
    if len(train.texts) < 2:
        raise InputError("one text is too few to divide into training and test parts")
    count = min(max(1, round((share or USUAL_TEST_SHARE) * len(train.texts))), len(train.texts) - 1)
    held, rest = (whole := part(train)).split(count, seed=0)
    return TextSplits(rest, held, order, bool(classes), None if share else whole)


def label_column(frame: pd.DataFrame) -> str:
    """Return the one column of `frame` that has a usual name for labels."""
    keys = set(map(column_key, frame.columns))
    found = [name for name in LABELS if column_key(name) in keys]
    if not found or (len(found) > 1 and found[0] not in LABELS[:2]):
        raise InputError(f"which column is the label? Name one of {_listed(frame)} as `label`")
    return str(find_column(found[0], frame.columns))


def _text_columns(frame: pd.DataFrame, label: str) -> Sequence[str]:
    others = [str(name) for name in frame.columns if name != label]
    keys = set(map(column_key, others))
    usual = next((names for names in _TEXTS if keys >= set(map(column_key, names))), None)
    others = [name for name in others if column_key(name) not in ("id", "idx", "index")]
    if usual is None and len(others) != 1:
        raise InputError(f"which column is the text? Name one or two of {_listed(frame)} as `text`")
    return usual or others


def _listed(frame: pd.DataFrame) -> str:
    return ", ".join(map(str, frame.columns[:20]))
