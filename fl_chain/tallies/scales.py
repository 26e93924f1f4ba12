"""The questions by which sites agree on each numeric column's mean and scale.

Sums alone would let one hostile site set them at will, and exact medians would show a site's own
values. So sites first pick coarse ranges, whose outer picks are dropped, and then send exact sums.
Each site counts alike in those, as a weight would show its rows. The result is held within the
ranges. Each question follows from the answers to the one before, so that no party can choose one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_chain.protocol.parameters import Thresholds
from fl_chain.sharing.field import Integers
from fl_chain.sharing.prg import digest
from fl_chain.tallies.form import Answer, Form, Totals, fewest_sites, trimmed

# With more, an answer to the first question would pass 8 MB.
MAX_COLUMNS, MAX_CLASSES = 1900, 10_000

# Means are first placed between powers of 2, and deviations between powers of √2. Below the least
# power a value counts as zero.
_POWERS = np.ldexp(1.0, np.arange(-64, 65))
_MEAN_EDGES = np.concatenate([-_POWERS[::-1], _POWERS])
_DEVIATION_EDGES = np.append(0, np.sqrt(np.ldexp(1.0, np.arange(-128, 129))))
_MOST_STEPS, _MOST_NARROWINGS = 32, 5
_UNIT = 2**12

Edges = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Column:
    """One site's values in a column. Without any, it has no `mean`."""

    mean: float | None
    deviation: float
    gaps: bool


@dataclass(frozen=True)
class Statistics:
    """All that a site's answers are made from. It never leaves the site."""

    class_counts: Sequence[int]
    columns: Sequence[Column]


@dataclass(frozen=True)
class Scale:
    """What the sites agreed on for a column, and whether any of them has gaps in it."""

    mean: float
    scale: float
    gaps: bool


@dataclass(frozen=True)
class Agreed:
    """The outcome. A column that too few sites have values in is None. `class_counts` are those of
    the panel's sites, and None if one of these was absent."""

    columns: list[Scale | None]
    class_counts: list[int] | None
    sites: int


@dataclass(frozen=True)
class _Range:
    """Where the middle sites' means and deviations lie. The means are known to within `step`."""

    low: float
    high: float
    step: float
    least: float
    most: float
    gaps: bool

    @property
    def is_coarse(self) -> bool:
        return self.step > max(self.most / 2, (self.high - self.low) / 8)

    @property
    def finer(self) -> Edges:
        """No finer than half a deviation, which is all that is shown of any site's mean."""
        step = max(self.most / 2, (self.high - self.low) / _MOST_STEPS)
        return self.low + step * np.arange(ceil((self.high - self.low) / step) + 1, dtype=float)

    @property
    def centre(self) -> float:
        return (self.low + self.high) / 2

    @property
    def reach(self) -> float:
        """How far a mean may be from the centre."""
        return (self.high - self.low + self.most) / 2

    @property
    def widest(self) -> float:
        """The largest scale. It is the unit of the sums."""
        return sqrt(self.reach * self.reach + 2 * self.most * self.most) or 1

    def moments(self, column: Column | None) -> tuple[float, float]:
        """A site's mean and mean square about the centre, brought within the range. A site without
        values counts as a usual one, and so does each if the column is constant at most sites, as
        its sum would show the others' values."""
        offset, deviation = 0.0, (self.least + self.most) / 2
        if column and column.mean is not None and self.most:
            offset = min(max(column.mean - self.centre, -self.reach), self.reach)
            deviation = min(column.deviation, sqrt(2) * self.most)
        return offset / self.widest, (offset / self.widest) ** 2 + (deviation / self.widest) ** 2

    def scale(self, first: float, second: float) -> Scale:
        """Standardises by the sites' mean moments, as far as they are within the range."""
        if not self.most:
            return Scale(self.centre, self.widest, self.gaps)
        offset = min(max(first * self.widest, -self.reach), self.reach)
        deviation = sqrt(max(second - first * first, 0)) * self.widest
        scale = min(max(deviation, self.least / 2, self.widest / 16), self.widest)
        return Scale(self.centre + offset, scale, self.gaps)


