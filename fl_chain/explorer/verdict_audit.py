"""Weighs a past round again, and compares that with the verdict on the chain."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from fl_chain.errors import InputError
from fl_chain.explorer.history import Round
from fl_chain.explorer.ledger import Ledger
from fl_chain.protocol.ballot import judge_sealed
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.parameters import Seat
from fl_chain.protocol.viewing import ViewingKey
from fl_chain.protocol.weighing import Judge, Terms, Weighing, weigh

_VERDICT_EVENTS = (
    *("WeightsFixed", "VerdictFixed", "NotesWritten"),
    *("ClientFlagged", "FilteringWeakened", "ModelCommitted"),
)
# Each of these calls emits one of its events, if it succeeds.
_RESULTS = {
    "filter": ("FilterPaused", "WeightsFixed", "RoundAborted"),
    "voteVerdict": ("VerdictVoted",),
}
_TALLY_RESULTS = {
    "serveTallies": ("ServingTallies",),
    "ask": ("RoundOpened",),
    "askForScores": ("RoundOpened",),
    "voteResult": ("ResultVoted",),
}


def verdict_block(past: Round) -> int | None:
    """The block in which a round's filter ran to its end, or should have. None for a round that
    is still under way, or that ended before the filter or at its deadline.

    Any weights or flags count, and so does an abort by a call of the filter. A call may go through
    another contract, so any abort of a measured round before its deadline counts too.
    """
    if given := past.find(*_VERDICT_EVENTS):
        return given[0].transaction.block
    seals, aborts = past.find("RoundSealed"), past.find("RoundAborted")
    if aborts and aborts[0].transaction.function in _RESULTS:
        return aborts[0].transaction.block
    if not aborts or not past.is_measured:
        return None
    deadline = seals[0].transaction.timestamp + past.seating.deadlines.resolve
    return aborts[0].transaction.block if aborts[0].transaction.timestamp <= deadline else None


def silent_calls(ledger: Ledger) -> Iterator[str]:
    """Finds calls that succeeded but show no result. They have lost their events, and perhaps with
    them a verdict or a tally."""
    expected = _RESULTS | _TALLY_RESULTS
    for sent in ledger.transactions:
        results = expected.get(sent.function) if sent.succeeded and sent.contract else None
        if results and not any(log.name in results for log in sent.logs):
            yield f"the transaction {sent.hash} called {sent.function}, but no event has its result"


def rejection_mismatches(past: Round) -> Iterator[str]:
    """Checks that a public round rejected exactly the clients whose proofs fail.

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


def memories(rounds: Iterable[Round]) -> Iterator[tuple[Round, Memory]]:
    """Each public round with the memory that it found, as the earlier rounds' events give it."""
    memory = Memory()
    for past in rounds:
        yield past, memory
        with suppress(InputError, ValueError, LookupError):  # the round's own audit reports it
            memory = past.brief.memory_after(past.seating, memory)


def verdict_mismatches(past: Round, name: str, rule: Judge, memory: Memory) -> Iterator[str]:
    """Compares a measured round's flags and weights with those of `rule`, which goes by `name`.
    A sealed round must have been unsealed, and its key then stands in for `memory`."""
    log = past.log
    if past.unsealed:
        expected = yield from _sealed(past, name, rule, past.unsealed.verdict.key)
    else:
        expected = yield from _public(past, name, rule, memory)
    if expected.filtering != log.filtering:
        yield f"filtering was reported as {log.filtering}"


def _public(past: Round, name: str, rule: Judge, memory: Memory) -> Generator[str, None, Weighing]:
    log, seating = past.log, past.seating
    expected = weigh(rule, Terms.of(seating), log.norms, log.cohort, log.measurements, memory)
    yield from _same_clients(past, f"{name} flags", expected.flags, log.flags)
    if expected.flags.keys() == log.flags.keys() and expected.flags != log.flags:
        yield f"{name} flags {seating.ids_of(log.flags)} too, but with other scores"
    ours, theirs = expected.weights, log.weights
    # Version 1 says whether it capped, but not whom.
    if seating.kind.version == 1 and ours and ours.capped and theirs and theirs.capped:
        ours = replace(ours, capped=theirs.capped)
    if ours != theirs:
        yield f"the weights or the step on the chain are not {name}'s"
    if expected.weights and expected.memory != log.memory_after(seating, memory):
        yield f"the notes on the chain are not {name}'s"
    return expected


def _sealed(past: Round, name: str, rule: Judge, key: ViewingKey) -> Generator[str, None, Weighing]:
    """Works out the ballot as an edge does, and holds the chain's commitments to it."""
    log, fixed = past.log, past.log.args("VerdictFixed")[-1]
    verdict = judge_sealed(rule, past.seating, key, log.measurements)
    ballot, expected = verdict.ballot, verdict.weighing
    if ballot.hash != fixed["ballotHash"]:
        votes = log.args("VerdictVoted")
        edges = sorted(vote["edge"] for vote in votes if vote["ballotHash"] == fixed["ballotHash"])
        yield f"edges {edges} fixed a verdict that is not {name}'s"
    yield from _same_clients(past, "the viewing key rejects", expected.rejected, log.rejected)
    yield from _same_clients(past, f"{name} flags", expected.flags, log.flags)
    if ballot.weights_hash != fixed["weightsHash"]:
        yield f"the weights, the step or the scores that the chain commits to are not {name}'s"
    if ballot.next_memory != fixed["nextMemory"]:
        yield f"the memory that the chain commits to is not {name}'s"
    return expected


def _same_clients(
    past: Round, doing: str, expected: Iterable[Seat], on_chain: Iterable[Seat]
) -> Iterator[str]:
    ours, theirs = past.seating.ids_of(expected), past.seating.ids_of(on_chain)
    if ours != theirs:
        yield f"{doing} {ours}, but the chain {theirs}"
