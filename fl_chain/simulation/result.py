"""What a committed round gave, in the caller's own units."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.state import RoundLog, Status
from fl_chain.errors import RoundFailed
from fl_chain.node.opening import Opening
from fl_chain.protocol.encoding import ONE, UNIT, Floats
from fl_chain.sharing.field import Integers


@dataclass(frozen=True)
class RoundResult:
    """Clients and edges are their indices, and arrays go by the order of `invited`.
    docs/python.md describes each field."""

    round: int
    model_hash: str
    flagged: list[int]
    rejected: list[int]
    absent: list[int]
    named: list[int]
    filtering: str
    gas: int
    upload_bytes: int
    invited: list[int] = field(repr=False)
    scores: dict[int, float] = field(repr=False)
    reasons: dict[int, str] = field(repr=False)
    seconds: dict[str, float] = field(repr=False)
    transactions: list[str] = field(repr=False)
    weights: Floats = field(repr=False)
    shares: Floats = field(repr=False)
    distances: Floats = field(repr=False)
    update: Floats = field(repr=False)
    integer_sum: Integers = field(repr=False)
    log: RoundLog = field(repr=False)


@dataclass
class Tally:
    """What only the simulation, and not the chain, knows of a round."""

    first_transaction: int
    excuses: dict[int, str] = field(default_factory=dict)
    upload_bytes: int = 0
    seconds: dict[str, float] = field(default_factory=dict)


def summarise(
    contract: FederationContract, status: Status, openings: Sequence[Opening], tally: Tally
) -> RoundResult:
    """Reads a round that is over. Raises `RoundFailed` if it was aborted."""
    log, clients = contract.log(status), len(status.roster.clients)
    ids = status.roster.ids
    absent = sorted(ids[seat] for seat in range(clients) if seat not in status.cohort)
    unheld = "too few edges hold a sound upload from it"
    reasons = {client: tally.excuses.get(client, unheld) for client in absent}
    reasons |= {ids[seat]: reason for seat, reason in log.rejected.items()}
    if log.abort_reason:
        raise RoundFailed(f"round {status.round} was aborted: {log.abort_reason}{list_by(reasons)}")

    opened = [o.outcome for o in openings if o.outcome and o.round == status.round]
    outcome = next(outcome for outcome in opened if outcome.model.hash == status.model_hash)
    weights, norms = outcome.weights, log.norms
    on_updates = np.zeros(clients)
    for client in status.cohort:
        on_updates[client] = weights.scale * weights.integers[client] * UNIT * ONE / norms[client]
    sent = contract.node.sent[tally.first_transaction :]
    return RoundResult(
        round=status.round,
        model_hash=status.model_hash.hex(),
        flagged=sorted(ids[seat] for seat in log.flagged),
        rejected=sorted(ids[seat] for seat in log.rejected),
        absent=absent,
        named=sorted(log.named),
        filtering=log.filtering,
        gas=sum(transaction.gas for transaction in sent),
        upload_bytes=tally.upload_bytes,
        invited=list(ids),
        scores={ids[seat]: score for seat, score in log.flagged.items()},
        reasons=reasons,
        seconds=dict(tally.seconds),
        transactions=[transaction.hash for transaction in sent],
        weights=on_updates,
        shares=np.array(weights.integers) / sum(weights.integers),
        distances=log.distances(clients),
        update=outcome.update,
        integer_sum=outcome.total,
        log=log,
    )


def list_by(reasons: dict[int, str]) -> str:
    """Each reason once, after the clients that it applies to."""
    clients: dict[str, list[str]] = {}
    for client, reason in reasons.items():
        clients.setdefault(reason, []).append(str(client))
    return "".join(f"; client {', '.join(who)}: {reason}" for reason, who in clients.items())
