"""An edge: takes whatever step the chain's state calls for."""

import logging
from collections.abc import Hashable

from fl_chain.chain.contract import Agreement, FederationContract
from fl_chain.chain.state import Phase, Status
from fl_chain.errors import Refusal, Reverted
from fl_chain.node.desk import Desk
from fl_chain.node.journal import Journal
from fl_chain.node.opening import Opening
from fl_chain.node.referee import Referee
from fl_chain.node.schedule import InTurn
from fl_chain.node.shelves import Memory
from fl_chain.node.transport import Transport, fetch_model
from fl_chain.protocol.identity import Identity, domain_separator, hash_words
from fl_chain.protocol.messages import write_words
from fl_chain.protocol.rules import meets_floor
from fl_chain.protocol.shares import Holding, measure, share_of_sum

logger = logging.getLogger(__name__)

_KEPT_MODELS = 4
_LONGEST_TURN = 30


class Edge(Desk):
    """`confirmations` is how many blocks must follow a seal, or weights, before it acts on them."""

    def __init__(
        self,
        identity: Identity,
        contract: FederationContract,
        transport: Transport,
        memory: Memory | None = None,
        confirmations: int = 0,
        schedule: InTurn | None = None,
    ) -> None:
        super().__init__(identity, contract, transport, memory or Memory())
        self.awaiting_blocks = False
        self._confirmations, self._schedule = confirmations, schedule or InTurn()
        self._journal = Journal(self.memory.claims)
        self._referee = Referee(identity, contract)
        self._checked = (0, b"")

    def step(self) -> bool:
        """Does one thing that is due, if it can. False means that it must wait for others."""
        status, self.awaiting_blocks = self._look(), False
        for work in (self._catch_up, self._name_liars, self._play, self._enforce_deadline):
            try:
                if work(status):
                    return True
            except (Refusal, Reverted) as obstacle:
                # Mostly a peer that is behind, or one that got there first.
                logger.info("round %d: %s", status.round, obstacle)
        return False

    def tidy(self) -> None:
        """Deletes the uploads, and with them the seeds, of all but the last two confirmed rounds;
        and of those too, once the federation has stopped."""
        status, uploads = self.status, self.memory.uploads
        if status.round - 1 + 2 * status.finished <= self._journal.horizon:
            return
        if (confirmed := self.confirmed(status)) is None:
            return
        horizon = confirmed.round - 1 + 2 * confirmed.finished
        if horizon <= self._journal.horizon:
            return
        with self._lock:
            if self._inbox and self._inbox.invitation.round < horizon:
                self._inbox = self.opening = self._model = None
            # Before the note of it: on a full disk, this is what makes room.
            for key in uploads.listed():
                if key[0] < horizon:
                    uploads.drop(key)
            for key in self.memory.models.listed()[:-_KEPT_MODELS]:
                if key[1] not in (status.model_hash.hex(), confirmed.model_hash.hex()):
                    self.memory.models.drop(key)
            self._journal.forget_before(horizon)

    def confirmed(self, status: Status) -> Status | None:
        return self.contract.confirmed(status, self._confirmations)

    def has_turn(self, status: Status, chore: Hashable) -> bool:
        """Any edge may do a chore, so each waits its turn: otherwise all would pay for it."""
        wait = self._place(status) * _turn(status)
        return self._schedule.may_begin((status.round, status.opened_at, chore), wait)

    def _is_needed(self, status: Status, degree: int) -> bool:
        """degree + 1 + e edges' shares settle a value. The others save the work and the gas, unless
        one of those is silent or lies."""
        if self._place(status) <= degree + status.roster.thresholds.faulty:
            return True
        duty = (status.round, status.opened_at, status.phase)
        return self._schedule.must_stand_in(duty, 2 * _turn(status))

    def _place(self, status: Status) -> int:
        return ((self.index or 0) - status.round + 1) % len(status.roster.edges)

    def _catch_up(self, status: Status) -> bool:
        if not any(status.model_hash) or self.stored_model(status.model_hash):
            return False
        peers = [edge for edge in range(len(status.roster.edges)) if edge != self.index]
        self.keep_model(fetch_model(self.transport.among(status.roster), peers, status.model_hash))
        return True

    def _name_liars(self, status: Status) -> bool:
        """Once a round's posts are final. A liar may open the next round at once to escape that."""
        number = status.round - (status.phase < Phase.OPENING)
        checked = (number, status.seal if number == status.round else self._checked[1])
        if number < 1 or checked == self._checked or self.index is None:
            return False
        posted = status if number == status.round else self.contract.past(number)
        if accusation := self._referee.find_liar(posted):
            if not self.has_turn(posted, ("name", accusation[1])):
                return False
            self.contract.challenge(self.identity, number, *accusation)
            return True
        self._checked = checked
        return False

    def _play(self, status: Status) -> bool:
        if not status.phase.running or self.index is None:
            return False
        inbox = self._inbox_of(status.round)
        match status.phase:
            case Phase.RECORDING:
                return inbox.spread(self._schedule) or self._record(status)
            case Phase.ATTESTING:
                return inbox.spread(self._schedule) or self._attest(status)
            case Phase.RESOLVING:
                agreement = self._referee.next_agreement(status)
                return self._resolve(status, agreement) if agreement else self._post(status)
            case Phase.FILTERING:
                return self.has_turn(status, "filter") and self._referee.filter(status)
        return self._open(status) or self._vote(status)

    def _record(self, status: Status) -> bool:
        """In one batch: when that completes the round, or when no more uploads can come."""
        inbox = self._inbox_of(status.round)
        missing = sorted(set(inbox.held) - set(status.recorded))
        completes = len(missing) + len(status.recorded) == len(status.roster.clients)
        if not missing or not (completes or status.now > inbox.invitation.upload_by):
            return False
        if not self.has_turn(status, "record"):
            return False
        self.contract.record(self.identity, status.round, [inbox.upload(c) for c in missing])
        return True

    def _attest(self, status: Status) -> bool:
        if self.index in status.attested:
            return False
        inbox = self._inbox_of(status.round)
        recorded = self._recorded(status)
        held = [client for client, manifest in recorded.items() if inbox.holds(client, manifest)]
        # Until then, an honest client's upload may still be on its way here.
        if len(held) < len(recorded) and status.now <= inbox.invitation.record_by:
            return False
        self.contract.attest(self.identity, status, held)
        return True

    def _post(self, status: Status) -> bool:
        if self.index in status.posted or not self._is_confirmed(status, "seal"):
            return False
        if not self._is_needed(status, 2 * status.roster.thresholds.colluding):
            return False
        shares = measure(self._inbox_of(status.round).edge, self._cohort(status), status.seal)
        self.contract.post(self.identity, status, shares.pack())
        return True

    def _resolve(self, status: Status, agreement: Agreement) -> bool:
        if not self.has_turn(status, "resolve"):
            return False
        self.contract.resolve(self.identity, status.round, agreement)
        return True

    def _open(self, status: Status) -> bool:
        """Also after its vote: a restarted edge must still give its share to the others."""
        if self.opening is not None and self.opening.weights.hash == status.weights_hash:
            return False
        if not self._is_confirmed(status, "weights_hash"):
            return False
        weights = self.contract.log(status, "WeightsFixed").weights
        if weights is None or weights.hash != status.weights_hash:
            raise Refusal("the chain changed while its weights were read")
        thresholds = status.roster.thresholds
        chosen = [weights.integers[client] for client in status.cohort]
        # The contract sees to this; but the owner deploys that, and a node reports it.
        if not meets_floor(chosen, thresholds.hostile):
            raise Refusal("the weights miss the crowd floor, so their sum stays closed")
        claimed = self._journal.claim(status.round, weights.hash)
        if claimed != weights.hash:
            if self.index in status.voted:
                return False
            self.contract.report_stale_opening(self.identity, status.round, claimed)
            return True
        # After the claim: an edge that stands by must open no other sum either.
        if self.index not in status.voted and not self._is_needed(status, thresholds.colluding):
            return False
        edge = self._inbox_of(status.round).edge
        share = write_words(share_of_sum(edge, self._cohort(status), chosen))
        self.opening = Opening(status.round, weights, {edge: share})
        return True

    def _vote(self, status: Status) -> bool:
        opening, model = self.opening, self._model
        if self.index in status.voted or not opening or opening.weights.hash != status.weights_hash:
            return False
        link, thresholds = self.transport.among(status.roster), status.roster.thresholds
        outcome = model and opening.gather(link, self._schedule, thresholds, model)
        if not outcome:
            return False
        self.keep_model(outcome.model)  # on the disk before the vote, so no commit is ever lost
        self.contract.vote(self.identity, status, outcome.model.hash)
        return True

    def _enforce_deadline(self, status: Status) -> bool:
        if status.phase not in (Phase.ATTESTING, Phase.RESOLVING, Phase.FILTERING):
            return False
        if status.now <= status.deadlines[-1] or self.index is None:
            return False
        if not self.has_turn(status, ("advance", status.phase)):
            return False
        self.contract.advance(self.identity, status.round)
        return True

    def _is_confirmed(self, status: Status, fact: str) -> bool:
        confirmed = self.confirmed(status)
        self.awaiting_blocks = getattr(confirmed, fact, None) != getattr(status, fact)
        return not self.awaiting_blocks

    def _cohort(self, status: Status) -> list[Holding]:
        recorded = self._recorded(status)
        return self._inbox_of(status.round).complete({c: recorded[c] for c in status.cohort})

    def _recorded(self, status: Status) -> dict[int, bytes]:
        """Checked against the contract's running hash: shares of another branch's uploads would
        get this edge named."""
        log = self.contract.log(status, "ManifestRecorded")
        domain = domain_separator(status.roster.chain_id, status.roster.contract)
        records = hash_words(domain, status.round, status.model_hash)
        for entry in log.records:
            records = hash_words(records, *entry)
        if records != status.records:
            raise Refusal("the chain changed while its records were read")
        return log.manifest_hashes


def _turn(status: Status) -> float:
    """In seconds. All edges have had theirs within half of the relay time."""
    return min(status.roster.deadlines.relay / (2 * len(status.roster.edges)), _LONGEST_TURN)
