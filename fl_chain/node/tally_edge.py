"""An edge's steps in tallies."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial

from fl_chain.chain.state import Phase, Status
from fl_chain.chain.tallies import Result, TalliesContract
from fl_chain.errors import Refusal, Reverted
from fl_chain.node.edge_steps import Duty, EdgeSteps
from fl_chain.node.tally_state import TallyOpening, TallyState
from fl_chain.protocol.identity import hash_words
from fl_chain.protocol.measurements import pack_words
from fl_chain.protocol.messages import write_words
from fl_chain.protocol.tensor_file import sha256_of
from fl_chain.sharing.blobs import Blob, words_at
from fl_chain.tallies.form import Totals, fewest_sites, pooled_among
from fl_chain.tallies.shares import open_totals, share_of_totals, validity
from fl_chain.tallies.validation import conclude

logger = logging.getLogger(__name__)


class TallyEdge(EdgeSteps):
    """Checks the sites' answers, opens their sum, and votes for what it says."""

    state: TallyState
    contract: TalliesContract
    # The last model that the contract would not let it ask about.
    _unaskable = 0

    def ask_for_scores(self, federation: Status) -> bool:
        """Starts the tally of a committed model, once the tally before it has ended."""
        if not self._is_unscored(federation) or self.state.status.phase.running:
            return False
        if not self.has_turn(federation, ("scores", federation.commits)):
            return False
        try:
            self.contract.ask_for_scores(self.identity)
        except Reverted as refusal:
            logger.debug("%s", refusal)
            if not self.state.refresh().phase.running:
                self._unaskable = federation.commits
            return False
        return True

    def holds_back(self, federation: Status) -> bool:
        """Whether the next round must wait. It runs beside the tally of the model that it trains,
        unless that tally could end the run."""
        status, patience = self.state.status, self.state.consent.topics().patience
        if self._is_unscored(federation):
            return True
        return self.state.standing.is_out_of_patience(patience, more=status.phase.running)

    def has_stopped(self, federation: Status) -> bool:
        """Whether the run has ended for want of a better model."""
        state = self.state
        return state.standing.has_stopped(state.status, federation, state.consent.topics().patience)

    def prune(self) -> None:
        """Deletes the answers, and their keys, once a tally's end is final."""
        status = self.state.status
        if _oldest_needed(status) > self.state.journal.horizon and (
            final := self.confirmed(status)
        ):
            self.state.forget_before(_oldest_needed(final))

    def announce_keys(self, status: Status) -> bool:
        """Sees that the chain has this edge's sealing keys for the coming tallies."""
        return bool(self.state.consent.topics()) and self.state.sealing_keys.announce(status)

    def _is_unscored(self, federation: Status) -> bool:
        asked = max(self.state.standing.asked, self._unaskable)
        return self.state.consent.topics().scores and federation.commits > asked

    def _duties(self) -> Sequence[Duty]:
        return self._name_liars, self._play, self.announce_keys, self._enforce_deadline

    def _measure(self, status: Status, edge: int) -> bytes:
        return pack_words(validity(edge, self._cohort(status), status.seal, self.state.form))

    def _conclude(self, status: Status) -> bool:
        return status.phase == Phase.OPENING and (self._open(status) or self._vote(status))

    def _open(self, status: Status) -> bool:
        """Computes its shares of what is opened, for its peers to fetch."""
        state, thresholds = self.state, status.seating.thresholds
        if state.opening is not None and state.opening.weights_hash == status.weights_hash:
            return False
        if not self._is_confirmed(status, "weights_hash"):
            return False
        seats = {status.seating.account_of(seat): seat for seat in self.contract.accepted(status)}
        # The contract sees to this; but an RPC node reports it.
        if len(seats) < fewest_sites(thresholds):
            raise Refusal("too few sites answered, so their sum stays closed")
        panel = pooled_among(seats, state.standing.panel, thresholds)
        name = hash_words(status.weights_hash, *panel)
        if state.journal.pin(status.round, name) != name:
            raise Refusal("a reorganisation changed the answers after a sum was opened")
        if state.index not in status.voted and not self._is_needed(
            status, 2 * thresholds.colluding
        ):
            return False
        held = dict(zip(status.cohort, self._cohort(status), strict=True))
        everyone, pooled = ([held[seats[site]] for site in sites] for sites in (seats, panel))
        edge = state.inbox_of(status.round).edge
        share = write_words(share_of_totals(edge, everyone, pooled, name, state.form))
        counts = len(everyone), len(pooled)
        state.opening = TallyOpening(status.round, status.weights_hash, {edge: share}, *counts)
        return True

    def _vote(self, status: Status) -> bool:
        opening = self.state.opening
        if self.state.index in status.voted or opening is None:
            return False
        if opening.weights_hash != status.weights_hash:
            return False
        peers, edges = self.transport.among(status.seating), len(status.seating.edges)
        open_ = partial(self._result, status, opening)
        opening.result = opening.result or opening.collect(peers, self._scheduler, edges, open_)
        if opening.result is None:
            return False
        self.contract.vote(self.identity, status, opening.result)
        return True

    def _result(
        self, status: Status, opening: TallyOpening, shares: Mapping[int, Blob]
    ) -> Result | None:
        """What the sum says; None until enough shares agree. The sums behind a model's scores are
        never stored or handed out."""
        state, thresholds = self.state, status.seating.thresholds
        words = {edge: words_at(share, slice(0, len(share) // 8)) for edge, share in shares.items()}
        if (opened := open_totals(words, thresholds)) is None:
            return None
        totals = Totals.of(state.form, opening.sites, opening.pooled, opened)
        encoded = totals.encode()
        digest = sha256_of([encoded])
        if not status.commits:
            state.store(encoded)  # before the vote, so that no committed sum is ever lost
            return Result(digest)
        found = conclude(
            totals, thresholds.hostile, not state.standing.best, state.topics.own_score
        )
        return Result(digest, found)


def _oldest_needed(status: Status) -> int:
    return status.round + (not status.phase.running)
