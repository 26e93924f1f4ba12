"""Holds a table in memory, and gives each of its columns as numbers or as text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.learning.data import numbers
from fl_chain.learning.data.sheet import Sheet as Sheet
from fl_chain.learning.data.splits import Indices
from fl_chain.learning.data.texts import Texts, as_text, key_of, names_an_id, nearest
from fl_chain.protocol.encoding import Floats

Item = TypeVar("Item")
Result = TypeVar("Result")

_ERRORS_SHOWN = 20


def for_each_column(columns: Iterable[Item], read: Callable[[Item], Result]) -> list[Result]:
    """Reads each of the columns, and raises one error for all that cannot be used."""
    results, errors = [], []
    for column in columns:
        try:
            results.append(read(column))
        except InputError as error:
            errors.append(str(error))
    if len(errors) > 1:
        more = [f"and {len(errors) - _ERRORS_SHOWN} more"] * (len(errors) > _ERRORS_SHOWN)
        lines = [f"{len(errors)} columns cannot be used:", *errors[:_ERRORS_SHOWN], *more]
        raise InputError("\n  ".join(lines))
    if errors:
        raise InputError(errors[0])
    return results


@dataclass(frozen=True)
class Table:
    """A selection of a sheet's rows. Methods take a column's name in any spelling that `key_of`
    matches."""

    sheet: Sheet
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Indices) -> "Table":
        return replace(self, rows=self.rows[rows])

    def __contains__(self, name: str) -> bool:
        return key_of(name) in self.sheet.written

    @property
    def names(self) -> list[str]:
        return list(self.sheet.cells)

    def filled(self, name: str) -> NDArray[np.bool_]:
        """Tells, for each row, whether it has a value in this column."""
        return numbers.truths(self._cells(name).is_valid())[self.rows]

    def count_numbers(self, name: str) -> int:
        """Counts the cells that are numbers, or else would pass for such, as 120 80 would."""
        found = np.isfinite(self.sheet.numbers(self._key(name))[self.rows])
        others = self._cells(name).take(self.rows[~found])
        return int(found.sum() + numbers.spaced_digits(as_text(others)).sum())

    def numbers(self, name: str) -> Floats:
        """Returns a column as numbers, with NaN where a value is missing. Any other cell that is
        not a finite number raises `InputError`."""
        values = self.sheet.numbers(self._key(name))[self.rows]
        others = np.flatnonzero(np.isnan(values) & self.filled(name))
        words = pc.utf8_lower(as_text(self._cells(name).take(self.rows[others])))
        if len(wrong := others[numbers.truths(pc.not_equal(words, "none"))]):
            raise InputError(
                f"{self.describe(name, wrong[0])}, which is not a finite number: mend it, or list "
                "the column in data.categorical or data.ignore"
            )
        check_units([self], name)
        return values

    def texts(self, name: str) -> Texts:
        return self.sheet.texts(self._key(name)).take(self.rows)

    def spellings(self, name: str) -> dict[str, int]:
        """Returns each text that is written in a column, with the first row that has it."""
        cells = as_text(self.sheet.written[self._key(name)].take(self.rows))
        texts = cells.unique()
        rows = pc.index_in(texts, cells).to_pylist()
        return {text: row for text, row in zip(texts.to_pylist(), rows, strict=True) if text}

    def units(self, name: str) -> dict[str, int]:
        """Finds the signs, such as % or $, that a column's numbers have, and a row with each. The
        sign of a plain number other than 0 is empty."""
        key = self._key(name)
        found = numbers.units(self.sheet.columns[key], self.rows)
        plain = (np.abs(self.sheet.numbers(key)) > 0)[self.rows]
        for rows in found.values():
            plain &= ~rows
        return {
            unit: int(rows.argmax()) for unit, rows in {**found, "": plain}.items() if rows.any()
        }

    def ids(self) -> tuple[str, list[str]]:
        """Returns the name and the exact text of the id column, or else each row's line."""
        names = filter(names_an_id, self.names)
        columns = {name: self.sheet.written[key_of(name)].cast("string") for name in names}
        counts = {name: len(cells.unique()) for name, cells in columns.items()}
        name = max(counts, key=counts.__getitem__, default=None)
        if name and 2 * counts[name] > len(self.sheet.lines):
            return name, columns[name].take(self.rows).fill_null("").to_pylist()
        return "row", self.sheet.lines[self.rows].astype(str).tolist()

    def describe(self, name: str, row: int | np.integer) -> str:
        """Says where a cell is and what it holds, for a message."""
        value = self.sheet.written[self._key(name)][self.rows[row]].as_py()
        line = self.sheet.lines[self.rows[row]]
        return f"row {line} of {self.sheet.file} has {str(value)[:40]!r} in the column {name!r}"

    def _cells(self, name: str) -> pa.Array:
        return self.sheet.columns[self._key(name)]

    def _key(self, name: str) -> str:
        if name not in self:
            hint = f": the nearest is {nearest(name, self.names)!r}" if self.names else ""
            raise InputError(f"{self.sheet.file} has no column {name!r}{hint}")
        return key_of(name)


def check_units(tables: Sequence[Table], name: str) -> None:
    """Refuses a column that mixes currencies, or percentages with other numbers."""
    units = {unit: (table, row) for table in tables for unit, row in table.units(name).items()}
    if "%" not in units:
        units.pop("", None)
    if len(units) > 1:
        first, second, *_ = (table.describe(name, row) for table, row in units.values())
        raise InputError(f"{first}, but {second}: write the whole column in one unit")
