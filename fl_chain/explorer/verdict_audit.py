"""Weighs a past round again, and compares that with the verdict on the chain."""

from collections.abc import Iterator

from fl_chain.explorer.history import Round
from fl_chain.explorer.ledger import Ledger
from fl_chain.protocol.weighing import Judge, Terms, weigh

_RESULTS = ("FilterPaused", "WeightsFixed", "RoundAborted")


def verdict_block(past: Round) -> int | None:
    """The block in which a round's filter ran to its end, or should have. None for a round that
    is still under way, or that ended before the filter or at its deadline.

    Any weights or flags count, and so does an abort by a call of the filter. A call may go through
    another contract, so any abort of a measured round before its deadline counts too.
    """
    if given := past.find("WeightsFixed", "ClientFlagged", "FilteringWeakened", "ModelCommitted"):
        return given[0].transaction.block
    seals, aborts = past.find("RoundSealed"), past.find("RoundAborted")
    if aborts and aborts[0].transaction.function == "filter":
        return aborts[0].transaction.block
    if not aborts or not past.is_measured:
        return None
    deadline = seals[0].transaction.timestamp + past.seating.deadlines.resolve
    return aborts[0].transaction.block if aborts[0].transaction.timestamp <= deadline else None


def silent_filters(ledger: Ledger) -> Iterator[str]:
    """A call of the filter that succeeds pauses, fixes weights or aborts. One that shows none of
    these has lost its events, and with them a verdict."""
    for sent in ledger.transactions:
        has_result = any(log.name in _RESULTS for log in sent.logs)
        if sent.succeeded and not has_result and sent.contract and sent.function == "filter":
            yield f"the transaction {sent.hash} ran the filter, but its events give no verdict"


def rejection_mismatches(past: Round) -> Iterator[str]:
    """Checks that a round rejected exactly the clients whose proofs fail.

    That needs no rule. A round without a verdict may have rejections too, if its rule paused.
    """
    log, seating = past.log, past.seating
    if not log.rejected and verdict_block(past) is None:
        return
    if not past.is_measured:
        yield "there is a verdict, but no distances"
        return
    passed = {log.cohort[position] for position in log.measurements.accepted()}
    failed, rejected = seating.ids_of(set(log.cohort) - passed), seating.ids_of(log.rejected)
    if failed != rejected:
        yield f"the proofs of {failed} fail, but {rejected} were rejected"


def verdict_mismatches(past: Round, name: str, rule: Judge) -> Iterator[str]:
    """Compares a measured round's flags and weights with those of `rule`, which goes by `name`."""
    log, seating = past.log, past.seating
    expected = weigh(rule, Terms.of(seating), log.norms, log.cohort, log.measurements)
    if expected.flags != log.flags:
        ours, theirs = seating.ids_of(expected.flags), seating.ids_of(log.flags)
        scores = " with other scores" if ours == theirs else ""
        yield f"{name} flags {ours}, but the chain {theirs}{scores}"
    if expected.weights != log.weights:
        yield f"the weights or the step on the chain are not {name}'s"
    if expected.filtering != log.filtering:
        yield f"filtering was reported as {log.filtering}"
