"""The form of a tally's answers: how one becomes a vector, and what is opened of their sum.

A vector has three parts. Each has a fixed squared length, which the edges check, so a hostile site
adds a bounded amount, and the check shows nothing of an honest one.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from math import isqrt
from typing import TypeVar

import numpy as np

from fl_chain.errors import Refusal
from fl_chain.protocol.measurements import pack_words, unpack_words
from fl_chain.protocol.parameters import Thresholds
from fl_chain.sharing.field import Integers, Words, lift

# A whole number travels as five digits, as the proof takes only short vectors.
DIGITS, DIGIT_BITS = 5, 11
# The sum of 100 numbers below this does not wrap around p.
LARGEST = 2**52
# Any whole number is a sum of four squares (Lagrange), so four coordinates fill any length.
SLACK = 4
# A curve has a count of positives and of negatives for each bin of each segment.
SEGMENTS, BINS = 128, 32
CURVE_BOUND = 2**45

Site = TypeVar("Site")


def fewest_sites(thresholds: Thresholds) -> int:
    """The fewest answers that are summed: three are honest, and the honest are the majority."""
    return thresholds.hostile + max(3, thresholds.hostile + 1)


def pooled_among(
    answered: Collection[Site], panel: Sequence[Site], thresholds: Thresholds
) -> Sequence[Site]:
    """The sites whose counts are summed: the whole panel, or none. Two sums over sets that differ
    by one site would show that site's counts."""
    is_whole = len(panel) >= fewest_sites(thresholds) and all(site in answered for site in panel)
    return panel if is_whole else ()


@dataclass(frozen=True)
class Answer:
    """What one site says. `Form` describes each part."""

    choices: Sequence[int] = field(repr=False)
    counts: Sequence[int] = field(default=(), repr=False)
    curves: Integers | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Part:
    """Where a part lies in the vector, and the squared length that it must have."""

    span: slice
    squared_length: int


@dataclass(frozen=True)
class Form:
    """Says what an answer holds.

    `choices` has the count of options for each choice. A site picks exactly one, and the sum shows
    how many picked each. There are so many `counts`, which are whole numbers. Counts and curves may
    be constant at a site, as its rows are, so they are summed over the panel alone. The last
    `stand_ins` choices are opened only in their place, where the panel is not complete.

    Of the curves, only each segment's positives, negatives and rank sum are opened.
    """

    choices: tuple[int, ...] = ()
    counts: int = 0
    has_curves: bool = False
    stand_ins: int = 0

    @property
    def parts(self) -> tuple[Part, Part, Part]:
        """The choices, the counts and the curves. The last two end in slack."""
        chosen = Part(slice(0, sum(self.choices)), len(self.choices))
        counts = _after(chosen, DIGITS * self.counts, DIGITS * self.counts * 4**DIGIT_BITS)
        curves = _after(counts, 2 * SEGMENTS * BINS * self.has_curves, CURVE_BOUND)
        return chosen, counts, curves

    @property
    def dimension(self) -> int:
        return int(self.parts[-1].span.stop)

    def opened_choices(self, pooled: bool) -> tuple[int, ...]:
        return self.choices[: len(self.choices) - self.stand_ins * pooled]

    def opened_words(self, pooled: bool) -> int:
        rest = self.counts + 3 * SEGMENTS * self.has_curves
        return sum(self.opened_choices(pooled)) + rest * pooled

    def vector(self, answer: Answer) -> Integers:
        """Encodes an answer as the vector that a site deals."""
        vector, (_, *others) = np.zeros(self.dimension, np.int64), self.parts
        for start, options, choice in zip(self._starts, self.choices, answer.choices, strict=True):
            vector[start + range(options).index(choice)] = 1
        curves = np.zeros(0, np.int64) if answer.curves is None else answer.curves.ravel()
        values = _digits(answer.counts), curves
        for part, own in zip(others, values, strict=True):
            slack = four_squares(part.squared_length - int(own @ own))
            vector[part.span] = np.append(own, slack)
        return vector

    @property
    def _starts(self) -> list[int]:
        starts: list[int] = np.cumsum([0, *self.choices])[:-1].tolist()
        return starts


