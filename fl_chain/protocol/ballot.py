"""Step 5 in a sealed round: an edge works out the verdict, and the ballot that it votes with."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from eth_hash.auto import keccak

from fl_chain.protocol.encoding import MIN_SQUARED_NORM
from fl_chain.protocol.identity import hash_words
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.memory import NO_MEMORY, Memory
from fl_chain.protocol.parameters import Seat, Seating
from fl_chain.protocol.sealing import bitmap
from fl_chain.protocol.viewing import ViewingKey
from fl_chain.protocol.weighing import Judge, Terms, Weighing, weigh
from fl_chain.sharing.prg import digest

# In place of the weights' commitment, this asks the contract to abort the round.
ABORT = bytes(32)


@dataclass(frozen=True)
class Ballot:
    """All that the chain learns of a sealed verdict: `ISealedFederation.Ballot`."""

    too_short: Sequence[Seat]
    too_long: Sequence[Seat]
    flagged: Sequence[Seat]
    weights_hash: bytes
    next_memory: bytes

    @property
    def hash(self) -> bytes:
        """What the contract counts votes by."""
        sets = map(bitmap, (self.too_short, self.too_long, self.flagged))
        return hash_words(*sets, self.weights_hash, self.next_memory)


@dataclass(frozen=True)
class SealedVerdict:
    """A sealed round as its viewing `key` shows it. `measurements` are without their pads."""

    key: ViewingKey
    measurements: Measurements = field(repr=False)
    weighing: Weighing = field(repr=False)
    next_memory: Memory
    ballot: Ballot


def judge_sealed(
    rule: Judge, seating: Seating, key: ViewingKey, padded: Measurements
) -> SealedVerdict:
    """Takes the pads off what the contract reconstructed, and weighs it as a public round would."""
    measurements, cohort = key.unpad(seating, padded), key.cohort
    weighing = weigh(rule, Terms.of(seating), key.norms, cohort, measurements, key.memory)
    next_memory = replace(weighing.memory, salt=key.salt("memory salt"))

    # The contract sees the validity values, so it has rejected failed proofs by itself.
    rows = zip(cohort, measurements.squared_norms, measurements.validity, strict=True)
    lengths = {seat: length for seat, length, validity in rows if not validity.any()}
    wrong = [seat for seat in weighing.rejected if seat in lengths]
    ballot = Ballot(
        too_short=[seat for seat in wrong if lengths[seat] < MIN_SQUARED_NORM],
        too_long=[seat for seat in wrong if lengths[seat] >= MIN_SQUARED_NORM],
        flagged=sorted(weighing.flags),
        weights_hash=_commit(weighing, key),
        next_memory=next_memory.commitment if weighing.weights else NO_MEMORY,
    )
    return SealedVerdict(key, measurements, weighing, next_memory, ballot)


def hash_inputs(seating_hash: bytes, chunks: Sequence[bytes]) -> bytes:
    """Names what a ballot was worked out from: the seating, and the padded measurements."""
    for chunk in chunks:
        seating_hash = hash_words(seating_hash, keccak(chunk))
    return seating_hash


def _commit(weighing: Weighing, key: ViewingKey) -> bytes:
    """The salted commitment to the weights, the step and the scores."""
    if (weights := weighing.weights) is None:
        return ABORT
    scores = hash_words(*(word for flag in sorted(weighing.flags.items()) for word in flag))
    salt = key.salt("weights salt")
    return digest("sealed weights", salt, weights.hash(key.seal), bytes(weights.capped), scores)
