"""Steps 4 and 6 at an edge: its shares of the measurements, and of the weighted sum."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.upload import Verified, challenge
from fl_chain.sharing import proof
from fl_chain.sharing.field import CHUNK, Words, chunks, combine
from fl_chain.sharing.gram import Gram
from fl_chain.sharing.prg import Stream, digest
from fl_chain.sharing.shamir import Share, zero_shares


@dataclass(frozen=True)
class Holding:
    """A verified upload, with every seed of it that one edge may hold."""

    verified: Verified
    seeds: Seeds

    def share(self, edge: int) -> Share:
        return Share(self.verified.upload.masked_vector, edge, self.seeds.vector_streams())

    def projector(self) -> proof.Projector:
        manifest = self.verified.manifest
        stream = challenge(self.verified.context, manifest.vector_hash, manifest.commitments)
        return proof.Projector(stream, self.verified.dimension)

    def validity(self, edge: int, projector: proof.Projector) -> Words:
        bits = np.zeros(proof.proof_words(self.verified.dimension), np.uint64)
        share = Share(self.verified.upload.masked_proof, edge, self.seeds.proof_streams())
        for span in chunks(bits.size):
            share.add_next(bits[span])
        key = digest("validity", self.verified.context, self.verified.upload.manifest_hash)
        return proof.validity(projector.shifted(), bits, Stream(key))


def measure(edge: int, cohort: Sequence[Holding], seal: bytes) -> Measurements:
    """Shares of every norm, validity value and distance, each hidden under a share of zero.

    A bare product of shares would tell one edge a linear equation on each pair of updates.
    """
    count = len(cohort)
    gram, validity = _products(edge, cohort)
    # Client i's seeds give a zero for each entry that concerns it: column j for its distance to
    # client j, column i for its own norm, and the last columns for its validity values.
    width = count + proof.VALIDITY_VALUES
    zeros = np.stack([zero_shares(width, edge, held.seeds.zero_streams(seal)) for held in cohort])
    pairs, for_validity = zeros[:, :count], zeros[:, count:]

    norms = np.broadcast_to(gram.diagonal(), gram.shape)
    return Measurements(
        squared_norms=_sum((1, gram.diagonal()), (1, pairs.diagonal())),
        validity=_sum((1, validity), (1, for_validity)),
        squared_distances=_sum((1, norms), (1, norms.T), (-2, gram), (1, pairs), (1, pairs.T)),
    )


def share_of_sum(edge: int, cohort: Sequence[Holding], weights: Sequence[int]) -> Words:
    total = np.zeros(cohort[0].verified.dimension, np.uint64)
    terms = [(held.share(edge), w) for held, w in zip(cohort, weights, strict=True) if w]
    for span in chunks(total.size):
        for share, weight in terms:
            share.add_next(total[span], weight)
    return total


def _products(edge: int, cohort: Sequence[Holding]) -> tuple[Words, Words]:
    """One pass over the shares, a chunk at a time: no edge holds them all at once."""
    shares = [held.share(edge) for held in cohort]
    projectors = [held.projector() for held in cohort]
    gram = Gram(len(cohort))
    buffer = np.empty(len(cohort) * CHUNK, np.uint64)
    for span in chunks(cohort[0].verified.dimension):
        rows = buffer[: len(cohort) * (span.stop - span.start)].reshape(len(cohort), -1)
        for row, share, projector in zip(rows, shares, projectors, strict=True):
            row.fill(0)
            share.add_next(row)
            projector.add(row)
        gram.add(rows)
    validity = [held.validity(edge, p) for held, p in zip(cohort, projectors, strict=True)]
    return gram.matrix(), np.stack(validity)


def _sum(*terms: tuple[int, Words]) -> Words:
    total = combine([factor for factor, _ in terms], [table.flatten() for _, table in terms])
    return total.reshape(terms[0][1].shape)
