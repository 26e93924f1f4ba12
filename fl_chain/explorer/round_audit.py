"""Redoes one round from its calldata, and compares that with its events."""

from collections.abc import Iterator

from fl_chain.explorer.aggregation_audit import AggregationAudit
from fl_chain.explorer.history import Round


class RoundAudit(AggregationAudit[Round]):
    """Checks everything of a round but its verdict."""

    MEASURED, VOTED = "distances", "model"

    def mismatches(self) -> Iterator[str]:
        yield from super().mismatches()
        yield from self._votes()

    def _votes(self) -> Iterator[str]:
        yield from self.calls.mismatches("ModelVoted", "vote", modelHash="nextModel")
        past, fixed = self.past, self.past.log.weights_hash
        for log in past.find("ModelVoted"):
            call = log.transaction.arguments
            if fixed is None or (call and call.get("weightsHash") != fixed):
                yield f"edge {log.args['edge']} voted on other weights than the round's"
        votes = {args["edge"]: args["modelHash"] for args in past.log.args("ModelVoted")}
        yield from self._count(votes, past.model_hash)
