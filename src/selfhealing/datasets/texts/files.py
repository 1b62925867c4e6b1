"""Files of texts as frames: CSV, TSV, Excel, Parquet and JSON Lines."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from selfhealing._internal.tables.encoding import find_column
from selfhealing.api.errors import InputError, UnknownNameError
from selfhealing.datasets.frames import read_frame, within_limits
from selfhealing.datasets.texts.labelled import LABELS


def read_texts(
    path: Path, label: str | None, encoding: str = "utf-8-sig", sheet: str | None = None
) -> pd.DataFrame:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        if sheet is not None:
            raise InputError("`sheet` is for an Excel file, which this is not")
        return read_lines(path, encoding)
    quoting = _quoting(path, encoding)
    for name in [label] if label else LABELS:
        try:
            frame = read_frame(path, [name], encoding, sheet, quoting)
        except UnknownNameError as error:
            if label or error.what != "column":
                raise
            continue
        if "separator" in frame.attrs and quoting == csv.QUOTE_MINIMAL:
            _check_quotes(path, encoding, frame, find_column(name, frame.columns))
        return frame
    raise InputError("no column is called label: give it a header, and name the column as `label`")


def read_lines(path: Path, encoding: str = "utf-8-sig", keys: Sequence[str] = ()) -> pd.DataFrame:
    """A JSON object per line, indexed by line number. With `keys`, the others are dropped."""
    if not path.is_file():
        raise InputError("there is no such file")
    within_limits(size=path.stat().st_size)
    rows, number = {}, 0
    try:
        with path.open(encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    row = json.loads(line)
                    rows[number] = {k: v for k, v in row.items() if not keys or k in keys}
    except UnicodeError:
        raise InputError("it is not UTF-8 text: save it as UTF-8, or set `encoding`") from None
    except (ValueError, AttributeError, RecursionError):
        raise InputError(f"line {number} is no JSON object, and each line must be one") from None
    except (OSError, LookupError) as error:
        raise InputError(f"it can't be read: {error}") from None
    if not rows:
        raise InputError("it is empty")
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)


def _check_quotes(path: Path, encoding: str, frame: pd.DataFrame, label: str) -> None:
    """Refuse a cell that a stray quote opened, and that swallowed the rows up to the next quote.

    Either text follows its closing quote, or its first line break comes where a row's would.
    """
    separator = re.escape(frame.attrs["separator"])
    labels = "|".join(re.escape(each) for each in {*frame[label].str.strip()} if "\n" not in each)
    place, after = (at := list(frame.columns).index(label)), len(frame.columns) - 1 - at
    cell = rf"[^\n{separator}]*"
    ending = rf"{separator} *(?:{labels}) *(?:{separator}{cell}){{{after}}}\n"
    beginning = rf"\n(?:{cell}{separator}){{{place}}} *(?:{labels}) *{separator}"
    row_break = re.compile(f"{ending}|{beginning}", re.IGNORECASE)
    content = path.read_text(encoding)
    for found in re.finditer(rf'(?:^|{separator}) *"((?:[^"]+|"")*)"?( *)', content, re.MULTILINE):
        closed = re.match(rf"{separator}|\n|$", content[found.end() : found.end() + 1])
        if "\n" in found[1] and (not closed or row_break.search(found[1])):
            line = 1 + content.count("\n", 0, found.start(1))
            raise InputError(
                f"a quote on line {line} opens a cell that runs over the next rows: put that "
                'whole text in quotes and double each " in it, or save the file as JSON Lines'
            )


def _quoting(path: Path, encoding: str) -> int:
    """A spreadsheet quotes cells in a TSV file, while in GLUE's and the like a quote is text."""
    if path.suffix.lower() not in (".tsv", ".txt"):
        return csv.QUOTE_MINIMAL
    try:
        within_limits(size=path.stat().st_size)
        with path.open(encoding=encoding, newline="") as file:
            if "\t" not in file.read(2**16):
                return csv.QUOTE_MINIMAL
            file.seek(0)
            # A stray quote that a later one closes swallows the tabs of the rows between them.
            rows = csv.reader(file, delimiter="\t", strict=True)
            merged = any("\t" in cell and "\n" in cell for row in rows for cell in row)
    except csv.Error:
        return csv.QUOTE_NONE
    except (OSError, UnicodeError, LookupError):  # which reading the table reports
        return csv.QUOTE_MINIMAL
    return csv.QUOTE_NONE if merged else csv.QUOTE_MINIMAL
