"""Reads tables from Parquet, and from CSV as people save it: with any usual separator, and with
titles or remarks around the rows."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa

from fl_chain.errors import InputError
from fl_chain.learning.data.table import Sheet, Table, key_of

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 100
_CELLS_AT_ONCE = 200_000


def read_table(path: Path, wanted: Collection[str], mark: str | None, notes: list[str]) -> Table:
    """Reads a CSV or Parquet file. `wanted` are column names that help to find a CSV's header, and
    `mark` is the user's decimal mark, if any. What is skipped is reported in `notes`."""
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            sheet = _read_parquet(path)
        else:
            with path.open(encoding="utf-8-sig", newline="") as file:
                sheet = _read_csv(path, file, set(map(key_of, wanted)), notes)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (csv.Error, pa.ArrowException) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    sheet.mark = mark
    return Table(sheet, np.arange(len(sheet.lines)))


def _read_parquet(path: Path) -> Sheet:
    from pyarrow import parquet

    # Not read_table: it would rebuild pandas' extension types, which old versions unpickle.
    table = parquet.ParquetFile(path).read()
    _check_distinct(path, table.column_names)
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    cells = {name: table[name].combine_chunks() for name in names}
    return Sheet(str(path), cells, np.arange(table.num_rows) + 1)


def _read_csv(path: Path, file: TextIO, wanted: set[str], notes: list[str]) -> Sheet:
    separator, above = _find_header(list(islice(file, _LINES_ABOVE_HEADER)), wanted)
    file.seek(0)
    reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
    header = [name.strip() for name in next(islice(reader, above, None), [])]
    while header and not header[-1]:
        header.pop()
    _check_distinct(path, header)
    width, lines, remarks = len(header), [], []

    def rows() -> Iterator[list[str]]:
        for row in reader:
            if len(row) != width or row.count("") + row.count(" ") > width - 2:
                filled = sum(bool(cell.strip()) for cell in row)
                if filled == 0 or (filled == 1 and width > 2):
                    remarks.extend([reader.line_num] * filled)
                    continue
                if len(row) < width or "".join(row[width:]).strip():
                    raise InputError(
                        f"row {reader.line_num} of {path} has {len(row)} cells, but its header has "
                        f"{width}: is a cell missing, or a {separator!r} or a quote astray?"
                    )
            if row[0] != header[0] or row[:width] != header:  # joined files repeat the header
                lines.append(reader.line_num)
                yield row

    chunks: list[list[pa.Array]] = [[pa.array([], pa.string())] for _ in header]
    stream = rows()
    while block := list(islice(stream, 1 + _CELLS_AT_ONCE // max(width, 1))):
        for chunk, column in zip(chunks, zip(*block, strict=False), strict=False):
            chunk.append(pa.array(column, pa.string()))
    if remarks:
        notes.append(f"{path}: skipped {len(remarks)} rows of one cell, first row {remarks[0]}")
    if "" in header:
        notes.append(f"{path}: left out column {header.index('') + 1}, which has no name")
    cells = {name: pa.concat_arrays(c) for name, c in zip(header, chunks, strict=True) if name}
    return Sheet(str(path), cells, np.array(lines, np.int64), "." if separator == "," else None)


def _find_header(lines: list[str], wanted: set[str]) -> tuple[str, int]:
    """Finds a CSV's separator, and how many rows lie above its header.

    The header is the row that names most of the `wanted` columns; of those the widest, so that a
    title of one cell loses; and of those the first.
    """
    candidates = []
    for separator in _SEPARATORS:
        for index, row in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True)):
            keys = set(map(key_of, row)) - {""}
            words = sum(any(map(str.isalpha, key)) for key in keys)
            named = len(keys & wanted) if len(keys) > 1 else 0
            candidates.append((named, len(keys) if named else words, -index, separator))
    _, _, index, separator = max(candidates, default=(0, 0, 0, ","), key=lambda c: c[:3])
    return separator, -index


def _check_distinct(path: Path, names: list[str]) -> None:
    for key, count in Counter(map(key_of, names)).items():
        if key and count > 1:
            raise InputError(f"{path} has {count} columns named {key!r}: rename or remove one")
