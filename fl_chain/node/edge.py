"""An edge: follows the chain, and takes whatever step of the protocol is due."""

from collections.abc import Sequence

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.finality import Finality
from fl_chain.chain.state import Phase, Status
from fl_chain.errors import Refusal
from fl_chain.node.consent import AnyTerms, Consent
from fl_chain.node.edge_state import KEPT_MODELS, EdgeState
from fl_chain.node.edge_steps import Duty, EdgeSteps
from fl_chain.node.handler import RequestHandler
from fl_chain.node.opening import Opening
from fl_chain.node.scheduler import Scheduler
from fl_chain.node.sealed_judge import SealedJudge
from fl_chain.node.storage import Storage
from fl_chain.node.tally_edge import TallyEdge
from fl_chain.node.tally_state import TallyState
from fl_chain.node.transport import TallyTransport, Transport, fetch_model
from fl_chain.protocol.crowd_floor import meets_floor
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.messages import write_words
from fl_chain.protocol.shares import measure, share_of_sum
from fl_chain.protocol.weighing import Terms, Weights


class Edge(EdgeSteps):
    """One edge, made of its `state`, the `handler` that answers requests, and its steps in each
    round. `tallies` has its steps in tallies, if the federation has any."""

    state: EdgeState
    contract: FederationContract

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
        storage, consent = storage or Storage(), consent or AnyTerms()
        state = EdgeState(identity, contract, transport, storage, consent)
        super().__init__(state, confirmations, scheduler)
        self.sealed_judge = SealedJudge(state, self._cohort)
        self.handler = RequestHandler(state)
        self.tallies: TallyEdge | None = None
        if tallies := contract.tallies:
            link = TallyTransport(transport, contract.address)
            state.tallies = TallyState(identity, tallies, link, storage.tallies, consent)
            self.tallies = TallyEdge(state.tallies, confirmations, self._scheduler.sibling())

    @property
    def active_tallies(self) -> TallyEdge | None:
        """Its steps in tallies, if its operator lets them ask anything."""
        return self.tallies if self.tallies and self.tallies.state.consent.topics() else None

    @property
    def has_stopped(self) -> bool:
        """Whether the run has ended early, for want of a better model."""
        return bool(self.active_tallies and self.active_tallies.has_stopped(self.state.status))

    def wait_for(self, finality: Finality) -> None:
        """Changes when this edge takes a block to be final, in rounds and in tallies."""
        self.finality = finality
        if self.tallies:
            self.tallies.finality = finality

    def prune(self) -> None:
        """Deletes the uploads, and with them the seeds, of all but the last two confirmed rounds;
        and of those too, once the federation has finished or stopped early. Viewing keys go when
        their time is up."""
        status, horizon = self.state.status, self.state.journal.horizon
        self.state.viewing_keys.erase_expired(status.now)
        if self.tallies:
            self.tallies.prune()
        stopped = self.has_stopped
        if _oldest_needed(status, stopped) <= horizon:  # which saves asking the chain
            return
        if (confirmed := self.confirmed(status)) is None:
            return
        if (
            oldest := _oldest_needed(confirmed, stopped and confirmed.round == status.round)
        ) > horizon:
            self.state.forget_before(oldest, self.state.needed_models(confirmed))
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

    def _duties(self) -> Sequence[Duty]:
        status, inbox = self.state.status, self.state.inbox
        # After an early stop, one edge could make the others pay for rounds without end, in which
        # no honest client takes part.
        uploads = len({*status.recorded, *(inbox.held if inbox else ())})
        if (
            status.phase.running
            and uploads <= status.seating.thresholds.hostile
            and self.has_stopped
        ):
            return ()
        return (
            self._fetch_model,
            self._name_liars,
            self._play,
            self.announce_keys,
            self._recover_memory,
            self._fetch_best,
            self._enforce_deadline,
        )

    def _measure(self, status: Status, edge: int) -> bytes:
        if (start := self.state.trajectory) is None:
            raise Refusal("the round has ended")
        course = start.course if status.seating.kind.has_course else None
        return measure(edge, self._cohort(status), status.seal, course).pack()

    def _conclude(self, status: Status) -> bool:
        if status.phase == Phase.FILTERING:
            return self._judge(status) if status.seating.kind.sealed else self._filter(status)
        return self._open(status) or self._vote(status)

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
        state.opening = Opening(status.round, status.weights_hash, {edge: share}, weights)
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
        return self._fetch(status, missing[0])

    def _fetch_best(self, status: Status) -> bool:
        """Sites compare each model with the best, however old that is."""
        best = self.state.tallies and self.state.tallies.best_model
        return bool(best and not self.state.stored_model(best) and self._fetch(status, best))

    def _fetch(self, status: Status, model_hash: bytes) -> bool:
        peers = [edge for edge in range(len(status.seating.edges)) if edge != self.state.index]
        transport = self.transport.among(status.seating)
        self.state.store_model(fetch_model(transport, peers, model_hash))
        return True

    def _recover_memory(self, status: Status) -> bool:
        if status.phase.running or not status.seating.kind.sealed or self.state.index is None:
            return False
        return self.sealed_judge.recover_memory(status)


def _oldest_needed(status: Status, stopped: bool) -> int:
    """The first round whose uploads must still be kept."""
    if status.finished or stopped:
        return status.round + (not status.phase.running)
    return status.round - 1
