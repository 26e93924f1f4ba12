"""Redoes one round from its calldata, and compares that with its events."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fl_chain.chain.node import to_hex
from fl_chain.chain.state import members
from fl_chain.explorer.history import Round
from fl_chain.explorer.ledger import Log
from fl_chain.protocol.identity import manifest_digest, signed_by
from fl_chain.protocol.measurements import chunk_bytes, pack_words, unpack_words
from fl_chain.protocol.rules import RULES, crowd_floor, filtering, meets_floor
from fl_chain.protocol.verdict import Cohort
from fl_chain.sharing.shamir import find_agreement, interpolate, lies_on


@dataclass
class RoundAudit:
    """`liars` are the edges whose posts are wrong, and `dissenters` those that voted for another
    model. `indirect` counts events whose calldata went through another contract."""

    past: Round
    rule: str
    signatures: int = 0
    indirect: int = 0
    liars: set[int] = field(default_factory=set)
    dissenters: set[int] = field(default_factory=set)

    def mismatches(self) -> Iterator[str]:
        yield from self._manifests()
        yield from self._cohort()
        yield from self.distances()
        yield from self._verdict()
        yield from self._votes()

    def _call(self, log: Log) -> dict[str, Any] | None:
        self.indirect += log.record.arguments is None
        return log.record.arguments

    def _as_called(self, name: str, function: str, **same: str) -> Iterator[str]:
        """An edge's events must come from its own transactions, and say what those said."""
        seen = set()
        for log in self.past.find(name):
            edge, call = log.args["edge"], self._call(log)
            if edge in seen:
                yield f"edge {edge} has two of {name}"
            seen.add(edge)
            if call is None:
                continue
            if log.record.sender != to_hex(self.past.roster.edges[edge].account):
                yield f"{name} of edge {edge} was sent by another account"
            said = log.record.function == function and call["number"] == self.past.number
            if not said or any(log.args[ours] != call[theirs] for ours, theirs in same.items()):
                yield f"{name} of edge {edge} is not what its transaction said"

    def _manifests(self) -> Iterator[str]:
        roster = self.past.roster
        for log in self.past.find("ManifestRecorded"):
            if (call := self._call(log)) is None:
                continue
            client, norm, manifest = (log.args[key] for key in ("client", "norm", "manifestHash"))
            signed = manifest_digest(roster, self.past.number, client, norm, manifest)
            offered = (e["r"] + e["vs"] for e in call.get("batch", []) if e["client"] == client)
            self.signatures += 1
            if not any(signed_by(roster.clients[client], signed, s) for s in offered):
                yield f"client {client} did not sign the manifest and the norm that are recorded"

    def _cohort(self) -> Iterator[str]:
        yield from self._as_called("UploadsAttested", "attest", uploads="uploads")
        log, counts = self.past.log, self.past.roster.thresholds
        votes = Counter(c for args in log.args("UploadsAttested") for c in members(args["uploads"]))
        cohort = sorted(c for c in log.norms if votes[c] > counts.colluding + counts.faulty)
        if log.args("RoundSealed") and cohort != log.cohort:
            yield f"the attestations give the cohort {cohort}, but {log.cohort} was sealed"

    def distances(self) -> Iterator[str]:
        yield from self._as_called("SharesPosted", "post", shares="shares")
        log, counts = self.past.log, self.past.roster.thresholds
        degree, size = 2 * counts.colluding, chunk_bytes(counts.colluding)
        resolved = {a["chunk"]: a["measurements"] for a in log.args("DistancesReconstructed")}
        length = max(map(len, log.posts.values()), default=0)
        for chunk in sorted({*range(-(-length // size)), *resolved}):
            posts = {k: unpack_words(post[chunk * size :][:size]) for k, post in log.posts.items()}
            if agreed := find_agreement(posts, degree, counts.faulty):
                basis = agreed[: degree + 1]
                self.liars |= {edge for edge in posts if not lies_on(posts, basis, edge)}
                values = pack_words(interpolate({edge: posts[edge] for edge in basis}))
                if resolved.get(chunk, values) != values:
                    yield "the distances on the chain are not those that the edges' shares give"
            elif chunk in resolved:
                yield "distances were reconstructed, though too few edges' shares agree"
        for edge in log.named.keys() - self.liars:
            yield f"edge {edge} was named, but its shares are right"

    def _verdict(self) -> Iterator[str]:
        past, log, hostile = self.past, self.past.log, self.past.roster.thresholds.hostile
        weights = log.weights
        if not past.is_measured:
            if weights or log.flagged or log.rejected:
                yield "there is a verdict, but no distances"
            return
        if weights is None and "too few" not in (log.abort_reason or ""):
            return  # the rule has not run, or not to its end
        positions = log.measurements.accepted()
        accepted = [log.cohort[position] for position in positions]
        if sorted(log.rejected) != (failed := sorted(set(log.cohort) - set(accepted))):
            yield f"the proofs of {failed} fail, but {sorted(log.rejected)} were rejected"
        if weights and not meets_floor(weights.integers, hostile):
            yield "the weights miss the crowd floor"
        if weights and log.filtering != filtering(len(accepted), hostile):
            yield f"filtering was reported as {log.filtering}"
        if (rule := RULES.get(self.rule)) is None:
            return

        flags, expected = {}, None
        if len(accepted) >= rule.min_clients(hostile):
            norms, sizes = ([of[c] for c in accepted] for of in (log.norms, past.seating.sizes))
            verdict = rule.twin(Cohort(hostile, norms, sizes, log.measurements.keep(positions)))
            flags = {accepted[position]: score for position, score in verdict.flags.items()}
            if floored := crowd_floor(verdict.weights, hostile):
                by_client = dict(zip(accepted, floored[0], strict=True))
                integers = tuple(by_client.get(c, 0) for c in range(len(past.roster.clients)))
                expected = (integers, verdict.step, floored[1])
        if flags != (found := {a["client"]: a["score"] for a in log.args("ClientFlagged")}):
            other = " with other scores" * (flags.keys() == found.keys())
            yield f"the rule flags {sorted(flags)}, but the chain {sorted(found)}{other}"
        if expected != (weights and (weights.integers, weights.step, weights.capped)):
            yield "the weights or the step on the chain are not the rule's"

    def _votes(self) -> Iterator[str]:
        yield from self._as_called("ModelVoted", "vote", modelHash="nextModel")
        past, weights = self.past, self.past.log.weights
        for log in past.find("ModelVoted"):
            call = log.record.arguments
            if weights is None or (call and call.get("weightsHash") != weights.hash):
                yield f"edge {log.args['edge']} voted on other weights than the round's"
        if past.model_hash:
            votes = {args["edge"]: args["modelHash"] for args in past.log.args("ModelVoted")}
            self.dissenters = {edge for edge, vote in votes.items() if vote != past.model_hash}
            if (count := len(votes) - len(self.dissenters)) <= past.roster.thresholds.faulty:
                yield f"the committed model has only {count} votes"
