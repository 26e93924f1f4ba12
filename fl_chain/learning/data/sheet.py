"""Holds the cells of one file, and works out which are gaps and how its numbers are written."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.learning.data import numbers
from fl_chain.learning.data.splits import Indices
from fl_chain.learning.data.texts import DASHES, GAPS, Texts, as_text, key_of
from fl_chain.protocol.encoding import Floats


@dataclass
class Sheet:
    """All the cells of one file, by column name, with their parsed numbers cached.

    `lines` holds each row's line in the file, for messages. `mark` is the decimal mark that the
    user has set, and `usual_mark` the one to assume where the file itself does not show one.
    `has_remarks` says that the file's format lets people write between the rows.
    """

    file: str
    cells: Mapping[str, pa.Array]
    lines: Indices
    usual_mark: str | None = "."
    mark: str | None = None
    has_remarks: bool = False
    _numbers: dict[str, Floats] = field(default_factory=dict)
    _texts: dict[str, Texts] = field(default_factory=dict)

    @cached_property
    def written(self) -> dict[str, pa.Array]:
        """The columns by `key_of` their names, as numbers or as text."""
        return {key_of(name): _plain(cells) for name, cells in self.cells.items()}

    @cached_property
    def columns(self) -> dict[str, pa.Array]:
        """The same, trimmed, and with None for every missing value."""
        return {key: _cleaned(cells) for key, cells in self.written.items()}

    def declare(self, name: str, values: Collection[str]) -> None:
        """Says that these are values of a column, even those that look like gaps."""
        self.columns[key_of(name)] = _cleaned(self.written[key_of(name)], values)
        self._texts.pop(key_of(name), None)

    def remarks(self) -> NDArray[np.bool_]:
        """Tells which rows have one cell alone, in a table of three columns or more."""
        found = np.zeros(len(self.lines), bool)
        if self.has_remarks and len(self.cells) > 2:
            rows, filled = np.arange(len(found)), np.zeros(len(found), int)
            for cells in self.cells.values():
                filled = filled + numbers.truths(pc.not_equal(as_text(cells.take(rows)), ""))
                rows, filled = rows[filled < 2], filled[filled < 2]
            found[rows] = True
        return found

    def texts(self, key: str) -> Texts:
        if key not in self._texts:
            self._texts[key] = Texts.of(
                self.written[key], numbers.truths(self.columns[key].is_valid())
            )
        return self._texts[key]

    def numbers(self, key: str) -> Floats:
        """Parses a column as numbers, with NaN for any cell that is not a finite one."""
        if key not in self._numbers:
            cells = self.columns[key]
            if pa.types.is_string(cells.type):
                self._numbers[key] = numbers.parse(cells, self._mark_of(key))
            else:
                values = pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
                self._numbers[key] = np.where(np.isfinite(values), values, np.nan)
        return self._numbers[key]

    def _mark_of(self, key: str) -> str:
        """Chooses a column's decimal mark: the user's, else the one that the column shows, else the
        one that the file shows, else the usual one. Raises `InputError` rather than guess a
        value."""
        if self.mark:
            return self.mark
        own, shown = self._marks_shown[key], set().union(*self._marks_shown.values())
        if own == {","} and self.usual_mark in shown:
            raise InputError(
                f"{self.file} has decimal points, but commas in the column {key!r}, as lists do: "
                "write points, or list the column in data.categorical or data.ignore"
            )
        if len(own) == 1 or len(shown) == 1:
            return min(own or shown)
        ambiguous = numbers.first_ambiguous(self.columns[key])
        if ambiguous is None or (self.usual_mark and self.usual_mark in ambiguous):
            return self.usual_mark or ","
        raise InputError(
            f"{self.file} has {ambiguous!r} in the column {key!r}, which may be a decimal or a "
            "thousand: set data.decimal to point or comma"
        )

    @cached_property
    def _marks_shown(self) -> dict[str, set[str]]:
        texts = {key: c for key, c in self.columns.items() if pa.types.is_string(c.type)}
        return {key: numbers.marks_shown(cells) for key, cells in texts.items()}


def check_distinct(file: str, names: Iterable[str]) -> None:
    for key, count in Counter(map(key_of, names)).items():
        if key and count > 1:
            raise InputError(f"{file} has {count} columns named {key!r}: rename or remove one")


def _plain(cells: pa.Array) -> pa.Array:
    """Leaves numbers as they are, and makes text of all else."""
    kind = cells.type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        return cells
    try:
        return pc.cast(cells, pa.string())
    except pa.ArrowException:  # lists, structures or bytes, which the user may well ignore
        return pa.array([None if v is None else str(v) for v in cells.to_pylist()], pa.string())


def _cleaned(cells: pa.Array, values: Collection[str] = ()) -> pa.Array:
    """Trims a column's text, and turns every gap that is not among `values` into None."""
    if not pa.types.is_string(cells.type):
        return (
            pc.if_else(pc.is_nan(cells), None, cells) if pa.types.is_floating(cells.type) else cells
        )
    trimmed, gaps = as_text(cells), {"", *GAPS} - {value.lower() for value in values}
    if pc.index(trimmed, "+").as_py() >= 0:  # then a dash is its opposite
        gaps -= set(DASHES)
    is_gap = pc.is_in(pc.ascii_lower(trimmed), pa.array(gaps))
    return pc.if_else(is_gap, None, trimmed) if is_gap.true_count else trimmed
