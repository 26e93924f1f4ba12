"""Parses numbers as spreadsheets write them: 1,234.5 or 1.234,5, with spaces, currency signs and
per cent signs."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fl_chain.protocol.encoding import Floats

# Maps each decimal mark to the thousands separator that goes with it.
_GROUPING = {".": ",", ",": "."}
_SPACE = r"[\s\x{a0}\x{2009}\x{202f}]"
_UNITS = "%$€£¥"
# A unit stands before the digits or after them.
_UNIT = rf"^([(+-]?){_SPACE}*[{_UNITS}]{_SPACE}*|{_SPACE}*[{_UNITS}]([)-]?)$"
# Spaces and apostrophes group thousands under either mark.
_GROUP = rf"(?:{_SPACE}|['’])"
# A number such as 1,234, whose mark may be a decimal mark or a thousands separator.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_SAMPLE = 1000


def parse(cells: pa.Array, mark: str) -> Floats:
    """Parses text cells as numbers with the decimal `mark`. A cell that is no finite number is
    NaN."""
    try:
        _cast(cells[:_SAMPLE], mark)  # a cast that fails is slow for each cell
        values = _cast(cells, mark)
    except pa.ArrowInvalid:
        encoded = cells.dictionary_encode()
        bare = _bare(encoded.dictionary)
        bare = pc.if_else(pc.match_substring_regex(bare, _number_pattern(mark)), bare, None)
        digits = pc.replace_substring_regex(bare, f"{_GROUP}|[{_GROUPING[mark]}]", "")
        is_percent = truths(pc.match_substring(encoded.dictionary, "%"))
        distinct = _cast(digits, mark) / np.where(is_percent, 100, 1)
        values = np.append(distinct, np.nan)[encoded.indices.fill_null(-1).to_numpy()]
    return np.where(np.isfinite(values), values, np.nan)


def units(cells: pa.Array, rows: NDArray[np.int64]) -> dict[str, NDArray[np.bool_]]:
    """Tells, for each sign such as % that the cells have, which of these rows have it."""
    if not pa.types.is_string(cells.type):
        return {}
    # One look at all the text is far quicker than one at each cell.
    text = bytes(cells.buffers()[2] or b"")
    found = (unit for unit in _UNITS if unit.encode()[0] in text)
    return {unit: truths(pc.match_substring(cells, unit))[rows] for unit in found}


def spaced_digits(cells: pa.Array) -> NDArray[np.bool_]:
    """Tells which cells are digits with spaces between, as 120 80 is, whether numbers or not."""
    return truths(pc.match_substring_regex(cells, rf"^\d+({_GROUP}+\d+)+$"))


def truths(cells: pa.Array) -> NDArray[np.bool_]:
    """Converts truth values to numpy's, with False for a missing one."""
    return np.asarray(cells.fill_null(False).to_numpy(zero_copy_only=False))


def marks_shown(cells: pa.Array) -> set[str]:
    """Finds the decimal marks that the cells give evidence for: those under which some cell is a
    number, while under the other mark it is not."""
    for start, end in ((0, _SAMPLE), (_SAMPLE, len(cells))):
        bare = _bare(_with_mark(cells[start:end].unique()))
        fits = {mark: pc.match_substring_regex(bare, _number_pattern(mark)) for mark in _GROUPING}
        if shown := {m for m in fits if _any(pc.and_not(fits[m], fits[_GROUPING[m]]))}:
            return shown
    return set()


def first_ambiguous(cells: pa.Array) -> str | None:
    """Finds the first cell, such as 1,234, that is a different number under each decimal mark."""
    marked = _with_mark(cells.unique())
    found = marked.filter(pc.match_substring_regex(_bare(marked), _AMBIGUOUS))
    return str(found[0].as_py()) if len(found) else None


def _number_pattern(mark: str) -> str:
    """Returns a regular expression for a number with this decimal mark."""
    point, group = re.escape(mark), re.escape(_GROUPING[mark])
    whole = rf"(\d+|[1-9]\d{{0,2}}(({group}\d{{3}})+|({_GROUP}\d{{3}})+))"
    return rf"^[+-]?({whole}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"


def _with_mark(cells: pa.Array) -> pa.Array:
    """Keeps the cells that hold a point or a comma."""
    return cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))


def _bare(cells: pa.Array) -> pa.Array:
    """Strips units from the cells, and rewrites (5) and 5- as -5."""
    plain = pc.replace_substring_regex(pc.replace_substring(cells, "−", "-"), _UNIT, r"\1\2")
    plain = pc.replace_substring_regex(plain, rf"^([+-]){_SPACE}+", r"\1")
    return pc.replace_substring_regex(plain, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")  # as accountants do


def _cast(cells: pa.Array, mark: str) -> Floats:
    if mark == ",":  # a point must then fail
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "_"), ",", ".")
    return np.asarray(pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False))


def _any(cells: pa.Array) -> bool:
    return bool(pc.any(cells).as_py())
