"""Parses numbers as spreadsheets write them: 1,234.5 or 1.234,5, with spaces, currency signs and
per cent signs."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_chain.protocol.encoding import Floats

# Maps each decimal mark to the thousands separator that goes with it.
_GROUPING = {".": ",", ",": "."}
_DECORATION = r"[\s\x{a0}\x{202f}'’$€£¥%]"
# A number such as 1,234, whose mark may be a decimal mark or a thousands separator.
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_SAMPLE = 1000


def parse(cells: pa.Array, mark: str) -> Floats:
    """Parses text cells as numbers with the decimal `mark`. A cell that is no finite number is
    NaN."""
    values = None
    if not _any(pc.match_substring(cells, _GROUPING[mark])):
        try:
            values = _cast(cells, mark)
        except pa.ArrowInvalid:
            values = None
    if values is None:
        bare = _bare(cells)
        bare = pc.if_else(pc.match_substring_regex(bare, _number_pattern(mark)), bare, None)
        values = _cast(pc.replace_substring(bare, _GROUPING[mark], ""), mark)
        is_percent = pc.ends_with(cells, "%").fill_null(False).to_numpy(zero_copy_only=False)
        values = np.where(is_percent, values / 100, values)
    return np.where(np.isfinite(values), values, np.nan)


def marks_shown(cells: pa.Array) -> set[str]:
    """Finds the decimal marks that the cells give evidence for: those under which some cell is a
    number, while under the other mark it is not."""
    for part in (cells[:_SAMPLE], _with_mark(cells[_SAMPLE:])):
        bare = _bare(part)
        fits = {mark: pc.match_substring_regex(bare, _number_pattern(mark)) for mark in _GROUPING}
        if shown := {m for m in fits if _any(pc.and_not(fits[m], fits[_GROUPING[m]]))}:
            return shown
    return set()


def first_ambiguous(cells: pa.Array) -> str | None:
    """Finds the first cell, such as 1,234, that is a different number under each decimal mark."""
    marked = _with_mark(cells)
    found = marked.filter(pc.match_substring_regex(_bare(marked), _AMBIGUOUS))
    return str(found[0].as_py()) if len(found) else None


def _number_pattern(mark: str) -> str:
    """Returns a regular expression for a number with this decimal mark."""
    point, group = re.escape(mark), re.escape(_GROUPING[mark])
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return rf"^[+-]?({whole}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"


def _with_mark(cells: pa.Array) -> pa.Array:
    """Keeps the cells that hold a point or a comma."""
    return cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))


def _bare(cells: pa.Array) -> pa.Array:
    """Strips spaces and symbols from the cells, and rewrites (5) and 5- as -5."""
    plain = pc.replace_substring(pc.replace_substring_regex(cells, _DECORATION, ""), "−", "-")
    return pc.replace_substring_regex(plain, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")  # as accountants do


def _cast(cells: pa.Array, mark: str) -> Floats:
    pointed = cells if mark == "." else pc.replace_substring(cells, ",", ".")
    return np.asarray(pc.cast(pointed, pa.float64()).to_numpy(zero_copy_only=False))


def _any(truths: pa.Array) -> bool:
    return bool(pc.any(truths).as_py())
