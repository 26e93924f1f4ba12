"""Finds the rows of totals that spreadsheets put among a table's examples. A row counts as one by
its sums, as "total" and "average" may well be categories."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fl_chain.errors import InputError
from fl_chain.learning.data.numbers import truths
from fl_chain.learning.data.sheet import Sheet
from fl_chain.learning.data.splits import Indices
from fl_chain.learning.data.texts import key_of

_WORDS = r"(?i)\b((sub)?totals?|sum|mean|average)\b"


def find_totals(sheet: Sheet) -> Indices:
    """Returns the rows that are named as totals or means and are such, or else the last row if it
    sums the others."""
    count = len(sheet.lines)
    if count < 4:
        return np.arange(0)
    first = next(iter(sheet.cells.values()))
    if pa.types.is_string(first.type):
        named = np.flatnonzero(truths(pc.match_substring_regex(first, _WORDS)))
        # Many examples are close to the mean, so means must end the table, each with its own word.
        may_be_means = len(named) and len(first.take(named).unique()) == count - named[0]
        if len(named) and _sum_up(sheet, named, 2, bool(may_be_means)):
            return named
    last = np.array([count - 1])
    return last if _sum_up(sheet, last, 4, False) else last[:0]


def _sum_up(sheet: Sheet, rows: Indices, terms: int, or_means: bool) -> bool:
    """Whether, in each of these rows, half the numbers or more sum up the rows above: all of them,
    or those since the last of these. A sum counts if it has as many `terms` that are not 0."""
    agreeing, differing = np.zeros((2, len(rows)))
    for name in sheet.cells:
        with suppress(InputError), np.errstate(all="ignore"):  # the column may never be read
            values = sheet.numbers(key_of(name))
            own, known = values[rows], ~np.isnan(values)
            known[rows] = False
            others = np.where(known, values, 0)
            # Each part ends with one of the rows.
            parts = (part[: rows[-1] + 1] for part in (others, known, others != 0))
            since = np.stack([np.add.reduceat(p, np.r_[0, rows[:-1] + 1], 0, float) for p in parts])
            agrees = np.zeros(len(rows), bool)
            for total, count, nonzero in (since, since.cumsum(1)):
                agrees |= (nonzero >= terms) & np.isclose(own, total, 1e-3, 0)
                agrees |= or_means & np.isclose(own, total / count, 1e-2, 5e-3)
            agreeing += agrees
            differing += ~agrees & ~np.isnan(own)
        if 2 * differing.max() > len(sheet.cells):
            return False
    return bool((agreeing >= np.maximum(differing, 1)).all())