@dataclass(frozen=True)
class Totals:
    """What a tally opened. `pooled` counts the panel's sites, and is 0 unless all of them are
    among the `sites` that answered."""

    form: Form
    sites: int
    pooled: int
    values: Integers = field(repr=False)

    @classmethod
    def plain(cls, form: Form, answers: Sequence[Answer], panel: Sequence[Answer]) -> "Totals":
        """Sums answers in the open, for a simulation without shares. `panel` may be empty."""
        picked = np.array([answer.choices for answer in answers], np.int64).T
        opened = zip(picked, form.opened_choices(bool(panel)), strict=False)
        parts = [np.bincount(picks, minlength=options) for picks, options in opened]
        parts.append(np.array([answer.counts for answer in panel] or [[]], np.int64).sum(0))
        if curves := [answer.curves for answer in panel if answer.curves is not None]:
            positives, negatives = np.sum(curves, 0)
            ranks = positives * (2 * negatives.cumsum(1) - negatives)
            parts += [positives.sum(1), negatives.sum(1), ranks.sum(1)]
        return cls(form, len(answers), len(panel), np.concatenate(parts))

    @classmethod
    def of(cls, form: Form, sites: int, pooled: int, opened: Words) -> "Totals":
        return cls(form, sites, pooled, lift(opened))

    @classmethod
    def decode(cls, form: Form, data: bytes) -> "Totals":
        """Raises `Refusal` unless `data` is what `encode` gives for this form."""
        words = unpack_words(data[: len(data) // 8 * 8]).astype(np.int64)
        if len(words) < 2 or len(data) != 8 * (2 + form.opened_words(bool(words[1]))):
            raise Refusal("the tally's sum does not have the question's form")
        return cls(form, int(words[0]), int(words[1]), words[2:])

    def encode(self) -> bytes:
        """The bytes whose hash goes on the chain."""
        return pack_words(np.append([self.sites, self.pooled], self.values).astype(np.uint64))

    @property
    def histograms(self) -> list[Integers]:
        """For each opened choice, how many sites picked each option."""
        return np.split(self.values, np.cumsum(self._choices, dtype=np.int64))[:-1]

    @property
    def counts(self) -> list[int]:
        """The panel's sums of the counts; empty unless they are pooled."""
        found: list[int] = self.values[sum(self._choices) :][: self.form.counts].tolist()
        return found

    @property
    def segments(self) -> Integers:
        """Each segment's positives, its negatives, and twice the count of its pairs in which the
        positive is in the higher bin, where a tie counts half. It needs pooled curves."""
        return self.values[-3 * SEGMENTS :].reshape(3, SEGMENTS)

    @property
    def _choices(self) -> tuple[int, ...]:
        return self.form.opened_choices(bool(self.pooled))


def median(histogram: Integers) -> int:
    """The middle site's option, or the lower of the two middle ones'."""
    return int(np.searchsorted(histogram.cumsum(), (histogram.sum() + 1) // 2))


def trimmed(histogram: Integers, hostile: int) -> list[int]:
    """The sites' picks in ascending order, without the same count of sites at each end.

    That count is at least f, so all that remain lie between honest sites' picks. It is also at
    least one, and nearly a third, as honest sites make mistakes too.
    """
    picks: list[int] = np.repeat(np.arange(len(histogram)), histogram).tolist()
    dropped = min(max(hostile, 1, (len(picks) - 1) // 3), (len(picks) - 1) // 2)
    return picks[dropped : len(picks) - dropped]


def four_squares(total: int) -> list[int]:
    """Four whole numbers whose squares add up to `total`."""
    if total < 0:
        raise ValueError("the answer is longer than its form allows")
    # A multiple of 8 has only even solutions, which the search would be slow to find.
    if total and total % 4 == 0:
        return [2 * root for root in four_squares(total // 4)]
    return next(_squares(total, 4))


def _squares(total: int, count: int) -> Iterator[list[int]]:
    """Each way to write `total` as so many squares, the largest first."""
    if count == 3 and _needs_four_squares(total):
        return
    for root in range(isqrt(total), -1, -1):
        if count * root**2 < total:
            return
        rests = _squares(total - root**2, count - 1) if count > 1 else [list[int]()]
        yield from ([root, *rest] for rest in rests)


def _needs_four_squares(total: int) -> bool:
    """By Legendre's theorem."""
    while total and total % 4 == 0:
        total //= 4
    return total % 8 == 7


def _after(earlier: Part, length: int, squared_length: int) -> Part:
    return Part(slice(earlier.span.stop, earlier.span.stop + length + SLACK), squared_length)


def _digits(numbers: Sequence[int]) -> Integers:
    """All the numbers' lowest digits, then the next, and so on. Each has its number's sign."""
    if any(abs(number) >= LARGEST for number in numbers):
        raise ValueError("a number is too large for a tally")
    values, shifts = np.array(numbers, np.int64), DIGIT_BITS * np.arange(DIGITS)[:, None]
    return np.ravel(np.sign(values) * ((np.abs(values) >> shifts) % 2**DIGIT_BITS))
