"""Reads a user's file or folder of examples as it is, before any schema applies."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.learning.data.arrays import read_npz, read_npz_inputs
from fl_chain.learning.data.idx import is_idx_folder, other_files, read_idx
from fl_chain.learning.data.images import (
    SUFFIXES,
    list_images,
    list_unlabelled,
    note_unused,
    visible,
)
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.splits import Indices
from fl_chain.learning.data.table import Table
from fl_chain.learning.data.table_files import TABLE_SUFFIXES, read_table
from fl_chain.learning.data.texts import DASHES
from fl_chain.learning.data.totals import find_totals


@dataclass(frozen=True)
class Source:
    """The examples of one file or folder.

    `inputs` is either a table, which holds its own labels, or an array of numbers or of images'
    paths, whose labels are in `labels`. `rows` says which of the file's examples a selection holds.
    """

    name: str
    inputs: Table | NDArray[Any]
    labels: NDArray[Any] | None = None
    rows: Indices | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Indices) -> "Source":
        labels = None if self.labels is None else self.labels[rows]
        own = rows if self.rows is None else self.rows[rows]
        return Source(self.name, self.inputs[rows], labels, own)

    def ids(self) -> tuple[str, list[str]]:
        """Returns what tells the examples apart, as a column's name and a text for each: a table's
        id column or else each row's line, an image's path within the folder, or an index."""
        if isinstance(self.inputs, Table):
            return self.inputs.ids()
        if self.kind == "images":
            root = Path(self.name) if Path(self.name).is_dir() else Path(self.name).parent
            return "file", [path.relative_to(root).as_posix() for path in self.inputs]
        return "index", list(map(str, range(len(self)) if self.rows is None else self.rows))

    @property
    def kind(self) -> str:
        if isinstance(self.inputs, Table):
            return "table"
        return "images" if self.inputs.dtype == object else "arrays"


def read_source(
    path: Path,
    label: str | None,
    names: Collection[str],
    options: ReadOptions,
    notes: list[str],
    classes: Collection[str] | None = None,
) -> tuple[Source, Source | None]:
    """Reads the examples at `path`, and its test set if it has its own.

    For a table, `label` and `names` are the columns to expect, and rows without a label are
    skipped. What is skipped is reported in `notes`. Labels in `classes` are never taken for gaps.
    """
    name, suffix = str(path), path.suffix.lower()
    if path.is_dir() and is_idx_folder(path):
        note_unused(path, other_files(visible(path)), notes)
        return Source(name, *read_idx(path, "train")), Source(name, *read_idx(path, "t10k"))
    if path.is_dir():
        parts = {entry.name.lower(): entry for entry in visible(path) if entry.is_dir()}
        tests = [parts[part] for part in ("test", "val", "valid", "validation") if part in parts]
        if "train" in parts:
            note_unused(
                path, [e for e in visible(path) if e not in (parts["train"], *tests[:1])], notes
            )
        train = Source(name, *list_images(parts.get("train", path), notes))
        has_test = "train" in parts and tests
        return train, Source(name, *list_images(tests[0], notes)) if has_test else None
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if suffix == ".npz":
        examples, test = read_npz(path, notes)
        return Source(name, *examples), test and Source(name, *test)
    if not path.name.lower().endswith(TABLE_SUFFIXES):
        raise InputError(f"cannot read {path}: save it as .csv, .xlsx, .parquet or .npz")

    table = read_table(path, [*names, *filter(None, [label])], options, notes)
    table = _without(table, np.isin(table.rows, find_totals(table.sheet)), "of totals", notes)
    if not len(table):
        notes.append(f"{path} has no rows")
    elif label:
        table = _labelled(table, label, classes, notes)
    return Source(name, table), None


def _labelled(table: Table, label: str, classes: Collection[str] | None, notes: list[str]) -> Table:
    """Keeps the rows that are examples: those with a label, and with more than a label."""
    if label in table and classes:
        table.sheet.declare(label, classes)
    labelled = table.filled(label)
    gaps = table[np.flatnonzero(~labelled)]
    spellings = gaps.spellings(label)
    dashes = [row for text, row in spellings.items() if text in DASHES]
    if dashes and classes is None and 2 * table.count_numbers(label) <= labelled.sum():
        raise InputError(
            f"{gaps.describe(label, dashes[0])}, which may be a class or a gap: list the column in "
            "data.categorical if it is a class, or else empty those cells"
        )
    written = f" ({', '.join(map(repr, spellings))} counts as none)" if spellings else ""
    table = _without(table, ~labelled, f"with no label{written}", notes)
    return _without(table, table.sheet.remarks()[table.rows], "of one cell", notes)


def _without(table: Table, skipped: NDArray[np.bool_], why: str, notes: list[str]) -> Table:
    if not skipped.any():
        return table
    first = table.sheet.lines[table.rows[skipped.argmax()]]
    notes.append(f"{table.sheet.file}: skipped {skipped.sum()} rows {why}, first row {first}")
    return table[np.flatnonzero(~skipped)]


def read_unlabelled(
    path: Path, names: Collection[str], options: ReadOptions, notes: list[str]
) -> Source:
    """Reads examples to predict for: every row of a table with the columns `names`, the inputs of
    an `.npz`, every image under a folder, or one image. Labels, if there are any, are not read."""
    name, suffix = str(path), path.suffix.lower()
    if path.is_dir() and is_idx_folder(path):
        notes.append(f"{path}: read the t10k images alone")
        return Source(name, read_idx(path, "t10k")[0])
    if path.is_dir() or (path.is_file() and suffix in SUFFIXES):
        return Source(name, list_unlabelled(path, notes))
    if path.is_file() and suffix == ".npz":
        return Source(name, read_npz_inputs(path, notes))
    source = read_source(path, None, names, options, notes)[0]
    if isinstance(table := source.inputs, Table) and len(table) and len(table.names) > 2:
        first = table[np.arange(1)]  # a row of units, such as "-"
        if not any(first.filled(column)[0] for column in table.names):
            return Source(name, _without(table, np.arange(len(table)) == 0, "with no value", notes))
    return source
