"""Steps 4 and 6 at an edge: its shares of the measurements, and of the weighted sum."""

from collections.abc import Sequence

import numpy as np

from fl_chain.protocol.measurements import Measurements, weighted_sum
from fl_chain.protocol.server_step import Course
from fl_chain.protocol.upload import HeldUpload, challenge
from fl_chain.protocol.viewing import pads
from fl_chain.sharing import proof
from fl_chain.sharing.field import CHUNK, Integers, Words, chunks, embed
from fl_chain.sharing.gram import Gram
from fl_chain.sharing.prg import Stream, digest
from fl_chain.sharing.shamir import Share, zero_shares


def measure(
    edge: int, cohort: Sequence[HeldUpload], seal: bytes, course: Course | None
) -> Measurements:
    """An edge's shares of the cohort's measurements, each hidden under a share of zero. Contracts
    of version 1 take no `course`.

    A bare product of shares would tell one edge a linear equation on each pair of updates.
    """
    count = len(cohort)
    products, validity = _products(edge, cohort, course.direction if course else None)
    gram, tail, key = products[:count, :count], np.zeros(0, np.uint64), seal
    if course:
        headings = products[count, :count] if len(products) > count else np.zeros(count, np.uint64)
        tail = np.append(headings, np.uint64(course.momentum))
        # Two posts along different steps must share no zero, or their difference would be bare.
        key = digest("course", seal, course.previous_hash)
    # Each client's seeds give a zero for each entry that concerns it.
    width = count + proof.VALIDITY_VALUES + bool(course)
    zeros = np.stack([zero_shares(width, edge, held.seeds.zero_streams(key)) for held in cohort])

    norms = np.broadcast_to(gram.diagonal(), gram.shape)
    distances = weighted_sum((1, norms), (1, norms.T), (-2, gram))
    bare = Measurements(gram.diagonal(), validity, distances, tail)
    return bare.plus(Measurements.of_halves(zeros)).plus(pads([h.seeds for h in cohort], seal))


def share_of_sum(edge: int, cohort: Sequence[HeldUpload], weights: Sequence[int]) -> Words:
    """An edge's share of the weighted sum of the directions. `weights` go by position."""
    total = np.zeros(cohort[0].verified.dimension, np.uint64)
    terms = [(_share(held, edge), w) for held, w in zip(cohort, weights, strict=True) if w]
    for span in chunks(total.size):
        for share, weight in terms:
            share.add_next(total[span], weight)
    return total


def _share(held: HeldUpload, edge: int) -> Share:
    return Share(held.verified.upload.masked_vector, edge, held.seeds.vector_streams())


def projector_of(held: HeldUpload) -> proof.Projector:
    """Takes the projections that an upload's proof is about."""
    manifest = held.verified.manifest
    stream = challenge(held.verified.context, manifest.vector_hash, manifest.commitments)
    return proof.Projector(stream, held.verified.dimension)


def proof_validity(held: HeldUpload, edge: int, projector: proof.Projector) -> Words:
    """An edge's shares of the two values that are zero if the upload's proof holds."""
    verified = held.verified
    bits = np.zeros(proof.proof_words(verified.dimension), np.uint64)
    share = Share(verified.upload.masked_proof, edge, held.seeds.proof_streams())
    for span in chunks(bits.size):
        share.add_next(bits[span])
    key = digest("validity", verified.context, verified.upload.manifest_hash)
    return proof.validity(projector.shifted(), bits, Stream(key))


def _products(
    edge: int, cohort: Sequence[HeldUpload], last_step: Integers | None
) -> tuple[Words, Words]:
    """An edge's shares of the directions' inner products, and of their validity values. Any
    `last_step` is one more direction, which everyone knows, and so is its own share.

    It makes one pass, a chunk at a time, so that the shares are never all in memory.
    """
    shares = [_share(held, edge) for held in cohort]
    projectors = [projector_of(held) for held in cohort]
    count = len(cohort) + (last_step is not None)
    gram, buffer = Gram(count), np.empty(count * CHUNK, np.uint64)
    for span in chunks(cohort[0].verified.dimension):
        rows = buffer[: count * (span.stop - span.start)].reshape(count, -1)
        if last_step is not None:
            rows[-1] = embed(last_step[span])
        for row, share, projector in zip(rows[: len(cohort)], shares, projectors, strict=True):
            row.fill(0)
            share.add_next(row)
            projector.add(row)
        gram.add(rows)
    validity = [proof_validity(h, edge, p) for h, p in zip(cohort, projectors, strict=True)]
    return gram.matrix(), np.stack(validity)
