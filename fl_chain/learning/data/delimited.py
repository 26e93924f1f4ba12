"""Splits CSV text into columns, with any usual separator, and with titles or remarks around the
rows. pyarrow parses; this module finds the header, and sees that no row is lost or added."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fl_chain.errors import InputError
from fl_chain.learning.data.numbers import truths
from fl_chain.learning.data.sheet import Sheet, check_distinct
from fl_chain.learning.data.splits import Indices
from fl_chain.learning.data.texts import key_of

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 100
_NUMBER = re.compile(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?", re.IGNORECASE)


def read_delimited(
    file: str, text: str, wanted: Collection[str], columns: Sequence[str], notes: list[str]
) -> Sheet:
    """Reads the text of `file`. Its header is the line that names the `wanted` columns, unless it
    has none and `columns` names them. What is skipped is reported in `notes`."""
    top = [line[0] for line in islice(re.finditer(".*\n|.+", text), _LINES_ABOVE_HEADER)]
    if columns:
        header, above = list(columns), 0
        separator = max(
            _SEPARATORS, key=lambda s: sum(len(_cells(t, s)) == len(header) for t in top)
        )
    else:
        separator, header, start, above = _find_header(file, top, set(map(key_of, wanted)))
        if titles := [line for line in top[:start] if line.strip(f'{separator}" \n')]:
            notes.append(f"{file}: skipped {len(titles)} rows above the header, row {start + 1}")
    if not any(header):
        return Sheet(file, {}, np.arange(0))
    check_distinct(file, header)
    body = text[sum(map(len, top[:above])) :]
    table, lines = _parse(file, body, separator, header, above, notes)
    cells = dict(zip(header, (column.combine_chunks() for column in table.columns), strict=True))
    for place, column in enumerate(table.columns):
        if not header[place] and column.null_count < len(column):
            notes.append(f"{file}: left out column {place + 1}, which has no name")
    cells.pop("", None)
    sheet = Sheet(file, cells, lines, "." if separator == "," else None, has_remarks=True)
    return _without_headers(sheet)


def _cells(line: str, separator: str) -> list[str]:
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _find_header(file: str, top: list[str], wanted: set[str]) -> tuple[str, list[str], int, int]:
    """Finds the separator, the header, and the counts of lines before its start and its end.

    The header is the row that names most of the `wanted` columns; of those the widest, so that a
    title of one cell loses; and of those the first.
    """
    candidates = [((0, 0, -len(top)), ",", list[str](), 0, 0)]
    for separator in _SEPARATORS:
        reader, start = csv.reader(top, delimiter=separator, skipinitialspace=True), 0
        for row in reader:
            keys = set(map(key_of, row)) - {""}
            words = sum(any(map(str.isalpha, key)) for key in keys)
            named = len(keys & wanted) if len(keys) > 1 else 0
            rank = (named, len(keys) if named else words, -start)
            candidates.append((rank, separator, row, start, reader.line_num))
            start = reader.line_num
    _, separator, row, start, end = max(candidates, key=lambda candidate: candidate[0])
    header = [name.strip() for name in row]
    numbers = [name for name in header if _NUMBER.fullmatch(name)]
    # Columns may be named by years, or counted as pandas does.
    counts = all(map(str.isdecimal, numbers)) and set(np.diff(list(map(int, numbers)))) == {1}
    if numbers and not counts and not wanted & set(map(key_of, set(header) - set(numbers))):
        raise InputError(
            f"{file} seems to have no header, as row {start + 1} is {top[start].strip()[:60]!r}: "
            "add one, or name its columns in data.columns. If that is its header, check data.label"
        )
    return separator, header, start, end


def _parse(
    file: str, body: str, separator: str, header: list[str], above: int, notes: list[str]
) -> tuple[pa.Table, Indices]:
    """Parses the text below the header. Returns its rows, and each one's line in the file."""
    width, names = len(header), list(map(str, range(len(header))))
    needed = 1 + max(place for place, name in enumerate(header) if name)
    uneven: dict[int, list[str]] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven[row.number - 1] = _cells(row.text, separator)
        return "skip" if fits(uneven[row.number - 1]) else "error"

    def fits(row: list[str]) -> bool:
        is_remark = sum(map(bool, row)) <= (needed > 2)
        return is_remark or (len(row) >= needed and not any(row[needed:]))

    if f"{separator} " in body and ' "' in body:  # pyarrow sees no quote after a space
        mark = re.escape(separator)
        body = re.sub(rf'{mark} +(?="(?!"[^{mark}\n]))', separator, body)
    body += "" if body.endswith("\n") else "\n"
    lines = np.arange(body.count("\n")) + above + 1
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(body.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        lines = _first_lines(file, body, separator, needed, above) if '"' in body else lines
        for place, row in uneven.items():
            if not fits(row):
                raise InputError(
                    f"row {lines[place]} of {file} has {len(row)} cells, but its header has "
                    f"{needed}: is a cell missing, or a {separator!r} or a quote astray?"
                ) from None
        raise
    if len(table) + len(uneven) != len(lines):
        lines = _first_lines(file, body, separator, needed, above)
    if remarks := [place for place, row in uneven.items() if len(row) < needed and any(row)]:
        notes.append(
            f"{file}: skipped {len(remarks)} rows of one cell, first row {lines[remarks[0]]}"
        )
    even = np.delete(lines, list(uneven))
    # Some rows only have more or fewer separators at their end than the header.
    if whole := {place: row for place, row in uneven.items() if len(row) >= needed}:
        padded = (row[:needed] + [""] * (width - needed) for row in whole.values())
        rest = [
            pa.array([cell or None for cell in c], pa.string()) for c in zip(*padded, strict=True)
        ]
        both = np.concatenate([even, lines[list(whole)]])
        return pa.concat_tables([table, pa.table(rest, names)]).take(both.argsort()), np.sort(both)
    return table, even


def _first_lines(file: str, body: str, separator: str, width: int, above: int) -> Indices:
    """Finds each row's first line where cells span lines. Refuses a quote that swallows rows."""
    lines, starts = list(io.StringIO(body)), [0]
    reader = csv.reader(lines, delimiter=separator, strict=True)
    try:
        for _ in reader:
            own = [line for line in lines[starts[-1] : reader.line_num] if line.strip()]
            if len(own) > 1 and all(line.count(separator) >= width - 1 for line in own):
                raise csv.Error
            starts.append(reader.line_num)
    except csv.Error:
        raise InputError(
            f"row {starts[-1] + above + 1} of {file} has a stray quote, which would swallow what "
            'follows: remove it, or put the cell in quotes and write this one as ""'
        ) from None
    return np.array(starts[:-1]) + above + 1


def _without_headers(sheet: Sheet) -> Sheet:
    """Drops empty rows, and the headers of files that were joined to the first."""
    names = _squeezed(pa.array(list(sheet.cells)))
    headers = empty = np.arange(len(sheet.lines))
    for cells in sheet.cells.values():
        headers = headers[truths(pc.is_in(_squeezed(cells.take(headers)), names))]
        empty = empty[~truths(pc.not_equal(pc.utf8_trim_whitespace(cells.take(empty)), ""))]
    for name, cells in zip(names, sheet.cells.values(), strict=True):
        if len(other := headers[truths(pc.not_equal(_squeezed(cells.take(headers)), name))]):
            raise InputError(
                f"row {sheet.lines[other[0]]} of {sheet.file} is a header with the columns in "
                "another order: give the joined files one by one"
            )
    if not len(headers) + len(empty):
        return sheet
    kept = np.delete(np.arange(len(sheet.lines)), np.concatenate([headers, empty]))
    cells = {name: cells.take(kept) for name, cells in sheet.cells.items()}
    return Sheet(sheet.file, cells, sheet.lines[kept], sheet.usual_mark, has_remarks=True)


def _squeezed(names: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.replace_substring_regex(names, r"[\s_]", ""))
