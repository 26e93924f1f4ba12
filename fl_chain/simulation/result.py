"""What a committed round gave, in the caller's own units."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.outcomes import Outcome, Outcomes
from fl_chain.chain.round_log import RoundLog
from fl_chain.chain.state import Status
from fl_chain.errors import RoundFailed
from fl_chain.node.opening import Opening
from fl_chain.protocol.encoding import ONE, UNIT, Floats
from fl_chain.protocol.parameters import ClientId
from fl_chain.sharing.field import Integers


@dataclass(frozen=True)
class RoundResult:
    """The outcome of one committed round. docs/python.md describes each field.

    Clients are given by id and edges by index. Arrays over clients go by the order of `invited`.
    """

    round: int
    model_hash: str
    flagged: list[ClientId]
    capped: list[ClientId]
    rejected: list[ClientId]
    absent: list[ClientId]
    named: list[int]
    filtering: str
    gas: int
    upload_bytes: int
    invited: list[ClientId] = field(repr=False)
    scores: dict[ClientId, float] = field(repr=False)
    reasons: dict[ClientId, str] = field(repr=False)
    seconds: dict[str, float] = field(repr=False)
    transactions: list[str] = field(repr=False)
    weights: Floats = field(repr=False)
    shares: Floats = field(repr=False)
    distances: Floats = field(repr=False)
    update: Floats = field(repr=False)
    integer_sum: Integers = field(repr=False)
    log: RoundLog = field(repr=False)


@dataclass
class RoundTrace:
    """What only the simulation, and not the chain, knows of a round."""

    first_transaction: int
    absence_reasons: dict[ClientId, str] = field(default_factory=dict)
    upload_bytes: int = 0
    seconds: dict[str, float] = field(default_factory=dict)


def summarise(
    contract: FederationContract,
    status: Status,
    log: RoundLog,
    openings: Sequence[Opening],
    trace: RoundTrace,
) -> RoundResult:
    """Builds the result of a round that is over. Raises `RoundFailed` if it was aborted."""
    seating = status.seating
    outcomes = Outcomes(seating, log)
    absent = outcomes.ids(Outcome.ABSENT)
    unheld = "too few edges hold a sound upload from it"
    reasons = {client: trace.absence_reasons.get(client, unheld) for client in absent}
    reasons |= {client.id: client.rejection for client in outcomes if client.rejection}
    if log.abort_reason:
        raise RoundFailed(f"round {status.round} was aborted: {log.abort_reason}{list_by(reasons)}")

    sums = [o.opened for o in openings if o.opened and o.round == status.round]
    opened = next(opened for opened in sums if opened.model.hash == status.model_hash)
    weights, norms = opened.weights, log.norms
    on_updates = np.zeros(len(seating.seats))
    for seat in status.cohort:
        on_updates[seat] = weights.scale * weights.integers[seat] * UNIT * ONE / norms[seat]
    sent = contract.node.sent[trace.first_transaction :]
    return RoundResult(
        round=status.round,
        model_hash=status.model_hash.hex(),
        flagged=outcomes.ids(Outcome.FLAGGED),
        capped=outcomes.capped,
        rejected=outcomes.ids(Outcome.REJECTED),
        absent=absent,
        named=sorted(log.named),
        filtering=log.filtering,
        gas=sum(transaction.gas for transaction in sent),
        upload_bytes=trace.upload_bytes,
        invited=list(seating.ids),
        scores={client.id: client.score for client in outcomes if client.score is not None},
        reasons=reasons,
        seconds=dict(trace.seconds),
        transactions=[transaction.hash for transaction in sent],
        weights=on_updates,
        shares=np.array(weights.fractions),
        distances=log.distances(len(seating.seats)),
        update=opened.update,
        integer_sum=opened.total,
        log=log,
    )


def list_by(reasons: dict[ClientId, str]) -> str:
    """Formats reasons for the end of an error message: each once, after the clients that it
    fits."""
    clients: dict[str, list[str]] = {}
    for client, reason in reasons.items():
        clients.setdefault(reason, []).append(str(client))
    return "".join(f"; client {', '.join(who)}: {reason}" for reason, who in clients.items())
