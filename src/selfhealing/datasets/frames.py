"""CSV, Excel and Parquet files as frames of raw cells, indexed by the row numbers users see."""

import csv
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import openpyxl
import pandas as pd
from pyarrow import ArrowException, parquet

from selfhealing._internal.tables.encoding import column_key, find_column
from selfhealing.api.errors import InputError, brief, unknown
from selfhealing.datasets.left_out import left_out

MOST_BYTES = 2 * 2**30
MOST_CELLS = 200_000_000
HEADER_WITHIN = 50
_SEPARATORS = ",;\t|"
_DAMAGE = (OSError, ValueError, KeyError, csv.Error, zipfile.BadZipFile, zlib.error, ParseError)


def read_frame(
    path: Path,
    needed: Sequence[str],
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    quoting: int = csv.QUOTE_MINIMAL,
) -> pd.DataFrame:
    """The table in `path`. Its header is the first row that names the `needed` columns."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError("there is no such file")
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".gz"):
        raise InputError(f"{suffix} files can't be read: save the table as .csv or .xlsx")
    if sheet is not None and suffix not in (".xlsx", ".xlsm"):
        raise InputError("`sheet` is for an Excel file, which this is not")
    if encoding != "utf-8-sig" and suffix in (".xlsx", ".xlsm", ".parquet", ".pq"):
        raise InputError("`encoding` is for a text file, which this is not")
    try:
        within_limits(size=path.stat().st_size)
        if suffix in (".parquet", ".pq"):
            return _parquet(path)
        if suffix in (".xlsx", ".xlsm"):
            return _excel(path, needed, sheet)
        return _text(path, needed, encoding, quoting)
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"it is not {encoding.removesuffix('-sig')} text: save it as UTF-8, "
            "or set `encoding`, such as 'cp1252' or 'utf-16'"
        ) from None
    except (*_DAMAGE, LookupError, ArrowException) as error:
        raise InputError(f"it can't be read: {brief(error)}") from None


def within_limits(size: int = 0, cells: int = 0) -> None:
    if size > MOST_BYTES:
        raise InputError(f"it holds {size / 2**30:.1f} GiB unpacked; the limit is 2 GiB")
    if cells > MOST_CELLS:
        raise InputError(f"it has over {MOST_CELLS:,} cells, which is the limit")


def _header(rows: Iterable[Sequence[Any]], needed: Sequence[str]) -> int:
    """The position of the first row with every needed name. The likeliest one explains a miss."""
    named = [[str(cell) for cell in row if cell not in (None, "")] for row in rows]
    wanted = set(map(column_key, needed))
    found = [len(wanted & set(map(column_key, row))) for row in named]
    if not any(named):
        raise InputError("it is empty")
    if len(wanted) not in found:
        likeliest = max(range(len(named)), key=lambda at: (found[at], len(named[at])))
        for name in needed:
            find_column(name, named[likeliest])
    return found.index(len(wanted))


def _text(path: Path, needed: Sequence[str], encoding: str, quoting: Any) -> pd.DataFrame:
    with path.open(encoding=encoding) as file:
        lines = [file.readline(2**20) for _ in range(HEADER_WITHIN)]
        rest = sum(chunk.count("\n") for chunk in iter(lambda: file.read(2**20), ""))
    readings = [
        next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        for line in lines
        for separator in _SEPARATORS
    ]
    position = _header(readings, needed)
    above, separator = divmod(position, len(_SEPARATORS))
    _note_above([bool(line.strip(f" \n{_SEPARATORS}")) for line in lines[:above]])
    within_limits(cells=rest * len(readings[position]))
    with path.open(encoding=encoding) as file:
        list(islice(file, above))
        cells = pd.read_csv(
            file,
            sep=_SEPARATORS[separator],
            names=range(len(readings[position]) + 1),  # one to spare, for a trailing separator
            dtype=str,
            quoting=quoting,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    cells.index += above + 1
    if len(overlong := cells.index[cells.iloc[:, -1].fillna("").str.strip() != ""]):
        raise InputError(f"row {overlong[0]} has more cells than the header: is a quote missing?")
    frame = _headed(cells)
    frame.attrs["separator"] = _SEPARATORS[separator]
    return frame


def _excel(path: Path, needed: Sequence[str], sheet: str | None) -> pd.DataFrame:
    with zipfile.ZipFile(path) as packed:
        within_limits(size=sum(member.file_size for member in packed.infolist()))
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        if sheet is not None and sheet not in book.sheetnames:
            raise unknown("sheet", sheet, book.sheetnames)
        tables, misses = {}, []
        for page in (each for each in book.worksheets if sheet in (None, each.title)):
            page.reset_dimensions()  # the stated size is often wrong
            try:
                top = list(page.iter_rows(max_row=HEADER_WITHIN, values_only=True))
                at = _header(top, needed)
                tables[page.title] = (at + 1, len(top[at]), [any(row) for row in top[:at]])
            except InputError as miss:
                misses.append(miss)
        if len(tables) > 1:
            raise InputError(f"the sheets {', '.join(tables)} all fit: name one as `sheet`")
        if not tables:
            raise misses[0]
        ((title, (first, width, filled)),) = tables.items()
        _note_above(filled)
        rows = book[title].iter_rows(min_row=first, max_col=width, values_only=True)
        cells = pd.DataFrame(list(_counted(rows, width)), dtype=object)
    cells.index += first
    return _headed(cells)


def _note_above(filled: Sequence[bool]) -> None:
    left_out("as rows above the header", [at for at, each in enumerate(filled, 1) if each])


def _counted(rows: Iterable[Sequence[Any]], width: int) -> Iterator[Sequence[Any]]:
    for count, row in enumerate(rows, 1):
        within_limits(cells=count * width)
        yield row


def _parquet(path: Path) -> pd.DataFrame:
    layout = parquet.read_metadata(path)
    size = sum(layout.row_group(each).total_byte_size for each in range(layout.num_row_groups))
    within_limits(size, layout.num_rows * layout.num_columns)
    frame = pd.read_parquet(path)
    frame = frame.reset_index(drop=not any(frame.index.names))
    frame.index += 1
    return frame.rename(columns=str)


def _headed(cells: pd.DataFrame) -> pd.DataFrame:
    """The rows below the first, without blank rows, repeated headers and unnamed columns."""
    cells = cells.where(cells.notna(), "")
    names = pd.Index([str(name).strip() for name in cells.iloc[0]])
    named = (names != "") & ~names.str.fullmatch(r"Unnamed: \d+")
    filled = [at for at, used in enumerate((cells.iloc[1:] != "").any() & ~named, 1) if used]
    left_out("as columns without a name", filled)
    cells = cells.loc[:, named]
    repeated = (cells == cells.iloc[0]).all(axis=1)
    left_out("as rows that repeat the header", list(cells.index[repeated][1:]))
    blank = cells.index
    for column in cells.columns:
        blank = blank[cells.loc[blank, column].astype(str).str.strip() == ""]
    return cells[~repeated].drop(index=blank).set_axis(names[cells.columns], axis=1)
