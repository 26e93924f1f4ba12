"""Step 3: which uploads count in a round. The twin of the contract's records and seal."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fl_chain.protocol.identity import domain_separator, hash_words
from fl_chain.protocol.parameters import Seat, Thresholds
from fl_chain.protocol.upload import Invitation


class Record(NamedTuple):
    """What the contract records of one upload."""

    seat: Seat
    norm: int
    manifest_hash: bytes


def hash_records(invitation: Invitation, records: Iterable[Record]) -> bytes:
    """The contract's running hash of a round's records, in the order of their recording."""
    domain = domain_separator(invitation.seating.chain_id, invitation.seating.contract)
    running = hash_words(domain, invitation.round, invitation.model_hash)
    for record in records:
        running = hash_words(running, *record)
    return running


def attested_cohort(attestations: Iterable[Iterable[Seat]], thresholds: Thresholds) -> list[Seat]:
    """The seats that t + e + 1 edges attested. Of those t + 1 are honest, and hold every seed."""
    votes = Counter(seat for attested in attestations for seat in attested)
    needed = thresholds.colluding + thresholds.faulty + 1
    return sorted(seat for seat, count in votes.items() if count >= needed)


def hash_seal(records_hash: bytes, cohort: Sequence[Seat]) -> bytes:
    """The seal: one hash that fixes the cohort and all of its uploads."""
    return hash_words(records_hash, bitmap(cohort))


def bitmap(members: Iterable[int]) -> int:
    """A set of seats or edges as the contract keeps it: member i is bit i."""
    return sum(1 << member for member in set(members))
