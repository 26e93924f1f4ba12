"""Redoes the steps that rounds and tallies share from their calldata, and compares the events."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from fl_chain.chain.state import seats_in
from fl_chain.explorer.aggregation import Aggregation
from fl_chain.explorer.calls import Calls
from fl_chain.protocol.identity import manifest_digest, signed_by
from fl_chain.protocol.reconstruction import agreements
from fl_chain.protocol.sealing import attested_cohort, hash_records, hash_seal
from fl_chain.protocol.upload import Invitation

Past = TypeVar("Past", bound=Aggregation)


@dataclass
class AggregationAudit(Generic[Past]):
    """Checks the manifests, the cohort and the reconstruction, and notes what it meets on the way.

    `liars` are the edges whose posts are wrong, and `dissenters` those that voted for something
    else than was committed.
    """

    # What the edges post shares of, and what they vote for, in the words of a report.
    MEASURED: ClassVar[str]
    VOTED: ClassVar[str]

    past: Past
    calls: Calls
    signatures: int = 0
    liars: set[int] = field(default_factory=set)
    dissenters: set[int] = field(default_factory=set)

    def mismatches(self) -> Iterator[str]:
        """Yields a sentence for each failed check. The other fields fill in as it runs."""
        yield from self._manifests()
        yield from self._cohort()
        yield from self._measurements()

    def _manifests(self) -> Iterator[str]:
        seating = self.past.seating
        for log in self.past.find("ManifestRecorded"):
            if (call := self.calls.of(log)) is None:
                continue
            seat, norm, manifest = (log.args[key] for key in ("client", "norm", "manifestHash"))
            signed = manifest_digest(seating, self.past.number, seat, norm, manifest)
            offered = (e["r"] + e["vs"] for e in call.get("batch", []) if e["client"] == seat)
            self.signatures += 1
            if not any(signed_by(seating.account_of(seat), signed, s) for s in offered):
                client = seating.id_of(seat)
                yield f"client {client} did not sign the manifest and the norm that are recorded"

    def _cohort(self) -> Iterator[str]:
        yield from self.calls.mismatches("UploadsAttested", "attest", uploads="uploads")
        log, seating = self.past.log, self.past.seating
        attestations = (seats_in(args["uploads"]) for args in log.args("UploadsAttested"))
        attested = attested_cohort(attestations, seating.thresholds)
        cohort = sorted(log.norms.keys() & attested)
        if log.has_cohort and cohort != log.cohort:
            ours, theirs = seating.ids_of(cohort), seating.ids_of(log.cohort)
            yield f"the attestations give the cohort {ours}, but {theirs} was sealed"
        invitation = Invitation(seating, self.past.number, self.past.start_hash, opened_at=0)
        seal = hash_seal(hash_records(invitation, log.records), log.cohort)
        if log.has_cohort and seal != log.seal:
            yield "the seal is not the hash of the records and the cohort"

    def _measurements(self) -> Iterator[str]:
        yield from self.calls.mismatches("SharesPosted", "post", shares="shares")
        log = self.past.log
        agreed = {a.chunk: a for a in agreements(log.posts, self.past.seating.thresholds)}
        for chunk, measurements in log.resolved.items():
            if chunk not in agreed:
                yield f"{self.MEASURED} were reconstructed, though too few edges' shares agree"
            elif measurements != agreed[chunk].measurements():
                yield f"the {self.MEASURED} on the chain are not those that the edges' shares give"
        self.liars = {edge for agreement in agreed.values() for edge in agreement.liars()}
        for edge in log.named.keys() - log.named_for_verdict - self.liars:
            yield f"edge {edge} was named, but its shares are right"

    def _count(self, votes: Mapping[int, bytes], committed: bytes | None) -> Iterator[str]:
        """Checks that e + 1 of the edges' `votes` are for what was committed, if anything was."""
        if committed:
            self.dissenters = {edge for edge, vote in votes.items() if vote != committed}
            if (count := len(votes) - len(self.dissenters)) <= self.past.seating.thresholds.faulty:
                yield f"the committed {self.VOTED} has only {count} votes"
