"""Writes predictions as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import WriteOptions, write_csv

from fl_chain.errors import InputError

# Those of a run's own files, and of tables that a CSV would only pass for.
_OTHER_SUFFIX = re.compile(r"\.(safetensors|jsonl?|npz|parquet|pq|xlsx?|tsv|gz)", re.IGNORECASE)
_OUR_COLUMN = re.compile(r"prediction(_\d+)?|probability_.*", re.DOTALL)
_LONGEST_HEADER = 2**22


def csv_of(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """Yields the header and then each batch's lines, in UTF-8. No spreadsheet will run a cell."""
    for place, batch in enumerate(batches):
        if place == 0:
            yield _lines([pa.array([name]) for name in batch.column_names])
        yield _lines(batch.columns)


def check_out(out: Path, examples: Path) -> None:
    """Refuses a file to write to unless it is new, empty, or holds earlier predictions."""
    if _OTHER_SUFFIX.fullmatch(out.suffix):
        raise InputError(f"the predictions are a CSV, so --out cannot end in {out.suffix}")
    if not out.parent.is_dir():
        raise InputError(f"there is no folder {out.parent} to save the predictions in")
    if not out.exists():
        return
    if examples.exists() and out.samefile(examples):
        raise InputError(f"{out} is the input: choose another --out")
    if not (out.is_file() and _holds_only_predictions(out)):
        raise InputError(f"{out} exists, and is no file of predictions: choose another --out")


def _holds_only_predictions(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        header = file.readline(_LONGEST_HEADER)
    try:
        names = next(csv.reader([header]))[1:]
    except csv.Error:
        return False
    is_ours = bool(names) and all(map(_OUR_COLUMN.fullmatch, names))
    return is_ours or not (header or path.name.startswith("."))  # a lock is empty too


def _lines(columns: list[pa.Array]) -> bytes:
    columns = [_inert(column) if column.type == pa.string() else column for column in columns]
    # Arrow quotes either all text or none.
    texts = (column for column in columns if column.type == pa.string())
    is_plain = not any(pc.match_substring_regex(text, '[",;\t\r\n]').true_count for text in texts)
    options = WriteOptions(include_header=False, quoting_style="none" if is_plain else "needed")
    write_csv(pa.record_batch(columns, [""] * len(columns)), lines := io.BytesIO(), options)
    return lines.getvalue()


def _inert(texts: pa.Array) -> pa.Array:
    """Puts an apostrophe before text that a spreadsheet would run. A number or a sign is none."""
    is_plain = pc.match_substring_regex(texts, r"^[+-]?(\d+(\.\d+)?)?$")
    return pc.if_else(is_plain, texts, pc.replace_substring_regex(texts, r"^(\s*[=+@-])", r"'\1"))
