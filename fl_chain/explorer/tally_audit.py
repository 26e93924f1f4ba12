"""Redoes one tally from its calldata, and compares that with its events."""

from collections.abc import Iterator
from dataclasses import dataclass

from fl_chain.explorer.aggregation_audit import AggregationAudit
from fl_chain.explorer.ledger import TalliesState
from fl_chain.explorer.tally import Tally, hash_result
from fl_chain.protocol.identity import hash_words
from fl_chain.protocol.sealing import bitmap
from fl_chain.tallies.form import fewest_sites, pooled_among
from fl_chain.tallies.validation import Validation


@dataclass(kw_only=True)
class TallyAudit(AggregationAudit[Tally]):
    """Checks all that the chain shows of a tally. Its sum is not there, so its scores rest on the
    edges' votes.

    `model` is the hash that its round committed, if it has a round. `before` is the state that it
    found, or None where a predecessor left that and cannot be asked.
    """

    MEASURED, VOTED = "validity values", "result"

    model: bytes | None
    before: TalliesState | None

    def mismatches(self) -> Iterator[str]:
        yield from self._subject()
        yield from super().mismatches()
        yield from self._accepted()
        yield from self._panel()
        yield from self._votes()
        yield from self._result()

    def _subject(self) -> Iterator[str]:
        past, opening = self.past, self.past.logs[0]
        if past.commits and past.start_hash != self.model:
            yield f"its subject is not model {past.commits}, the last that was committed"
        if past.commits and self.before and past.commits <= self.before.standing.asked:
            yield f"model {past.commits} had been put to the sites already"
        if (call := self.calls.of(opening)) is not None:
            said = opening.transaction.function, call.get("subject")
            if said != (("askForScores", None) if past.commits else ("ask", past.start_hash)):
                yield "it is not the tally that its transaction asked for"

    def _accepted(self) -> Iterator[str]:
        """Exactly the answers whose validity values are zero count, and only if they are enough."""
        past, seating = self.past, self.past.seating
        if not past.is_measured:
            if past.accepted:
                yield "answers were accepted, but there are no validity values"
            return
        valid, accepted = seating.ids_of(past.valid), seating.ids_of(past.accepted)
        needed = fewest_sites(seating.thresholds)
        if accepted and len(accepted) < needed:
            yield f"only {len(accepted)} answers were accepted, where a sum needs {needed}"
        if accepted != valid and (accepted or len(valid) >= needed):
            yield f"the answers of {valid} are valid, but {accepted} were accepted"

    def _panel(self) -> Iterator[str]:
        if self.past.find("PanelFixed"):
            if self.before and self.before.standing.panel:
                yield "it fixed a second panel"
            if self.past.panel != self.past.answered:
                yield "the panel that it fixed is not the sites that answered"

    def _votes(self) -> Iterator[str]:
        yield from self.calls.mismatches("ResultVoted", "voteResult")
        past, votes = self.past, {}
        answers = hash_words(past.log.seal, bitmap(past.accepted)) if past.accepted else None
        for log in past.find("ResultVoted"):
            edge, call = log.args["edge"], log.transaction.arguments
            votes[edge] = log.args["resultHash"]
            if answers is None or (call and call.get("weightsHash") != answers):
                yield f"edge {edge} voted on other answers than those accepted"
            if call and hash_result(call["result"]) != votes[edge]:
                yield f"ResultVoted of edge {edge} is not what its transaction said"
        yield from self._count(votes, past.result_hash)
        most = max(map(list(votes.values()).count, votes.values()), default=0)
        if most > past.seating.thresholds.faulty and not past.committed:
            yield f"{most} edges voted alike, but no result was committed"

    def _result(self) -> Iterator[str]:
        past = self.past
        if (committed := past.committed) is None:
            return
        if committed["commits"] != past.commits:
            yield f"its result is for model {committed['commits']}, not {past.commits}"
        elif past.validation:
            yield from self._report(past.validation, committed["result"]["isBest"])
        elif past.commits:
            yield "the edges committed a report that cannot be read"

    def _report(self, report: Validation, is_best: bool) -> Iterator[str]:
        """The contract never reads a report, so e + 1 edges could commit one that belies it."""
        past = self.past
        if report.is_best != is_best:
            yield "the report and the contract differ on whether the model is the best"
        if self.before is None:
            return
        standing, answered = past.standing_during(self.before), past.answered
        if not standing.best and not is_best:
            yield "the first model to be scored is not counted as the best"
        pooled = pooled_among(answered, standing.panel, past.seating.thresholds)
        ours, theirs = (bool(pooled), len(pooled or answered)), (report.pooled, report.sites)
        if ours != theirs:
            yield f"the report has {_whose(*theirs)}, but the answers give {_whose(*ours)}"


def _whose(pooled: bool, sites: int) -> str:
    return f"the pooled scores of {sites} sites" if pooled else f"the middle of {sites} sites"
