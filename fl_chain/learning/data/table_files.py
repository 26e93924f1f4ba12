"""Opens a table's file: Parquet, an Excel workbook, or text that may be compressed."""

import csv
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, CellError

from fl_chain.errors import InputError
from fl_chain.learning.data.delimited import read_delimited
from fl_chain.learning.data.memory import check_fits
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.sheet import Sheet, check_distinct
from fl_chain.learning.data.table import Table
from fl_chain.learning.data.texts import key_of

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq", ".xlsx", ".csv.gz", ".tsv.gz")
# Reading takes about this much memory for each byte of text, and for each cell of Parquet.
_PER_BYTE, _PER_CELL = 5, 20


def read_table(
    path: Path, wanted: Collection[str], options: ReadOptions, notes: list[str]
) -> Table:
    """Reads a table. `wanted` are column names that help to find its header. What is skipped is
    reported in `notes`."""
    suffix = path.suffix.lower()
    try:
        if suffix in (".parquet", ".pq"):
            sheet = _read_parquet(path)
        else:
            text = _sheet_as_text(path, options) if suffix == ".xlsx" else _text(path, options)
            sheet = read_delimited(str(path), text, wanted, options.columns, notes)
    except (OSError, EOFError, zlib.error, csv.Error, pa.ArrowException, CalamineError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    sheet.mark = options.decimal
    return Table(sheet, np.arange(len(sheet.lines)))


def _text(path: Path, options: ReadOptions) -> str:
    check_fits(path.stat().st_size * _PER_BYTE, path)
    encoding, parts = options.encoding or "UTF-8", list[str]()
    remedy = (
        "set data.encoding, to windows-1252 for Excel's CSV in western Europe and the Americas or "
        "to utf-16 for its Unicode Text; or save the file as CSV UTF-8"
    )
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            while part := file.read(2**24):  # only unpacking shows a packed file's size
                check_fits(len(parts) * 2**24 * _PER_BYTE, path)
                if "\0" in part:
                    raise InputError(f"{path} has NUL characters: remove them, or {remedy}")
                parts.append(part.replace("\ufeff", ""))  # each of joined files has its own
    except UnicodeError:
        raise InputError(f"{path} is not {encoding} text: {remedy}") from None
    return "".join(parts)


def _sheet_as_text(path: Path, options: ReadOptions) -> str:
    """Writes a workbook's sheet as text with tabs, a line for each row."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is no workbook, or has a password: save it as a plain .xlsx")
    with zipfile.ZipFile(path) as archive:
        check_fits(2 * sum(member.file_size for member in archive.infolist()), path)
    with CalamineWorkbook.from_path(path) as book:
        names = [n for n in book.sheet_names if key_of(options.sheet or n) == key_of(n)]
        found = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        sheets = [sheet for sheet in found if sheet.height]
        if len(sheets) > 1 or not names:
            raise InputError(
                f"set data.sheet to the sheet of {path} to read: {', '.join(book.sheet_names)}"
            )
    rows = sheets[0].to_python(skip_empty_area=False, preserve_errors=True) if sheets else []
    text, mark = io.StringIO(), options.decimal or "."
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerows([_cell_as_text(cell, mark) for cell in row] for row in rows)
    return text.getvalue()


def _cell_as_text(cell: object, mark: str) -> str:
    if not isinstance(cell, float):
        return re.sub("[\r\n\t]", " ", cell.value if isinstance(cell, CellError) else str(cell))
    text = repr(cell).removesuffix(".0")
    # A fourth decimal shows that 1.234 is no thousand.
    return (f"{text}0" if text[-4:-3] == "." else text).replace(".", mark)


def _read_parquet(path: Path) -> Sheet:
    from pyarrow import parquet

    # Not read_table: it would rebuild pandas' extension types, which old versions unpickle.
    file = parquet.ParquetFile(path)
    check_fits(file.metadata.num_rows * file.metadata.num_columns * _PER_CELL, path)
    table = file.read()
    check_distinct(str(path), table.column_names)
    names = [name for name in table.column_names if not name.startswith("__index_level_")]
    cells = {name: table[name].combine_chunks() for name in names}
    return Sheet(str(path), cells, np.arange(table.num_rows) + 1)
