"""An edge: answers requests, and takes whatever step the chain's state calls for."""

import logging
from pathlib import Path
from typing import cast

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.state import Phase, Status
from fl_chain.errors import Refusal, Reverted
from fl_chain.node import transport as requests
from fl_chain.node.inbox import Inbox
from fl_chain.node.journal import Journal
from fl_chain.node.opening import Opening
from fl_chain.node.referee import Referee
from fl_chain.node.transport import Answer, Request, Transport, fetch_model
from fl_chain.protocol.identity import Identity, domain_separator, hash_words
from fl_chain.protocol.messages import Receipt, Upload, write_words
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Address
from fl_chain.protocol.shares import Holding, measure, share_of_sum

logger = logging.getLogger(__name__)


class Edge:
    """`confirmations` is how many blocks must follow a seal, or weights, before it acts on them."""

    def __init__(
        self,
        identity: Identity,
        contract: FederationContract,
        transport: Transport,
        folder: Path,
        confirmations: int = 0,
    ) -> None:
        self.identity, self.contract, self.transport = identity, contract, transport
        self.roster = contract.roster
        self._accounts = [edge.account for edge in self.roster.edges]
        self.index = self._accounts.index(identity.address)
        self.opening: Opening | None = None
        self._peers = [edge for edge in range(len(self._accounts)) if edge != self.index]
        self._confirmations = confirmations
        self._journal = Journal(folder, self.roster)
        self._referee = Referee(identity, contract)
        self._models: dict[bytes, Model] = {}
        self._inbox: Inbox | None = None
        self._now = 0
        self._checked_seal = b""

    def keep_model(self, model: Model) -> None:
        """Takes the owner's first model. It is served only by its hash, so a wrong one is inert."""
        self._models[model.hash] = model

    def step(self) -> bool:
        """Does one thing that is due, if it can. False means that it must wait for others."""
        status = self.contract.status()
        for work in (self._play, self._enforce_deadline):
            try:
                if work(status):
                    return True
            except (Refusal, Reverted) as obstacle:
                # Mostly a peer that is behind, or one that got there first.
                logger.info("edge %d, round %d: %s", self.index, status.round, obstacle)
        return False

    def handle(self, caller: Address, request: Request[Answer]) -> Answer:
        if caller in self._accounts:
            return cast(Answer, self._answer_peer(self._accounts.index(caller), request))
        if caller in self.roster.clients:
            return cast(Answer, self._answer_member(request))
        raise Refusal("the caller is not enrolled")

    def _answer_member(self, request: Request[Answer]) -> object:
        match request:
            case requests.GetModel(model_hash):
                if model_hash not in self._models:
                    raise Refusal("this edge does not hold that model")
                return self._models[model_hash].data
            case requests.Submit(upload):
                inbox = self._inbox_of(upload.round)
                if self._now > inbox.invitation.upload_by:
                    raise Refusal("the deadline for uploads has passed")
                return self._take(upload) + inbox.relay(upload, self.roster.thresholds.faulty)
        raise Refusal(f"only edges may send {type(request).__name__}")

    def _answer_peer(self, peer: int, request: Request[Answer]) -> object:
        match request:
            case requests.Offer(number, manifest_hashes):
                return manifest_hashes.keys() - self._inbox_of(number).held.keys()
            case requests.Relay(upload):
                return self._take(upload)
            case requests.GetUpload(number, client):
                return self._inbox_of(number).upload(client)
            case requests.GetSeeds(number, client, coalitions):
                return self._inbox_of(number).seal_seeds(client, coalitions, peer)
            case requests.GetShareOfSum(number, weights_hash):
                if self.opening is None or self.opening.round != number:
                    raise Refusal(f"this edge has no open sum of round {number}")
                if self.opening.weights.hash != weights_hash:
                    raise Refusal("an edge opens one sum a round, and this one opened another")
                return write_words(self.opening.shares[self.index])
        return self._answer_member(request)

    def _take(self, upload: Upload) -> list[Receipt]:
        inbox = self._inbox_of(upload.round)
        inbox.accept(upload)
        return [inbox.receipt(upload)] if self._now <= inbox.invitation.upload_by else []

    def _inbox_of(self, number: int) -> Inbox:
        if self._inbox is None or self._inbox.invitation.round < number:
            self._follow(self.contract.status())
        if self._inbox is None or self._inbox.invitation.round != number:
            raise Refusal(f"round {number} is not the current round")
        return self._inbox

    def _follow(self, status: Status) -> None:
        """Catches up with the committed model, and drops all else of rounds that are over."""
        self._now = status.now
        if status.model_hash not in self._models:
            self.keep_model(fetch_model(self.transport, self._peers, status.model_hash))
        invitation = status.invitation(self.roster)
        if status.phase.running and (self._inbox is None or self._inbox.invitation != invitation):
            model = self._models[status.model_hash]
            self._models, self.opening = {model.hash: model}, None
            self._inbox = Inbox(
                invitation, model.dimension, self.index, self.identity, self.transport
            )

    def _play(self, status: Status) -> bool:
        self._follow(status)
        if status.phase >= Phase.OPENING and self._checked_seal != status.seal:
            # The posts are final by now.
            if self._referee.challenge(status):
                return True
            self._checked_seal = status.seal
        match status.phase:
            case Phase.RECORDING:
                return self._inbox_of(status.round).spread() or self._record(status)
            case Phase.ATTESTING:
                return self._inbox_of(status.round).spread() or self._attest(status)
            case Phase.RESOLVING:
                return self._post(status) or self._referee.resolve(status)
            case Phase.FILTERING:
                return self._referee.filter(status)
            case Phase.OPENING:
                return self._open(status) or self._vote(status)
        return False

    def _record(self, status: Status) -> bool:
        """In one batch: when that completes the round, or when no more uploads can come."""
        inbox = self._inbox_of(status.round)
        missing = sorted(inbox.held.keys() - set(status.recorded))
        completes = len(missing) + len(status.recorded) == len(self.roster.clients)
        if not missing or not (completes or status.now > inbox.invitation.upload_by):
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
        if self.index in status.posted or self._confirmed(status).seal != status.seal:
            return False
        shares = measure(self.index, self._cohort(status), status.seal)
        self.contract.post(self.identity, status, shares.pack())
        return True

    def _open(self, status: Status) -> bool:
        if self.opening is not None and self.opening.weights.hash == status.weights_hash:
            return False
        if (
            self.index in status.voted
            or self._confirmed(status).weights_hash != status.weights_hash
        ):
            return False
        weights = self.contract.log(status, "WeightsFixed").weights
        if weights is None or weights.hash != status.weights_hash:
            raise Refusal("the chain changed while its weights were read")
        cohort = self._cohort(status)
        claimed = self._journal.claim(status.round, weights.hash)
        if claimed != weights.hash:
            self.contract.report_stale_opening(self.identity, status.round, claimed)
            return True
        share = share_of_sum(self.index, cohort, [weights.integers[c] for c in status.cohort])
        self.opening = Opening(status.round, weights, {self.index: share})
        return True

    def _vote(self, status: Status) -> bool:
        opening = self.opening
        if self.index in status.voted or not opening or opening.weights.hash != status.weights_hash:
            return False
        model = self._models[status.model_hash]
        outcome = opening.gather(self.transport, self.roster.thresholds, model)
        if outcome is None:
            return False
        self.keep_model(outcome.model)
        self.contract.vote(self.identity, status, outcome.model.hash)
        return True

    def _enforce_deadline(self, status: Status) -> bool:
        if status.phase not in (Phase.ATTESTING, Phase.RESOLVING, Phase.FILTERING):
            return False
        if status.now <= status.deadlines(self.roster)[-1]:
            return False
        self.contract.advance(self.identity, status.round)
        return True

    def _confirmed(self, status: Status) -> Status:
        if self._confirmations == 0:
            return status
        return self.contract.status(max(status.block - self._confirmations, status.opened_block))

    def _cohort(self, status: Status) -> list[Holding]:
        recorded = self._recorded(status)
        return self._inbox_of(status.round).complete({c: recorded[c] for c in status.cohort})

    def _recorded(self, status: Status) -> dict[int, bytes]:
        """Checked against the contract's running hash: shares of another branch's uploads would
        get this edge named."""
        log = self.contract.log(status, "ManifestRecorded")
        domain = domain_separator(self.roster.chain_id, self.roster.contract)
        records = hash_words(domain, status.round, status.model_hash)
        for entry in log.args("ManifestRecorded"):
            records = hash_words(records, entry["client"], entry["norm"], entry["manifestHash"])
        if records != status.records:
            raise Refusal("the chain changed while its records were read")
        return log.manifest_hashes
