"""The steps that an edge takes in a round and in a tally alike, and when each is its turn."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence

from fl_chain.chain.finality import Finality
from fl_chain.chain.state import Phase, Status
from fl_chain.errors import Refusal, Reverted
from fl_chain.node.aggregation_state import AggregationState
from fl_chain.node.scheduler import Scheduler, SequentialScheduler
from fl_chain.protocol.parameters import Seat
from fl_chain.protocol.reconstruction import Agreement, agreements
from fl_chain.protocol.sealing import hash_records, hash_seal
from fl_chain.protocol.upload import HeldUpload

logger = logging.getLogger(__name__)

_LONGEST_TURN_SECONDS = 30

Duty = Callable[[Status], bool]


class EdgeSteps(ABC):
    """Takes uploads as far as their reconstructed measurements.

    Call `step` again and again. Each call works from the chain's state alone, so an edge can be
    restarted at any point. It acts on a seal, or weights, only once they are final by
    `confirmations`: a `Finality`, or a count of blocks. `awaiting_blocks` says that the last call
    was held up by that.
    """

    def __init__(
        self, state: AggregationState, confirmations: Finality | int, scheduler: Scheduler | None
    ) -> None:
        self.state, self.identity, self.contract = state, state.identity, state.contract
        self.transport = state.transport
        self.awaiting_blocks = False
        self.finality = Finality(confirmations) if isinstance(confirmations, int) else confirmations
        self._scheduler = scheduler or SequentialScheduler()
        self._checked_for_liars = (0, b"")

    def step(self) -> bool:
        """Does one thing that is due, if it can. False means that it must wait for others."""
        status, self.awaiting_blocks = self.state.refresh(), False
        for duty in self._duties():
            try:
                if duty(status):
                    return True
            except (Refusal, Reverted) as obstacle:
                # Mostly a peer that is behind, or one that got there first.
                logger.info("%s: %s", status.name, obstacle)
        return False

    def confirmed(self, status: Status) -> Status | None:
        """The status as of the last block that this edge takes to be final."""
        return self.contract.confirmed(status, self.finality)

    def has_turn(self, status: Status, task: Hashable) -> bool:
        """Whether to do now a task that any edge may do. They wait in turn, or all would pay."""
        wait = self._place_in_line(status) * _turn_seconds(status)
        return self._scheduler.may_begin((status.round, status.opened_at, task), wait)

    @abstractmethod
    def _duties(self) -> Sequence[Duty]:
        """What `step` tries, in order."""

    @abstractmethod
    def _measure(self, status: Status, edge: int) -> bytes:
        """Its shares of the cohort's measurements, as the contract takes them."""

    @abstractmethod
    def _conclude(self, status: Status) -> bool:
        """Takes a step after the measurements are reconstructed."""

    def _play(self, status: Status) -> bool:
        if not status.phase.running or self.state.index is None:
            return False
        inbox = self.state.inbox_of(status.round)
        match status.phase:
            case Phase.RECORDING:
                return inbox.spread(self._scheduler) or self._record(status)
            case Phase.ATTESTING:
                return inbox.spread(self._scheduler) or self._attest(status)
            case Phase.RESOLVING:
                unresolved = (a for a in self._agreements(status) if a.chunk not in status.resolved)
                agreement = next(unresolved, None)
                return self._resolve(status, agreement) if agreement else self._post(status)
        return self._conclude(status)

    def _record(self, status: Status) -> bool:
        """Records the uploads in one batch, once it completes the round or no more can come."""
        inbox = self.state.inbox_of(status.round)
        missing = sorted(set(inbox.held) - set(status.recorded))
        completes = len(missing) + len(status.recorded) == len(status.seating.clients)
        if not missing or not (completes or status.now > inbox.invitation.upload_by):
            return False
        if not self.has_turn(status, "record"):
            return False
        self.contract.record(self.identity, status.round, list(map(inbox.upload, missing)))
        return True

    def _attest(self, status: Status) -> bool:
        """Tells the contract which of the recorded uploads this edge holds."""
        if self.state.index in status.attested:
            return False
        inbox, recorded = self.state.inbox_of(status.round), self._recorded(status)
        held = [
            seat for seat, manifest_hash in recorded.items() if inbox.holds(seat, manifest_hash)
        ]
        # Until then, an honest client's upload may still be on its way here.
        if len(held) < len(recorded) and status.now <= inbox.invitation.record_by:
            return False
        self.contract.attest(self.identity, status, held)
        return True

    def _post(self, status: Status) -> bool:
        if self.state.index in status.posted or not self._is_confirmed(status, "seal"):
            return False
        if not self._is_needed(status, degree=2 * status.seating.thresholds.colluding):
            return False
        edge = self.state.inbox_of(status.round).edge
        self.contract.post(self.identity, status, self._measure(status, edge))
        return True

    def _resolve(self, status: Status, agreement: Agreement) -> bool:
        if not self.has_turn(status, "resolve"):
            return False
        self.contract.resolve(self.identity, status.round, agreement)
        return True

    def _name_liars(self, status: Status) -> bool:
        """Challenges wrong posts, in the last round whose posts are all in. That may be the round
        before this one, as a liar could open the next at once to escape."""
        number = status.round - (status.phase < Phase.OPENING)
        is_current = number == status.round
        checked = (number, status.seal if is_current else self._checked_for_liars[1])
        if number < 1 or checked == self._checked_for_liars or self.state.index is None:
            return False
        posted = status if is_current else self.contract.past(number)
        for agreement in self._agreements(posted):
            for liar in sorted(agreement.liars() - set(posted.named)):
                if not self.has_turn(posted, ("name", liar)):
                    return False
                self.contract.challenge(self.identity, number, agreement, liar)
                return True
        self._checked_for_liars = checked
        return False

    def _enforce_deadline(self, status: Status) -> bool:
        if status.phase == Phase.RECORDING or not status.deadlines:
            return False
        if status.now <= status.deadlines[-1] or self.state.index is None:
            return False
        if not self.has_turn(status, ("advance", status.phase)):
            return False
        self.contract.advance(self.identity, status.round)
        return True

    def _is_needed(self, status: Status, degree: int) -> bool:
        """Whether to compute a share of this degree. degree + 1 + e shares settle a value, so the
        other edges save the work and the gas, unless one of those is silent or lies."""
        if self._place_in_line(status) <= degree + status.seating.thresholds.faulty:
            return True
        task = (status.round, status.opened_at, status.phase)
        return self._scheduler.must_stand_in(task, 2 * _turn_seconds(status))

    def _place_in_line(self, status: Status) -> int:
        """How many edges go before this one. The order rotates with the round."""
        return ((self.state.index or 0) - status.round + 1) % len(status.seating.edges)

    def _is_confirmed(self, status: Status, field: str) -> bool:
        confirmed = self.confirmed(status)
        self.awaiting_blocks = getattr(confirmed, field, None) != getattr(status, field)
        return not self.awaiting_blocks

    def _agreements(self, status: Status) -> Iterator[Agreement]:
        thresholds = status.seating.thresholds
        if len(status.posted) > 2 * thresholds.colluding + thresholds.faulty:
            yield from agreements(self.contract.log(status, "SharesPosted").posts, thresholds)

    def _cohort(self, status: Status) -> list[HeldUpload]:
        # The pads and the shares of zero are fresh only as long as one seal means one cohort.
        if hash_seal(status.records, status.cohort) != status.seal:
            raise Refusal("the RPC node reports a cohort that is not the seal's")
        recorded = self._recorded(status)
        wanted = {seat: recorded[seat] for seat in status.cohort}
        return self.state.inbox_of(status.round).complete(wanted)

    def _recorded(self, status: Status) -> dict[Seat, bytes]:
        """The recorded manifests' hashes. They are checked against the contract's running hash,
        as shares of the uploads on another branch of the chain would get this edge named."""
        log = self.contract.log(status, "ManifestRecorded")
        if hash_records(status.invitation, log.records) != status.records:
            raise Refusal("the chain changed while its records were read")
        return log.manifest_hashes


def _turn_seconds(status: Status) -> float:
    """So short that all edges have had their turn within half of the relay time."""
    seating = status.seating
    return min(seating.deadlines.relay / (2 * len(seating.edges)), _LONGEST_TURN_SECONDS)
