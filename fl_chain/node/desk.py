"""The side of an edge that holds things, and answers requests. It may be called from any thread."""

import threading
from typing import cast

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.state import Status
from fl_chain.errors import Refusal
from fl_chain.node import transport as requests
from fl_chain.node.inbox import Inbox
from fl_chain.node.opening import Opening
from fl_chain.node.shelves import Memory
from fl_chain.node.transport import Answer, Request, Transport
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Address
from fl_chain.sharing.blobs import Blob


class Desk:
    """`status` is the chain's, as last seen."""

    def __init__(
        self, identity: Identity, contract: FederationContract, transport: Transport, memory: Memory
    ) -> None:
        self.identity, self.contract, self.transport = identity, contract, transport
        self.memory = memory
        self.opening: Opening | None = None
        self.status = contract.status()
        self._inbox: Inbox | None = None
        self._model: Model | None = None
        self._lock = threading.RLock()
        self._read_members()

    @property
    def index(self) -> int | None:
        """Its place among the round's edges; None before its first round, and after its last."""
        return self.status.roster.edge_of(self.identity.address)

    def keep_model(self, model: Model) -> None:
        """A model is served only by its hash, so a wrong one is inert."""
        with self._lock:
            if self.stored_model(model.hash) is None:
                self.memory.models.keep((self.status.round, model.hash.hex()), model.data)

    def stored_model(self, model_hash: bytes) -> Blob | None:
        shelf = self.memory.models
        return next((shelf.get(key) for key in shelf.listed() if key[1] == model_hash.hex()), None)

    def knows(self, caller: Address) -> bool:
        """Asks nothing of the chain, so that a stranger costs next to nothing."""
        roster = self.status.roster
        seated = caller in roster.clients or roster.edge_of(caller) is not None
        return seated or caller in self._members

    def awaits(self, caller: Address, request: Request[Answer]) -> int:
        """How many bytes a request may bring, judged by its head alone; 0 if they are here."""
        match request:
            case requests.Submit(upload) | requests.Relay(upload):
                inbox = self._inbox_for(caller, request)
                return 0 if inbox.admit(upload) else 8 * inbox.dimension
            case requests.PutModel(model_hash):
                if caller != self.contract.registry.owner():
                    raise Refusal("only the owner may send a model")
                if model_hash != self._look().model_hash:
                    raise Refusal("the chain has not committed that model")
                return 0 if self.stored_model(model_hash) else self.contract.model_bytes()
        return 0

    def handle(self, caller: Address, request: Request[Answer]) -> Answer:
        if not self.knows(caller):
            raise Refusal("the caller is not enrolled")
        return cast(Answer, self._answer(caller, request))

    def _answer(self, caller: Address, request: Request[Answer]) -> object:
        match request:
            case requests.GetModel(model_hash):
                if (data := self.stored_model(model_hash)) is None:
                    raise Refusal("this edge does not hold that model")
                return data
            case requests.PutModel(model_hash, data):
                if self.awaits(caller, request):
                    if (model := Model(bytes(data[:]))).hash != model_hash:
                        raise Refusal("the model does not match its hash")
                    self.keep_model(model)
                return None

        inbox = self._inbox_for(caller, request)
        match request:
            case requests.Submit(upload):
                receipts = self._take(upload)
                return receipts + inbox.relay(upload.client, inbox.roster.thresholds.faulty)
            case requests.Relay(upload):
                return self._take(upload)
            case requests.Offer(_, manifest_hashes):
                return manifest_hashes.keys() - set(inbox.held)
            case requests.GetUpload(_, client):
                return inbox.upload(client)
            case requests.GetSeeds(_, client, coalitions):
                return inbox.seal_seeds(client, coalitions, caller)
            case requests.GetShareOfSum(number, weights_hash):
                if (opening := self.opening) is None or opening.round != number:
                    raise Refusal(f"this edge has no open sum of round {number}")
                if opening.weights.hash != weights_hash:
                    raise Refusal("an edge opens one sum a round, and this one opened another")
                return opening.shares[inbox.edge]
        raise Refusal("the request is of no known kind")

    def _inbox_for(self, caller: Address, request: Request[Answer]) -> Inbox:
        """That of the request's round, if the caller's part in that round allows the request."""
        inbox = self._inbox_of(getattr(request, "upload", request).round)  # type: ignore[union-attr]
        if not isinstance(request, requests.Submit):
            if inbox.roster.edge_of(caller) is None:
                raise Refusal(f"only edges may send {type(request).__name__}")
        elif inbox.roster.client_of(caller) != request.upload.client:
            raise Refusal("a client may submit only its own upload")
        elif self.status.now > inbox.invitation.upload_by:
            raise Refusal("the deadline for uploads has passed")
        return inbox

    def _take(self, upload: Upload) -> list[Receipt]:
        inbox = self._inbox_of(upload.round)
        inbox.accept(upload)
        return [inbox.receipt(upload)] if self.status.now <= inbox.invitation.upload_by else []

    def _inbox_of(self, number: int) -> Inbox:
        if self._inbox is None or self._inbox.invitation.round < number:
            self._look()
        if (inbox := self._inbox) is not None and inbox.invitation.round == number:
            return inbox
        if number == self.status.round and self.status.phase.running:
            raise Refusal(f"this edge lacks the model of round {number}, or has no seat in it")
        raise Refusal(f"round {number} is not the current round")

    def _look(self) -> Status:
        """Reads the chain, and turns to a new round once it holds that round's model."""
        with self._lock:  # or an older status could overtake a newer
            self.status = self.contract.status()
            status, index = self.status, self.index
            if status.next_seating != self._members_as_of:
                self._read_members()
            if status.phase.running and status.invitation != (
                self._inbox and self._inbox.invitation
            ):
                self._inbox = self.opening = self._model = None
                if index is not None and (data := self.stored_model(status.model_hash)):
                    self._model = Model(bytes(data[:]))
                    link = self.transport.among(status.roster)
                    self._inbox = Inbox(
                        status.invitation,
                        self._model.dimension,
                        index,
                        self.identity,
                        link,
                        self.memory.uploads,
                    )
            return status

    def _read_members(self) -> None:
        registry, as_of = self.contract.registry, self.status.next_seating
        self.upcoming = registry.membership()
        members = [*self.upcoming.edges, *self.upcoming.clients.values()]
        self._members = {registry.owner(), *(member.account for member in members)}  # type: ignore[attr-defined]
        self._members_as_of = as_of
