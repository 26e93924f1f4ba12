"""What became of each client in a round. Results, logs, `status`, the explorer and the audit all
read it from here, and this is where seats turn into the ids that people see."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from fl_chain.chain.round_log import RoundLog
from fl_chain.protocol.parameters import Address, ClientId, Seat, Seating

# The only events that `Outcomes` reads, so a caller need not fetch the large ones.
OUTCOME_EVENTS = (
    "ManifestRecorded",
    "RoundSealed",
    "ClientRejected",
    "ClientFlagged",
    "WeightsFixed",
    "WeightsCapped",
    "VerdictFixed",
)


class Outcome(StrEnum):
    """What became of a client in a round. The first two hold only until the round is sealed.
    `status --json` prints these values."""

    AWAITED = "not recorded yet"
    RECORDED = "recorded"
    ABSENT = "absent"
    REJECTED = "rejected"
    FLAGGED = "flagged"
    TOOK_PART = "took part"


@dataclass(frozen=True)
class ClientOutcome:
    """One client in one round. `rejection` says why a rejected one was, `score` belongs to a
    flagged one, and `weight_fraction` is None until the round has weights. `is_capped` says that
    the crowd floor lowered it. A sealed round shows none of these without its viewing key."""

    id: ClientId
    seat: Seat
    account: Address
    outcome: Outcome
    rejection: str | None
    score: float | None
    weight_fraction: float | None
    is_capped: bool


class Outcomes:
    """The outcome of every client that a round invited, in the order of their seats."""

    def __init__(self, seating: Seating, log: RoundLog) -> None:
        rejected, scores, weights = log.rejected, log.flagged, log.weights
        if log.has_cohort:
            usual, found = Outcome.ABSENT, dict.fromkeys(log.cohort, Outcome.TOOK_PART)
        else:
            usual, found = Outcome.AWAITED, dict.fromkeys(log.norms, Outcome.RECORDED)
        found |= dict.fromkeys(scores, Outcome.FLAGGED) | dict.fromkeys(rejected, Outcome.REJECTED)
        self.weight_fractions = weights.fractions if weights else None
        self._clients = [
            ClientOutcome(
                id=seating.id_of(seat),
                seat=seat,
                account=seating.account_of(seat),
                outcome=found.get(seat, usual),
                rejection=rejected.get(seat),
                score=None if log.hides_verdict else scores.get(seat),
                weight_fraction=self.weight_fractions[seat] if self.weight_fractions else None,
                is_capped=weights is not None and seat in weights.capped,
            )
            for seat in seating.seats
        ]
        self._by_account = {client.account: client for client in self._clients}

    def __iter__(self) -> Iterator[ClientOutcome]:
        return iter(self._clients)

    def of(self, account: Address) -> ClientOutcome | None:
        """This account's outcome, or None if the round did not invite it."""
        return self._by_account.get(account)

    @property
    def capped(self) -> list[ClientId]:
        return sorted(client.id for client in self if client.is_capped)

    def ids(self, outcome: Outcome) -> list[ClientId]:
        return sorted(client.id for client in self if client.outcome == outcome)
