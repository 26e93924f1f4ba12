"""An edge's shares in a tally: of each answer's validity, and of what is opened of their sum."""

from collections.abc import Mapping, Sequence

import numpy as np

from fl_chain.protocol.parameters import Thresholds
from fl_chain.protocol.shares import projector_of, proof_validity, share_of_sum
from fl_chain.protocol.upload import HeldUpload
from fl_chain.sharing.field import P, Words, combine, dot
from fl_chain.sharing.prg import Stream, digest
from fl_chain.sharing.proof import VALIDITY_VALUES
from fl_chain.sharing.shamir import find_agreement, interpolate, zero_shares
from fl_chain.tallies.form import BINS, DIGIT_BITS, DIGITS, SEGMENTS, SLACK, Form, Part


def validity(edge: int, cohort: Sequence[HeldUpload], seal: bytes, form: Form) -> Words:
    """An edge's post: for each answer, its shares of two values that are zero if that has the
    form. Nothing else is measured, and each is hidden under a share of zero."""
    return np.concatenate([_validity(edge, held, seal, form) for held in cohort])


def share_of_totals(
    edge: int, accepted: Sequence[HeldUpload], panel: Sequence[HeldUpload], name: bytes, form: Form
) -> Words:
    """An edge's shares of the values that are opened. `panel` is empty unless all of it is among
    the `accepted`, and `name` is a hash that fixes both."""
    _, counts, curves = form.parts
    everyone = share_of_sum(edge, accepted, [1] * len(accepted))
    values = everyone[: sum(form.opened_choices(bool(panel)))]
    if panel:
        pooled = share_of_sum(edge, panel, [1] * len(panel))
        rest = _numbers(pooled, counts), _segments(pooled[curves.span][:-SLACK])
        values = np.concatenate([values, *rest])
    # Bare, a product of shares would tell another edge a linear equation on the bins.
    key = digest("tally totals", name)
    zeros = [zero_shares(values.size, edge, held.seeds.zero_streams(key)) for held in accepted]
    return combine([1] * (1 + len(zeros)), [values, *zeros])


def open_totals(shares: Mapping[int, Words], thresholds: Thresholds) -> Words | None:
    """The opened values; None until 2t + 1 + e of the edges' `shares` agree on them."""
    degree = 2 * thresholds.colluding
    agreed = find_agreement(shares, degree, thresholds.faulty)
    return interpolate({edge: shares[edge] for edge in agreed[: degree + 1]}) if agreed else None


def _validity(edge: int, held: HeldUpload, seal: bytes, form: Form) -> Words:
    """Adds to the wrap-around proof's values a random combination of the form's equations.

    That proof makes each squared length a true one. A choice's entries add up to 1, so their
    squares add up to at least 1; and as all the choices' squares add up to their count, each choice
    is a single 1.
    """
    share, projector = share_of_sum(edge, [held], [1]), projector_of(held)
    projector.add(share)
    residuals = [(dot(share[p.span], share[p.span]) - p.squared_length) % P for p in form.parts]
    picked = _run_sums(share[form.parts[0].span], form.choices)
    equations = np.array([*residuals, *((total - 1) % P for total in picked)], np.uint64)

    verified = held.verified
    stream = Stream(digest("tally form", verified.context, verified.upload.manifest_hash))
    mixed = [dot(equations, stream.words(equations.size)) for _ in range(VALIDITY_VALUES)]
    zeros = zero_shares(VALIDITY_VALUES, edge, held.seeds.zero_streams(seal))
    terms = [proof_validity(held, edge, projector), np.array(mixed, np.uint64), zeros]
    return combine([1, 1, 1], terms)


def _run_sums(words: Words, lengths: Sequence[int]) -> list[int]:
    runs = np.split(words, np.cumsum(lengths, dtype=np.int64))[:-1]
    return [sum(run.tolist()) for run in runs]


def _numbers(total: Words, part: Part) -> Words:
    """Joins the digits before anything is opened, as their own sums would say more."""
    digits = total[part.span][:-SLACK].reshape(DIGITS, -1)
    return combine([2 ** (DIGIT_BITS * place) for place in range(DIGITS)], list(digits))


def _segments(curves: Words) -> Words:
    """`Totals.segments`, on shares. A rank sum is a product of two sums, so it has degree 2t."""
    if not curves.size:
        return curves
    positives, negatives = curves.reshape(2, SEGMENTS, BINS).astype(object)
    ranks = positives * (2 * negatives.cumsum(1) - negatives)
    sums = np.concatenate([part.sum(1) for part in (positives, negatives, ranks)])
    return np.asarray(sums % P, np.uint64)
