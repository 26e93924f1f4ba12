"""Typed bindings of `Tallies.sol`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.aggregation import AggregationContract
from fl_chain.chain.announced_keys import AnnouncedKeys, KeyAnnouncements
from fl_chain.chain.node import Node, address_from, to_hex
from fl_chain.chain.state import Status
from fl_chain.errors import Refusal
from fl_chain.protocol.identity import Identity, hash_words
from fl_chain.protocol.parameters import Address, Seat
from fl_chain.protocol.sealing import bitmap
from fl_chain.tallies.validation import Validation


@dataclass(frozen=True)
class Standing:
    """`ITallies.Standing`. Models go by their count of commits, and `best` starts as 0."""

    asked: int
    best: int
    since_best: int
    best_model: bytes
    panel: tuple[Address, ...]

    def is_out_of_patience(self, patience: int | None, more: int = 0) -> bool:
        """Whether the run is to stop, if so many `more` models are no better."""
        return patience is not None and self.best > 0 and self.since_best + more >= patience

    def has_stopped(self, tally: Status, federation: Status, patience: int | None) -> bool:
        """Whether the last model is scored, and the run ends with it."""
        is_scored = not tally.phase.running and self.asked >= federation.commits
        return is_scored and self.is_out_of_patience(patience)


@dataclass(frozen=True)
class Result:
    """What the edges vote for: the hash of a tally's sums, and what those say of a model."""

    sum_hash: bytes
    validation: Validation | None = None


def validation_in(args: Mapping[str, Any]) -> Validation | None:
    """The scores in a `TallyCommitted`. None for the owner's question, or for a report that honest
    edges did not write."""
    try:
        return Validation.decode(args["result"]["report"]) if args["commits"] else None
    except Refusal:
        return None


class TalliesContract(AggregationContract, KeyAnnouncements):
    """Reads a federation's tallies, and sends the transactions that play them."""

    def __init__(self, node: Node, address: Address, artifacts: Path = SHIPPED) -> None:
        super().__init__(node, address, Artifact("Tallies", artifacts), artifacts)

    @cached_property
    def announced_keys(self) -> AnnouncedKeys:
        return AnnouncedKeys(self)

    def standing(self, status: Status) -> Standing:
        found = self._call("standing", block=status.block)
        numbers = found["asked"], found["best"], found["sinceBest"]
        return Standing(*numbers, found["bestModel"], tuple(map(address_from, found["panel"])))

    def judges(self, status: Status) -> tuple[Address, ...]:
        """The edges that committed the last scores."""
        return tuple(map(address_from, self._call("judges", block=status.block)))

    def answer_to(self, subject: bytes, status: Status) -> tuple[int, bytes | None]:
        """The tally that accepted answers to the owner's question, or 0; and their sum's hash."""
        found = self._call("answerTo", subject, block=status.block)
        return found["number"], found["sumHash"] if any(found["sumHash"]) else None

    def accepted(self, status: Status) -> list[Seat]:
        """The seats whose answers may be summed."""
        events = self.log(status, "AnswersAccepted").args("AnswersAccepted")
        seats = list(events[-1]["clients"]) if events else []
        if hash_words(status.seal, bitmap(seats)) != status.weights_hash:
            raise Refusal("the chain changed while its accepted answers were read")
        return seats

    def validations(self, status: Status, first_block: int | None = None) -> dict[int, Validation]:
        """The scores of each model that this contract has tallied, by the count of commits."""
        topics = [to_hex(self.artifact.topic("TallyCommitted"))]
        first = self.registry.first_block() if first_block is None else first_block
        logs = self.node.logs([self.address], topics, first, status.block)
        events = (self.artifact.decode_log(log).args for log in logs)
        return {args["commits"]: found for args in events if (found := validation_in(args))}

    def ask(self, owner: Identity, subject: bytes, has_counts: bool) -> None:
        self._transact(owner, "ask", subject, has_counts)

    def ask_for_scores(self, sender: Identity) -> None:
        self._transact(sender, "askForScores")

    def vote(self, edge: Identity, status: Status, result: Result) -> None:
        validation = result.validation
        struct = {
            "sumHash": result.sum_hash,
            "isBest": bool(validation and validation.is_best),
            "report": validation.encode() if validation else b"",
        }
        self._transact(edge, "voteResult", status.round, status.weights_hash, struct)
