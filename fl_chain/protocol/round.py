"""The whole protocol in one function: read `play_round` beside docs/protocol.md.

It calls the very functions that clients and edges call, and the twins of the contract's steps, with
no chain, network or disk between them. Every edge here is honest and on time; `node/` adds what it
takes to get the same result when some are not. A test holds it equal to `LocalFederation`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fl_chain.errors import RoundFailed
from fl_chain.protocol.ballot import judge_sealed
from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.messages import write_words
from fl_chain.protocol.opening import OpenedSum, open_sum
from fl_chain.protocol.parameters import Seat
from fl_chain.protocol.reconstruction import agreements
from fl_chain.protocol.sealing import Record, attested_cohort, hash_records, hash_seal
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.server_step import Trajectory
from fl_chain.protocol.shares import measure, share_of_sum
from fl_chain.protocol.upload import Invitation, deal_update, receive
from fl_chain.protocol.viewing import ViewingKey
from fl_chain.protocol.weighing import Judge, Terms, Weighing, weigh


@dataclass(frozen=True)
class Contribution:
    """What a client brings to a round: its key, its update, and its freshly drawn seeds."""

    identity: Identity
    update: NDArray[Any]
    seeds: Seeds


@dataclass(frozen=True)
class Transcript:
    """What a round posted, reconstructed, decided and opened. `posts` go by edge."""

    cohort: list[Seat]
    posts: dict[int, bytes]
    measurements: Measurements
    weighing: Weighing
    opened: OpenedSum


def play_round(
    invitation: Invitation,
    start: Trajectory,
    clients: Mapping[Seat, Contribution],
    edges: Sequence[SealingKey],
    rule: Judge,
    memory: Memory | None = None,
) -> Transcript:
    """Plays one round from `start`. A seat that `clients` lacks is absent. `edges` are their keys
    for this round, and `memory` is the rule's. Raises `RoundFailed` where the contract would
    abort."""
    seating, thresholds = invitation.seating, invitation.seating.thresholds

    # 1. Each client deals its update: a masked direction, a proof, and a signed manifest.
    now, public_keys = invitation.opened_at, [key.public for key in edges]
    uploads = [
        deal_update(invitation, seat, own.identity, own.update, own.seeds, now, public_keys)
        for seat, own in clients.items()
    ]

    # 2. The uploads reach every edge, which verifies them and unboxes the seeds that it may hold.
    inboxes = [
        {u.seat: receive(invitation, u, start.model.dimension, edge, key) for u in uploads}
        for edge, key in enumerate(edges)
    ]

    # 3. The contract records the manifests, and seals the cohort that the edges attest.
    records = [Record(upload.seat, upload.norm, upload.manifest_hash) for upload in uploads]
    cohort = attested_cohort(inboxes, thresholds)
    if len(cohort) < rule.min_clients(thresholds.hostile):
        raise RoundFailed("too few clients took part")
    seal = hash_seal(hash_records(invitation, records), cohort)
    held = {edge: [inbox[seat] for seat in cohort] for edge, inbox in enumerate(inboxes)}

    # 4. Each edge posts its shares of the distances, the norms, the headings and the proofs'
    #    validity values. In a sealed round they carry pads.
    posts = {edge: measure(edge, held[edge], seal, start.course).pack() for edge in held}

    # 5. The contract reconstructs them. Bad proofs are rejected, and the rule weighs the rest: in
    #    the contract, or in a sealed round at each edge, which has the key to the pads.
    chunks = [agreement.measurements() for agreement in agreements(posts, thresholds)]
    measurements = Measurements.unpack(b"".join(chunks))
    if seating.kind.sealed:
        key = ViewingKey.of(seal, held[0], memory or Memory())
        weighing = judge_sealed(rule, seating, key, measurements).weighing
    else:
        norms = {record.seat: record.norm for record in records}
        weighing = weigh(rule, Terms.of(seating), norms, cohort, measurements, memory)
    if (weights := weighing.weights) is None:
        raise RoundFailed(weighing.failure)

    # 6. The edges open the one weighted sum, and vote for the model that it gives.
    in_cohort = [weights.integers[seat] for seat in cohort]
    shares = {edge: write_words(share_of_sum(edge, held[edge], in_cohort)) for edge in held}
    if (opened := open_sum(shares, thresholds, weights, start)) is None:
        raise RoundFailed("too few edges' shares of the sum agree")
    return Transcript(cohort, posts, measurements, weighing, opened)