@dataclass(frozen=True)
class Question:
    """One question on the way to the scales. `subject` names it on the chain.

    The first has no `ranges`. Those after it narrow the means of the `coarse` columns, and the last
    asks for the sums.
    """

    subject: bytes
    columns: int
    classes: int
    ranges: Sequence[_Range | None] | None = None
    coarse: Sequence[int] = ()
    narrowings: int = 0

    @property
    def has_counts(self) -> bool:
        return self.ranges is not None and not self.coarse

    @property
    def form(self) -> Form:
        if self.has_counts:
            return Form(counts=self.classes + 2 * self.columns)
        # Each placing has an option for each interval, and a last one for a site without values.
        if self.ranges is None:
            return Form((len(_MEAN_EDGES), len(_DEVIATION_EDGES), 2) * self.columns)
        return Form(tuple(len(found.finer) for _, found in self._narrowed))

    def answer(self, site: Statistics) -> Answer:
        if self.ranges is None:
            return Answer([choice for column in site.columns for choice in _magnitudes(column)])
        if self.coarse:
            return Answer([_place(site.columns[i].mean, r.finer) for i, r in self._narrowed])
        pairs = zip(self.ranges, site.columns, strict=True)
        moments = [m for found, own in pairs for m in (found.moments(own) if found else (0, 0))]
        sums = [round(moment * _UNIT) for moment in moments]
        return Answer((), counts=[*site.class_counts, *sums])

    def after(self, totals: Totals, thresholds: Thresholds) -> "Question | Agreed":
        """The next question, or the outcome. `thresholds` are those of this question's tally."""
        if self.has_counts:
            return self._agreed(totals)
        histograms = totals.histograms
        if self.ranges is None:
            triples = zip(histograms[0::3], histograms[1::3], histograms[2::3], strict=True)
            ranges = [_first_range(*triple, thresholds) for triple in triples]
        else:
            ranges = list(self.ranges)
            for (i, found), histogram in zip(self._narrowed, histograms, strict=True):
                ranges[i] = _narrower(found, histogram, thresholds)
        narrowings = self.narrowings + (self.ranges is not None)
        # Without a deviation to stop at, a column would be narrowed down to a site's own value.
        coarse = [
            i
            for i, found in enumerate(ranges)
            if found and found.is_coarse and narrowings < (_MOST_NARROWINGS if found.most else 1)
        ]
        subject = digest("next question", self.subject, totals.encode())
        return Question(subject, self.columns, self.classes, ranges, coarse, narrowings)

    @property
    def _narrowed(self) -> list[tuple[int, _Range]]:
        return [(i, found) for i in self.coarse if self.ranges and (found := self.ranges[i])]

    def _agreed(self, totals: Totals) -> Agreed:
        counts, sums = totals.counts[: self.classes], totals.counts[self.classes :]
        scales: list[Scale | None] = []
        for i, found in enumerate(self.ranges or ()):
            pooled = [total / totals.pooled / _UNIT for total in sums[2 * i : 2 * i + 2]]
            scales.append(found.scale(*(pooled or found.moments(None))) if found else None)
        class_counts = [max(count, 0) for count in counts] if totals.pooled else None
        return Agreed(scales, class_counts, totals.pooled or totals.sites)


def _magnitudes(column: Column) -> tuple[int, int, int]:
    deviation = None if column.mean is None else column.deviation
    return _place(column.mean, _MEAN_EDGES), _place(deviation, _DEVIATION_EDGES), int(column.gaps)


def _place(value: float | None, edges: Edges) -> int:
    """The interval that holds a value, or the nearest; for no value, the option after those."""
    return len(edges) - 1 if value is None else int(np.searchsorted(edges[1:-1], value, "right"))


def _middle(
    histogram: Integers, edges: Edges, thresholds: Thresholds
) -> tuple[float, float] | None:
    """The span of the middle sites' intervals; None if too few sites have values."""
    if histogram[:-1].sum() < fewest_sites(thresholds):
        return None
    middle = trimmed(histogram[:-1], thresholds.hostile)
    ends = edges[[middle[0], middle[-1] + 1]]
    first, last = np.where(np.abs(ends) <= _POWERS[0], 0, ends).tolist()
    return first, last


def _first_range(
    means: Integers, deviations: Integers, gaps: Integers, thresholds: Thresholds
) -> _Range | None:
    span = _middle(means, _MEAN_EDGES, thresholds)
    spread = _middle(deviations, _DEVIATION_EDGES, thresholds)
    if span is None or spread is None:
        return None
    return _Range(*span, max(map(abs, span)) / 2, *spread, gaps=bool(gaps[1]))


def _narrower(found: _Range, histogram: Integers, thresholds: Thresholds) -> _Range | None:
    edges = found.finer
    if (span := _middle(histogram, edges, thresholds)) is None:
        return None  # in the coarse range, a hostile site's sums could put the mean anywhere
    step = float(edges[1] - edges[0]) if len(edges) > _MOST_STEPS else 0
    return replace(found, low=span[0], high=span[1], step=step)
