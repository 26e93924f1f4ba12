"""Redoes one round from its calldata, and compares that with its events."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fl_chain.chain.node import to_hex
from fl_chain.chain.state import seats_in
from fl_chain.explorer.history import Round
from fl_chain.explorer.ledger import Log
from fl_chain.protocol.identity import manifest_digest, signed_by
from fl_chain.protocol.reconstruction import agreements
from fl_chain.protocol.sealing import attested_cohort


@dataclass
class RoundAudit:
    """Checks everything of a round but its verdict, and notes what it meets on the way.

    `liars` are the edges whose posts are wrong, and `dissenters` those that voted for another
    model. `indirect` counts events whose calldata went through another contract.
    """

    past: Round
    signatures: int = 0
    indirect: int = 0
    liars: set[int] = field(default_factory=set)
    dissenters: set[int] = field(default_factory=set)

    def mismatches(self) -> Iterator[str]:
        """Yields a sentence for each failed check. The other fields fill in as it runs."""
        yield from self._manifests()
        yield from self._cohort()
        yield from self._distances()
        yield from self._votes()

    def _call(self, log: Log) -> dict[str, Any] | None:
        self.indirect += log.transaction.arguments is None
        return log.transaction.arguments

    def _as_called(self, name: str, function: str, **same: str) -> Iterator[str]:
        """Checks that each edge's event `name` came from its own call of `function`. `same` maps
        the event's arguments to those of the call that they must equal."""
        seen = set()
        for log in self.past.find(name):
            edge, call = log.args["edge"], self._call(log)
            if edge in seen:
                yield f"edge {edge} has two of {name}"
            seen.add(edge)
            if call is None:
                continue
            if log.transaction.sender != to_hex(self.past.seating.edges[edge].account):
                yield f"{name} of edge {edge} was sent by another account"
            said = log.transaction.function == function and call["number"] == self.past.number
            if not said or any(log.args[ours] != call[theirs] for ours, theirs in same.items()):
                yield f"{name} of edge {edge} is not what its transaction said"

    def _manifests(self) -> Iterator[str]:
        seating = self.past.seating
        for log in self.past.find("ManifestRecorded"):
            if (call := self._call(log)) is None:
                continue
            seat, norm, manifest = (log.args[key] for key in ("client", "norm", "manifestHash"))
            signed = manifest_digest(seating, self.past.number, seat, norm, manifest)
            offered = (e["r"] + e["vs"] for e in call.get("batch", []) if e["client"] == seat)
            self.signatures += 1
            if not any(signed_by(seating.account_of(seat), signed, s) for s in offered):
                client = seating.id_of(seat)
                yield f"client {client} did not sign the manifest and the norm that are recorded"

    def _cohort(self) -> Iterator[str]:
        yield from self._as_called("UploadsAttested", "attest", uploads="uploads")
        log, seating = self.past.log, self.past.seating
        attestations = (seats_in(args["uploads"]) for args in log.args("UploadsAttested"))
        attested = attested_cohort(attestations, seating.thresholds)
        cohort = sorted(log.norms.keys() & attested)
        if log.has_cohort and cohort != log.cohort:
            ours, theirs = seating.ids_of(cohort), seating.ids_of(log.cohort)
            yield f"the attestations give the cohort {ours}, but {theirs} was sealed"

    def _distances(self) -> Iterator[str]:
        yield from self._as_called("SharesPosted", "post", shares="shares")
        log = self.past.log
        agreed = {a.chunk: a for a in agreements(log.posts, self.past.seating.thresholds)}
        for chunk, measurements in log.resolved.items():
            if chunk not in agreed:
                yield "distances were reconstructed, though too few edges' shares agree"
            elif measurements != agreed[chunk].measurements():
                yield "the distances on the chain are not those that the edges' shares give"
        self.liars = {edge for agreement in agreed.values() for edge in agreement.liars()}
        for edge in log.named.keys() - self.liars:
            yield f"edge {edge} was named, but its shares are right"

    def _votes(self) -> Iterator[str]:
        yield from self._as_called("ModelVoted", "vote", modelHash="nextModel")
        past, fixed = self.past, self.past.log.weights_hash
        for log in past.find("ModelVoted"):
            call = log.transaction.arguments
            if fixed is None or (call and call.get("weightsHash") != fixed):
                yield f"edge {log.args['edge']} voted on other weights than the round's"
        if past.model_hash:
            votes = {args["edge"]: args["modelHash"] for args in past.log.args("ModelVoted")}
            self.dissenters = {edge for edge, vote in votes.items() if vote != past.model_hash}
            if (count := len(votes) - len(self.dissenters)) <= past.seating.thresholds.faulty:
                yield f"the committed model has only {count} votes"
