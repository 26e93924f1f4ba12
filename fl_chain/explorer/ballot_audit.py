"""Checks what anyone can of a sealed round's verdict: the votes, but not what was voted for."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fl_chain.chain.abi import Struct
from fl_chain.chain.state import seats_in
from fl_chain.explorer.calls import Calls
from fl_chain.explorer.history import Round
from fl_chain.explorer.ledger import Log
from fl_chain.explorer.verdict_audit import verdict_block
from fl_chain.protocol.ballot import ABORT, Ballot
from fl_chain.protocol.measurements import Measurements, packed_size
from fl_chain.protocol.parameters import Seat
from fl_chain.protocol.reconstruction import chunk_bytes

_FAILED_PROOF = "wrap-around proof failed"


@dataclass
class BallotAudit:
    """Holds a sealed round's events to the ballots in its edges' own transactions.

    `memory` is the commitment to the rule's memory that the round began with, or None if that is
    not known. `dissenters` are the edges that voted for another verdict than the fixed one.
    """

    past: Round
    calls: Calls
    memory: bytes | None
    dissenters: set[int] = field(default_factory=set)

    def mismatches(self) -> Iterator[str]:
        """Yields a sentence for each failed check. `dissenters` fills in as it runs."""
        yield from self.calls.mismatches("VerdictVoted", "voteVerdict")
        ballots: dict[bytes, Ballot] = {}
        yield from self._ballots(ballots)
        winner = None
        if fixed := self.past.find("VerdictFixed"):
            winner = ballots.get(fixed[-1].args["ballotHash"])
            yield from self._count(fixed[-1])
            yield from self._effects(fixed[-1], winner)
        elif verdict_block(self.past) is not None or self._has_majority():
            yield "it has a verdict, but no vote fixed one"
        yield from self._rejections(winner)
        yield from self._named()
        yield from self._reset()

    def _ballots(self, found: dict[bytes, Ballot]) -> Iterator[str]:
        """Checks each vote against its calldata, and puts its ballot into `found` by its hash."""
        for log in self.past.find("VerdictVoted"):
            if log.transaction.function != "voteVerdict" or not (call := log.transaction.arguments):
                continue
            edge, ballot = log.args["edge"], _decode(call["ballot"])
            found[ballot.hash] = ballot
            if ballot.hash != log.args["ballotHash"]:
                yield f"VerdictVoted of edge {edge} is not what its transaction said"
            if call["seal"] != self.past.log.seal or self.memory not in (None, call["memoryHash"]):
                yield f"edge {edge} judged another cohort or memory than the round's"

    def _votes(self) -> dict[int, bytes]:
        return {args["edge"]: args["ballotHash"] for args in self.past.log.args("VerdictVoted")}

    def _has_majority(self) -> bool:
        votes = list(self._votes().values())
        return any(votes.count(vote) > self.past.seating.thresholds.faulty for vote in votes)

    def _count(self, fixed: Log) -> Iterator[str]:
        votes = self._votes()
        self.dissenters = {edge for edge, vote in votes.items() if vote != fixed.args["ballotHash"]}
        if (count := len(votes) - len(self.dissenters)) <= self.past.seating.thresholds.faulty:
            yield f"the fixed verdict has only {count} votes"

    def _effects(self, fixed: Log, winner: Ballot | None) -> Iterator[str]:
        """Checks that the verdict's events are those of the ballot that won."""
        past, args = self.past, fixed.args
        if not past.is_measured:
            yield "there is a verdict, but no distances"
        if self.memory not in (None, args["memoryHash"]):
            yield "the verdict rests on another memory than the rounds before it left"
        if winner is None:
            yield "no edge's transaction holds the ballot that was fixed"
            return
        if (args["weightsHash"], args["nextMemory"]) != (winner.weights_hash, winner.next_memory):
            yield "the verdict's commitments are not those of the ballot that won"
        ours, theirs = past.seating.ids_of(winner.flagged), past.seating.ids_of(past.log.flags)
        if ours != theirs:
            yield f"the ballot that won flags {ours}, but the chain {theirs}"
        aborted = any(log.transaction is fixed.transaction for log in past.find("RoundAborted"))
        if aborted != (winner.weights_hash == ABORT):
            yield f"the round {'was' if aborted else 'was not'} aborted, against the ballot"

    def _rejections(self, winner: Ballot | None) -> Iterator[str]:
        """The contract rejects failed proofs by itself, and wrong lengths by the ballot."""
        seating, rejected = self.past.seating, self.past.log.rejected
        expected = dict.fromkeys(self._failed_proofs(), _FAILED_PROOF)
        if winner:
            expected |= dict.fromkeys(winner.too_short, "direction too short")
            expected |= dict.fromkeys(winner.too_long, "direction too long")
        if expected != rejected:
            ours, theirs = seating.ids_of(expected), seating.ids_of(rejected)
            reasons = " for other reasons" if ours == theirs else ""
            yield f"the proofs and the ballot reject {ours}, but the chain {theirs}{reasons}"

    def _failed_proofs(self) -> list[Seat]:
        """By the validity values, which carry no pad, in the chunks that are resolved so far."""
        log, size = self.past.log, chunk_bytes(self.past.seating.thresholds.colluding)
        packed = bytearray(packed_size(len(log.cohort)))
        for chunk, part in log.resolved.items():
            packed[chunk * size : chunk * size + len(part)] = part
        validity = Measurements.unpack(bytes(packed)).validity
        return [seat for seat, values in zip(log.cohort, validity, strict=True) if values.any()]

    def _named(self) -> Iterator[str]:
        """A dissenter that was named for its shares already is not named again."""
        log = self.past.log
        for edge in sorted(self.dissenters - log.named.keys()):
            yield f"edge {edge} voted for another verdict, but was not named"
        for edge in sorted(log.named_for_verdict - self.dissenters):
            yield f"edge {edge} was named, but did not vote for another verdict"

    def _reset(self) -> Iterator[str]:
        yield from self.calls.mismatches("MemoryResetVoted", "voteReset")
        votes, was_reset = len(self.past.find("MemoryResetVoted")), self.past.find("MemoryReset")
        if bool(was_reset) != (votes > self.past.seating.thresholds.faulty):
            yield f"the memory {'was' if was_reset else 'was not'} reset, on {votes} votes"


def _decode(struct: Struct) -> Ballot:
    sets = (seats_in(struct[name]) for name in ("tooShort", "tooLong", "flagged"))
    too_short, too_long, flagged = sets
    return Ballot(too_short, too_long, flagged, struct["weightsHash"], struct["nextMemory"])
