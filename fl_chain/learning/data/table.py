"""Holds a table in memory, and gives each of its columns as numbers or as text."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.learning.data import numbers
from fl_chain.learning.data.splits import Indices
from fl_chain.protocol.encoding import Floats

_MISSING = ["", "na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "?", "-", "--", "–", "—", "."]


def key_of(name: str) -> str:
    """Normalises the name of a column, a class or a category, so that names match whatever their
    letter case, spacing, underscores and final full stop."""
    return re.sub(r"[\s_]+", " ", normalize("NFKC", name)).strip().rstrip(".").casefold()


def names_an_id(name: str) -> bool:
    """Whether a column's name says that it identifies rows, as record_id and PassengerId do."""
    words = key_of(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", name)).split()
    return bool({*words[:1], *words[-1:]} & {"id", "uuid", "guid", "mrn"})


def nearest(name: str, names: Iterable[str]) -> str:
    """Returns the one of `names` that is most like `name`, to suggest in an error."""
    by_key = {key_of(other): other for other in names}
    return by_key[difflib.get_close_matches(key_of(name), by_key, n=1, cutoff=0)[0]]


@dataclass(frozen=True)
class Texts:
    """A column of text, dictionary-encoded: each row's code is an index into `values`, or −1 if its
    value is missing."""

    values: list[str]
    codes: Indices

    @classmethod
    def of(cls, cells: pa.Array) -> "Texts":
        encoded = pc.cast(cells, pa.string()).dictionary_encode()
        # A whole number is the same class with or without its ".0".
        values = pc.replace_substring_regex(encoded.dictionary, r"^(-?\d+)[.,]0+$", r"\1")
        return cls(values.to_pylist(), encoded.indices.fill_null(-1).to_numpy().astype(np.int64))

    def take(self, rows: Indices) -> "Texts":
        return Texts(self.values, self.codes[rows])

    def present(self) -> list[str]:
        """Lists the values that occur in these rows."""
        return [self.values[code] for code in np.unique(self.codes) if code >= 0]

    def places_in(self, declared: Iterable[str]) -> Indices:
        """Returns the index in `declared` of each row's value; −1 if it is missing or not there."""
        indices = {key_of(value): index for index, value in enumerate(declared)}
        return np.array([*(indices.get(key_of(v), -1) for v in self.values), -1])[self.codes]


@dataclass
class Sheet:
    """All the cells of one file, by column name, with their parsed numbers cached.

    `lines` holds each row's line in the file, for messages. `mark` is the decimal mark that the
    user has set, and `usual_mark` the one to assume where the file itself does not show one.
    """

    file: str
    cells: Mapping[str, pa.Array]
    lines: Indices
    usual_mark: str | None = "."
    mark: str | None = None
    _numbers: dict[str, Floats] = field(default_factory=dict)

    @cached_property
    def columns(self) -> dict[str, pa.Array]:
        """The columns by `key_of` their names, trimmed, and with None for every missing value."""
        return {key_of(name): _cleaned(cells) for name, cells in self.cells.items()}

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
        if len(own := numbers.marks_shown(self.columns[key])) == 1:
            return own.pop()
        if len(self._marks_shown) == 1:
            return next(iter(self._marks_shown))
        ambiguous = numbers.first_ambiguous(self.columns[key])
        if ambiguous is None or (self.usual_mark and self.usual_mark in ambiguous):
            return self.usual_mark or ","
        raise InputError(
            f"{self.file} has {ambiguous!r} in the column {key!r}, which may be a decimal or a "
            "thousand: set data.decimal to point or comma"
        )

    @cached_property
    def _marks_shown(self) -> set[str]:
        texts = [cells for cells in self.columns.values() if pa.types.is_string(cells.type)]
        return set().union(*map(numbers.marks_shown, texts))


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
        return key_of(name) in self.sheet.columns

    @property
    def names(self) -> list[str]:
        return list(self.sheet.cells)

    def filled(self, name: str) -> NDArray[np.bool_]:
        """Tells, for each row, whether it has a value in this column."""
        return np.asarray(self._cells(name).is_valid().to_numpy(zero_copy_only=False)[self.rows])

    def count_numbers(self, name: str) -> int:
        return int(np.isfinite(self.sheet.numbers(self._key(name))[self.rows]).sum())

    def numbers(self, name: str) -> Floats:
        """Returns a column as numbers, with NaN where a value is missing. Any other cell that is
        not a finite number raises `InputError`."""
        values = self.sheet.numbers(self._key(name))[self.rows]
        for row in np.flatnonzero(np.isnan(values) & self.filled(name)):
            if str(self._cells(name)[self.rows[row]].as_py()).lower() != "none":
                raise InputError(
                    f"{self.describe(name, row)}, which is not a finite number: mend it, or list "
                    "the column in data.categorical or data.ignore"
                )
        return values

    def texts(self, name: str) -> Texts:
        return Texts.of(self._cells(name)).take(self.rows)

    def ids(self) -> tuple[str, list[str]]:
        """Returns the name and the exact text of the id column, or else each row's line."""
        columns = {
            n: pc.cast(c, pa.string()) for n, c in self.sheet.cells.items() if names_an_id(n)
        }
        counts = {name: len(cells.unique()) for name, cells in columns.items()}
        name = max(counts, key=counts.__getitem__, default=None)
        if name and 2 * counts[name] > len(self.sheet.lines):
            return name, columns[name].take(self.rows).fill_null("").to_pylist()
        return "row", self.sheet.lines[self.rows].astype(str).tolist()

    def describe(self, name: str, row: int | np.integer) -> str:
        """Says where a cell is and what it holds, for a message."""
        value, line = self._cells(name)[self.rows[row]].as_py(), self.sheet.lines[self.rows[row]]
        return f"row {line} of {self.sheet.file} has {str(value)[:40]!r} in the column {name!r}"

    def _cells(self, name: str) -> pa.Array:
        return self.sheet.columns[self._key(name)]

    def _key(self, name: str) -> str:
        if name not in self:
            hint = f": the nearest is {nearest(name, self.names)!r}" if self.names else ""
            raise InputError(f"{self.sheet.file} has no column {name!r}{hint}")
        return key_of(name)


def _cleaned(cells: pa.Array) -> pa.Array:
    """Trims a column's text, and turns every way to write a missing value into None."""
    kind = cells.type
    if pa.types.is_floating(kind):
        return pc.if_else(pc.is_nan(cells), None, cells)
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        return cells
    try:
        trimmed = pc.utf8_trim_whitespace(pc.cast(cells, pa.string()))
    except pa.ArrowException:  # lists, structures or bytes, which the user may well ignore
        trimmed = pa.array([None if v is None else str(v) for v in cells.to_pylist()], pa.string())
    return pc.if_else(pc.is_in(pc.ascii_lower(trimmed), pa.array(_MISSING)), None, trimmed)
