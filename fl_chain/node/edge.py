"""An edge: follows the chain, and takes whatever step of the protocol is due."""

import logging
from collections.abc import Hashable, Iterator

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.finality import Finality
from fl_chain.chain.state import Phase, Status
from fl_chain.errors import Refusal, Reverted
from fl_chain.node.consent import AnyTerms, Consent
from fl_chain.node.edge_state import KEPT_MODELS, EdgeState
from fl_chain.node.handler import RequestHandler
from fl_chain.node.opening import Opening
from fl_chain.node.scheduler import Scheduler, SequentialScheduler
from fl_chain.node.sealed_judge import SealedJudge
from fl_chain.node.storage import Storage
from fl_chain.node.transport import Transport, fetch_model
from fl_chain.protocol.crowd_floor import meets_floor
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.messages import write_words
from fl_chain.protocol.parameters import Seat
from fl_chain.protocol.reconstruction import Agreement, agreements
from fl_chain.protocol.sealing import hash_records, hash_seal
from fl_chain.protocol.shares import measure, share_of_sum
from fl_chain.protocol.upload import HeldUpload
from fl_chain.protocol.weighing import Terms, Weights

logger = logging.getLogger(__name__)

_LONGEST_TURN_SECONDS = 30


class Edge:
    """One edge, made of its `state`, the `handler` that answers requests, and its own steps.

    Call `step` again and again. Each call works from the chain's state alone, so an edge can be
    restarted at any point. It acts on a seal, or weights, only once they are final by
    `confirmations`: a `Finality`, or a count of blocks. `awaiting_blocks` says that the last call
    was held up by that.
    """

    def __init__(
        self,
        identity: Identity,
        contract: FederationContract,
        transport: Transport,
        storage: Storage | None = None,
        confirmations: Finality | int = 0,
        scheduler: Scheduler | None = None,
        consent: Consent | None = None,
    ) -> None:
        self.identity, self.contract, self.transport = identity, contract, transport
        self.state = EdgeState(
            identity, contract, transport, storage or Storage(), consent or AnyTerms()
        )
        self.sealed_judge = SealedJudge(self.state, self._cohort)
        self.handler = RequestHandler(self.state)
        self.awaiting_blocks = False
        self.finality = Finality(confirmations) if isinstance(confirmations, int) else confirmations
        self._scheduler = scheduler or SequentialScheduler()
        self._checked_for_liars = (0, b"")

    def step(self) -> bool:
        """Does one thing that is due, if it can. False means that it must wait for others."""
        status, self.awaiting_blocks = self.state.refresh(), False
        for work in (
            self._fetch_model,
            self._name_liars,
            self._play,
            self.announce_keys,
            self._recover_memory,
            self._enforce_deadline,
        ):
            try:
                if work(status):
                    return True
            except (Refusal, Reverted) as obstacle:
                # Mostly a peer that is behind, or one that got there first.
                logger.info("round %d: %s", status.round, obstacle)
        return False

    def prune(self) -> None:
        """Deletes the uploads, and with them the seeds, of all but the last two confirmed rounds;
        and of those too, once the federation has stopped. Viewing keys go when their time is up."""
        status, horizon = self.state.status, self.state.journal.horizon
        self.state.viewing_keys.erase_expired(status.now)
        if _oldest_needed(status) <= horizon:  # which saves asking the chain
            return
        if (confirmed := self.confirmed(status)) and _oldest_needed(confirmed) > horizon:
            self.state.forget_before(_oldest_needed(confirmed), self.state.needed_models(confirmed))
            if status.seating.kind.sealed:
                needed = {self.contract.sealed_status(s).memory_hash for s in (status, confirmed)}
                self.state.memories.forget_before(confirmed.round - KEPT_MODELS, needed)

    def announce_keys(self, status: Status) -> bool:
        """Sees that the chain has this edge's sealing keys for the coming rounds."""
        is_enrolled = self.identity.edge_keys in self.state.membership.edges
        if status.finished or not (is_enrolled or self.state.index is not None):
            return False
        return self.state.sealing_keys.announce(status)

    def is_ready_for_a_round(self, status: Status) -> bool:
        """Whether it holds what the next round starts from: the models, and any rule's memory."""
        if self.state.missing_models(status):
            return False
        is_sealed = status.seating.kind.sealed and self.state.index is not None
        return not is_sealed or self.sealed_judge.has_memory(status)

    def confirmed(self, status: Status) -> Status | None:
        """The status as of the last block that this edge takes to be final."""
        return self.contract.confirmed(status, self.finality)

    def has_turn(self, status: Status, task: Hashable) -> bool:
        """Whether to do now a task that any edge may do. They wait in turn, or all would pay."""
        wait = self._place_in_line(status) * _turn_seconds(status)
        return self._scheduler.may_begin((status.round, status.opened_at, task), wait)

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
            case Phase.FILTERING:
                return self._judge(status) if status.seating.kind.sealed else self._filter(status)
        return self._open(status) or self._vote(status)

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
        """Posts its shares of the cohort's measurements."""
        if self.state.index in status.posted or not self._is_confirmed(status, "seal"):
            return False
        if not self._is_needed(status, degree=2 * status.seating.thresholds.colluding):
            return False
        edge, start = self.state.inbox_of(status.round).edge, self.state.trajectory
        if start is None:
            return False
        course = start.course if status.seating.kind.has_course else None
        shares = measure(edge, self._cohort(status), status.seal, course)
        self.contract.post(self.identity, status, shares.pack())
        return True

    def _resolve(self, status: Status, agreement: Agreement) -> bool:
        if not self.has_turn(status, "resolve"):
            return False
        self.contract.resolve(self.identity, status.round, agreement)
        return True

    def _filter(self, status: Status) -> bool:
        if not self.has_turn(status, "filter"):
            return False
        events = ("ManifestRecorded", "DistancesReconstructed", "FilterPaused")
        self.contract.filter(self.identity, status.round, self.contract.log(status, *events))
        return True

    def _judge(self, status: Status) -> bool:
        """Runs a sealed round's rule, and votes for its verdict."""
        if self.state.index in self.contract.sealed_status(status).judged:
            return False
        if not self._is_confirmed(status, "seal") or not self._is_needed(status, degree=0):
            return False
        judged = self.sealed_judge.judge(status)
        ballot = judged.verdict.ballot
        self.contract.vote_verdict(self.identity, status, judged.memory_hash, judged.inputs, ballot)
        return True

    def _open(self, status: Status) -> bool:
        """Computes its share of the weighted sum, for its peers to fetch. It does so even after it
        has voted, since they may still need the share of an edge that was restarted."""
        state, thresholds = self.state, status.seating.thresholds
        if state.opening is not None and state.opening.weights_hash == status.weights_hash:
            return False
        if not self._is_confirmed(status, "weights_hash"):
            return False
        # First, as an edge that has forgotten a sealed round cannot work out its weights.
        pinned = state.journal.pin(status.round, status.weights_hash)
        if pinned != status.weights_hash:
            if state.index in status.voted:
                return False
            self.contract.report_stale_opening(self.identity, status.round, pinned)
            return True

        weights, terms = self._weights(status), Terms.of(status.seating)
        in_cohort = [weights.integers[seat] for seat in status.cohort]
        # The contract sees to this; but the owner deploys that, and an RPC node reports it.
        if not meets_floor(in_cohort, terms.hostile, squares=terms.floor_on_squares):
            raise Refusal("the weights miss the crowd floor, so their sum stays closed")
        # Only after the journal's entry: an edge that stands by must open no other sum either.
        if state.index not in status.voted and not self._is_needed(status, thresholds.colluding):
            return False
        edge = state.inbox_of(status.round).edge
        share = write_words(share_of_sum(edge, self._cohort(status), in_cohort))
        state.opening = Opening(status.round, weights, status.weights_hash, {edge: share})
        return True

    def _weights(self, status: Status) -> Weights:
        """The round's fixed weights: from the chain, or in a sealed round from its own verdict."""
        if status.seating.kind.sealed:
            return self.sealed_judge.weights(status)
        weights = self.contract.log(status, "WeightsFixed").weights
        if weights is None or weights.hash(status.seal) != status.weights_hash:
            raise Refusal("the chain changed while its weights were read")
        return weights

    def _vote(self, status: Status) -> bool:
        """Gathers its peers' shares of the sum, and votes for the model that they give."""
        opening, start = self.state.opening, self.state.trajectory
        if self.state.index in status.voted or opening is None or start is None:
            return False
        if opening.weights_hash != status.weights_hash:
            return False
        peers, thresholds = self.transport.among(status.seating), status.seating.thresholds
        if (opened := opening.gather(peers, self._scheduler, thresholds, start)) is None:
            return False
        self.state.store_model(opened.model)  # before the vote, so no committed model is ever lost
        self.contract.vote(self.identity, status, opened.model.hash)
        return True

    def _fetch_model(self, status: Status) -> bool:
        """Gets from a peer a model that this edge needs and lacks."""
        if not any(status.model_hash) or not (missing := self.state.missing_models(status)):
            return False
        peers = [edge for edge in range(len(status.seating.edges)) if edge != self.state.index]
        transport = self.transport.among(status.seating)
        self.state.store_model(fetch_model(transport, peers, missing[0]))
        return True

    def _recover_memory(self, status: Status) -> bool:
        if status.phase.running or not status.seating.kind.sealed or self.state.index is None:
            return False
        return self.sealed_judge.recover_memory(status)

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
        if status.phase not in (Phase.ATTESTING, Phase.RESOLVING, Phase.FILTERING):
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


def _oldest_needed(status: Status) -> int:
    """The first round whose uploads must still be kept."""
    return status.round + 1 if status.finished else status.round - 1


def _turn_seconds(status: Status) -> float:
    """So short that all edges have had their turn within half of the relay time."""
    seating = status.seating
    return min(seating.deadlines.relay / (2 * len(seating.edges)), _LONGEST_TURN_SECONDS)
