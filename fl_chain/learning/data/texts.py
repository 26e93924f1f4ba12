"""Matches the names of columns, categories and classes, however people spell them."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_chain.learning.data.splits import Indices

DASHES = ("-", "--", "–", "—")
# The ways to write that a value is missing, besides an empty cell.
GAPS = ("na", "n/a", "n.a.", "nan", "null", "#n/a", "<na>", "?", ".", *DASHES)
_TRUTHS = dict.fromkeys(("0", "false", "no", "n"), "0") | dict.fromkeys(
    ("1", "true", "yes", "y"), "1"
)
_ID = re.compile(
    r"^(id|uuid|guid|mrn) |(^| )(id|uuid|guid|mrn)$|^(patient|pid|u?subj|subject|"
    r"participant|person|record|case|sample|encounter|customer|user|row|serial)"
    r" ?(id|no|nr|nbr|num|number|code|key)?$"
)


def key_of(name: str) -> str:
    """Normalises the name of a column, a class or a category, so that names match whatever their
    letter case, spacing, underscores and final full stop."""
    return re.sub(r"[\s_]+", " ", normalize("NFKC", name)).strip().rstrip(".").casefold()


def truth_keys(values: Iterable[str]) -> list[str] | None:
    """Returns "0" or "1" for each value, if all of them are ways to write no and yes."""
    keys = [_TRUTHS.get(key_of(value), "") for value in values]
    return keys if all(keys) else None


def names_an_id(name: str) -> bool:
    """Whether a column's name says that it identifies rows, as record_id and PassengerId do."""
    return bool(_ID.search(key_of(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", name))))


def nearest(name: str, names: Iterable[str]) -> str:
    """Returns the one of `names` that is most like `name`, to suggest in an error."""
    by_key = {key_of(other): other for other in names}
    return by_key[difflib.get_close_matches(key_of(name), by_key, n=1, cutoff=0)[0]]


@dataclass(frozen=True)
class Texts:
    """A column of text, dictionary-encoded: each row's code is an index into `values`, or −1 if its
    value is missing. `written` also has codes for gaps such as NA, which a schema may declare to be
    values."""

    values: list[str]
    codes: Indices
    written: Indices

    @classmethod
    def of(cls, cells: pa.Array, filled: NDArray[np.bool_] | bool = True) -> "Texts":
        encoded = cells.dictionary_encode()
        # A whole number is the same class with or without its ".0".
        values = pc.replace_substring_regex(as_text(encoded.dictionary), r"^(-?\d+)[.,]0+$", r"\1")
        written = encoded.indices.fill_null(-1).to_numpy().astype(np.int64)
        return cls(values.to_pylist(), np.where(filled, written, -1), written)

    def take(self, rows: Indices) -> "Texts":
        return Texts(self.values, self.codes[rows], self.written[rows])

    def present(self) -> list[str]:
        """Lists the values that occur in these rows."""
        return [self.values[code] for code in np.flatnonzero(np.bincount(self.codes + 1)[1:])]

    def places_in(self, declared: Iterable[str]) -> Indices:
        """Returns the index in `declared` of each row's value; −1 if it is missing or not there."""
        indices = {key_of(value): index for index, value in enumerate(declared)}
        if (truths := truth_keys(indices)) and len(set(truths)) == len(truths):
            indices = {word: truths.index(t) for word, t in _TRUTHS.items() if t in truths}
        places = [indices.get(key_of(value), -1) if value else -1 for value in self.values]
        return np.array([*places, -1])[self.written]


def as_text(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.cast(cells, pa.string()))
