"""Answers the requests that clients, peers and the owner send to an edge."""

from typing import cast

from fl_chain.errors import Refusal
from fl_chain.node import transport as requests
from fl_chain.node.edge_state import EdgeState
from fl_chain.node.inbox import Inbox
from fl_chain.node.transport import Answer, Request
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Address
from fl_chain.protocol.tensor_file import sha256_of
from fl_chain.sharing.blobs import Blob


class RequestHandler:
    """Checks that the caller may ask, and answers from the edge's state. Any thread may call it;
    the transport vouches for who the caller is."""

    def __init__(self, state: EdgeState) -> None:
        self.state = state

    def handle(self, caller: Address, request: Request[Answer]) -> Answer:
        """Gives the request's answer, or raises `Refusal`."""
        is_viewing = isinstance(request, requests.GetViewingKey)
        if not (self.state.may_call if is_viewing else self.state.is_member)(caller):
            raise Refusal("the caller is not enrolled")
        return cast(Answer, self._answer(caller, request))

    def expected_bytes(self, caller: Address, request: Request[Answer]) -> int:
        """How large a payload a request may bring, judged by its head alone, so that nothing large
        is read in vain. It is 0 if the edge has that payload already."""
        match request:
            case requests.Submit(upload):
                inbox = self._inbox_for_client(caller, upload)
            case requests.Relay(upload):
                inbox = self._inbox_for_edge(caller, request, upload.round)
            case requests.PutModel(model_hash):
                return self._expected_model_bytes(caller, model_hash)
            case requests.PutBase(base_hash):
                return self._expected_base_bytes(caller, base_hash)
            case _:
                return 0
        return 0 if inbox.check_head(upload, caller) else 8 * inbox.dimension

    def _answer(self, caller: Address, request: Request[Answer]) -> object:
        match request:
            case requests.GetModel(model_hash):
                return self._get_model(model_hash)
            case requests.PutModel(model_hash, data):
                return self._put_model(caller, model_hash, data)
            case requests.GetBase(base_hash):
                if (base := self._stored_base(base_hash)) is None:
                    raise Refusal("this edge lacks that base: have the owner run `publish` again")
                return base
            case requests.PutBase(base_hash, data):
                return self._put_base(caller, base_hash, data)
            case requests.Submit(upload):
                inbox = self._inbox_for_client(caller, upload)
                receipts = self._accept(inbox, caller, upload)
                return receipts + inbox.relay(upload.seat, inbox.seating.thresholds.faulty)
            case requests.Relay(upload):
                inbox = self._inbox_for_edge(caller, request, upload.round)
                return self._accept(inbox, caller, upload)
            case requests.Offer(number, offered):
                return offered.keys() - set(self._inbox_for_edge(caller, request, number).held)
            case requests.GetUpload(number, seat):
                return self._inbox_for_edge(caller, request, number).upload(seat)
            case requests.GetSeeds(number, seat, coalitions, reply_key):
                inbox = self._inbox_for_edge(caller, request, number)
                return inbox.box_seeds(seat, coalitions, caller, reply_key)
            case requests.GetMemory():
                if not self.state.is_edge(caller):
                    raise Refusal("only edges may send GetMemory")
                self.state.check_consent()
                return self.state.memories.answer(request)
            case requests.GetViewingKey():
                return self.state.viewing_keys.answer(caller, request)
            case requests.GetShareOfSum(number, weights_hash):
                inbox = self._inbox_for_edge(caller, request, number)
                return self._share_of_sum(inbox, weights_hash)
            case requests.GetTotals(sum_hash):
                if not (totals := self.state.tallies and self.state.tallies.stored(sum_hash)):
                    raise Refusal("this edge does not hold that sum")
                return totals
        raise Refusal("the request is of no known kind")

    def _get_model(self, model_hash: bytes) -> Blob:
        if (data := self.state.stored_model(model_hash)) is None:
            raise Refusal("this edge does not hold that model")
        return data

    def _put_model(self, caller: Address, model_hash: bytes, data: Blob) -> None:
        if self._expected_model_bytes(caller, model_hash):
            if (model := Model(bytes(data[:]))).hash != model_hash:
                raise Refusal("the model does not match its hash")
            self.state.store_model(model)

    def _expected_model_bytes(self, caller: Address, model_hash: bytes) -> int:
        state = self.state
        if caller != state.contract.registry.owner():
            raise Refusal("only the owner may send a model")
        if model_hash != state.refresh().model_hash:
            raise Refusal("the chain has not committed that model")
        return 0 if state.stored_model(model_hash) else state.contract.model_bytes()

    def _stored_base(self, base_hash: bytes) -> Blob | None:
        bases, key = self.state.storage.bases, (0, base_hash.hex())
        return bases.get(key) if key in bases.list_keys() else None

    def _put_base(self, caller: Address, base_hash: bytes, data: Blob) -> None:
        """Goes through the base a piece at a time, so an edge's memory does not depend on it."""
        if self._expected_base_bytes(caller, base_hash):
            if sha256_of([data]) != base_hash:
                raise Refusal("the base does not match its hash")
            self.state.storage.bases.put((0, base_hash.hex()), data)

    def _expected_base_bytes(self, caller: Address, base_hash: bytes) -> int:
        state = self.state
        if caller != state.contract.registry.owner():
            raise Refusal("only the owner may send a base")
        if self._stored_base(base_hash) is not None:
            return 0
        # Rounds go on meanwhile, and every model pins the same base, so the latest held will do.
        models = state.storage.models
        for key in models.list_keys()[-1:]:
            pin = Model(bytes(models.get(key)[:])).layout.base
            if pin and pin.hash == base_hash.hex():
                return pin.size
        raise Refusal("this edge holds no committed model that pins that base")

    def _accept(self, inbox: Inbox, sender: Address, upload: Upload) -> list[Receipt]:
        """Past the deadline it gives no receipt, as it can no longer keep that promise."""
        inbox.accept(upload, sender)
        on_time = self.state.of(upload.round).status.now <= inbox.invitation.upload_by
        return [inbox.receipt(upload)] if on_time else []

    def _share_of_sum(self, inbox: Inbox, weights_hash: bytes) -> Blob:
        opening = self.state.of(number := inbox.invitation.round).opening
        if opening is None or opening.round != number:
            raise Refusal(f"this edge has no open sum of round {number}")
        if opening.weights_hash != weights_hash:
            raise Refusal("an edge opens one sum a round, and this one opened another")
        return opening.shares[inbox.edge]

    def _inbox_for_client(self, caller: Address, upload: Upload) -> Inbox:
        inbox = self.state.of(upload.round).inbox_of(upload.round)
        if inbox.seating.seat_of(caller) != upload.seat:
            raise Refusal("a client may submit only its own upload")
        if self.state.of(upload.round).status.now > inbox.invitation.upload_by:
            raise Refusal("the deadline for uploads has passed")
        return inbox

    def _inbox_for_edge(self, caller: Address, request: Request[Answer], number: int) -> Inbox:
        inbox = self.state.of(number).inbox_of(number)
        if inbox.seating.edge_of(caller) is None:
            raise Refusal(f"only edges may send {type(request).__name__}")
        return inbox
