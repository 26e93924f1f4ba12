"""A client: fetches the committed model, and sends one message a round."""

from typing import Any

from numpy.typing import NDArray

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.state import Phase, Status
from fl_chain.errors import Refusal, UnusableUpdate
from fl_chain.node.storage import Store
from fl_chain.node.transport import Submit, Transport, fetch_base, fetch_model
from fl_chain.protocol.identity import Identity, receipt_digest, signed_by
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.model import Model, Pin
from fl_chain.protocol.parameters import Seat, Seating
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.upload import Invitation, deal_update
from fl_chain.sharing.blobs import Blob


class Client:
    """Takes part in rounds for one key: `fetch_model`, train, then `submit`.

    `upload` is the last one that it signed, which `store` keeps across restarts. Each method works
    on the `status` that it is given, or else asks the chain.
    """

    def __init__(
        self,
        identity: Identity,
        contract: FederationContract,
        transport: Transport,
        store: Store[Upload] | None = None,
    ) -> None:
        self.identity, self.contract, self.transport = identity, contract, transport
        self._store = store
        self.upload = next(map(store.get, reversed(store.list_keys())), None) if store else None
        self._model_hash, self._dimension = b"", 0

    def fetch_model(self, status: Status | None = None) -> Model:
        """The model that the chain committed: the only one to train on."""
        status = status or self.contract.status()
        link = self.transport.among(status.seating)
        model = fetch_model(link, self._edges(status.seating), status.model_hash)
        self._model_hash, self._dimension = model.hash, model.dimension
        return model

    def fetch_base(self, pin: Pin) -> Blob:
        """The file of the frozen base that a committed model pins."""
        seating = self.contract.status().seating
        return fetch_base(self.transport.among(seating), self._edges(seating), pin)

    def has_signed(self, number: int) -> bool:
        return self.upload is not None and self.upload.round >= number

    def submit(self, update: NDArray[Any], status: Status | None = None) -> Upload:
        """Shares an update of the fetched model. Called again in the same round, it resends the
        first upload: a client signs one manifest a round."""
        status = status or self.contract.status()
        if status.phase != Phase.RECORDING:
            raise Refusal(f"no round is taking uploads: the phase is {status.phase.name.lower()}")
        if status.model_hash != self._model_hash:
            raise Refusal("the update is not of the committed model: fetch that and train again")
        if update.shape != (self._dimension,):
            raise UnusableUpdate(f"the update has shape {update.shape}, not ({self._dimension},)")
        seat = status.seating.seat_of(self.identity.address)
        if seat is None:
            raise Refusal(f"this client is not invited to round {status.round}")
        if not self.has_signed(status.round):
            upload = self.deal(status.invitation, seat, update, status.now)
            if store := self._store:
                upload = store.put((status.round, "signed"), upload)
                for key in store.list_keys()[:-1]:
                    store.delete(key)
            self.upload = upload
        return self.resend(status)

    def resend(self, status: Status) -> Upload:
        """Delivers the last signed upload again. Refuses if a reorganisation has brought back an
        earlier round, for which the client must not sign a second one."""
        if self.upload is None or self.upload.round < status.round:
            raise Refusal(f"this client has signed no upload for round {status.round}")
        if self.upload.round > status.round:
            raise Refusal(f"a reorganisation brought round {status.round} back: it signs no second")
        self._deliver(status.seating, self.upload)
        return self.upload

    def deal(self, invitation: Invitation, seat: Seat, update: NDArray[Any], now: int) -> Upload:
        """Makes the round's upload, under fresh secret seeds."""
        seating = invitation.seating
        seeds = Seeds.draw(seating.context(invitation.round, seat), seating.coalitions)
        keys = self.sealing_keys(invitation)
        return deal_update(invitation, seat, self.identity, update, seeds, now, keys)

    def sealing_keys(self, invitation: Invitation) -> list[bytes | None]:
        """The edges' keys for a round. Refuses while more than e are missing: it signs only one
        upload a round, which too few edges could then open."""
        seating = invitation.seating
        keys = self.contract.announced_keys.of_round(seating, invitation.round)
        if (missing := keys.count(None)) > seating.thresholds.faulty:
            raise Refusal(f"{missing} edges have no sealing key for round {invitation.round} yet")
        return keys

    def _deliver(self, seating: Seating, upload: Upload) -> None:
        """Sends an upload to one edge after another, until it has e + 1 receipts. One of those is
        an honest edge's, which sees the upload through."""
        needed, link = seating.thresholds.faulty + 1, self.transport.among(seating)
        signed = receipt_digest(seating, upload.round, upload.seat, upload.manifest_hash)
        promised: set[int] = set()
        failures = []
        for edge in link.quickest_first(self._edges(seating)):
            try:
                receipts = link.send(edge, Submit(upload))
            except Refusal as refusal:
                failures.append(f"; edge {edge}: {refusal}")
                continue
            promised.update(r.edge for r in receipts if _is_genuine(seating, r, signed))
            if len(promised) >= needed:
                return
        raise Refusal(f"the upload got {len(promised)} of {needed} receipts{''.join(failures)}")

    def _edges(self, seating: Seating) -> list[int]:
        """The order in which to try the edges. It starts at the client's seat, to spread the
        load."""
        first, count = seating.seat_of(self.identity.address) or 0, len(seating.edges)
        return [(first + offset) % count for offset in range(count)]


def _is_genuine(seating: Seating, receipt: Receipt, signed: bytes) -> bool:
    if receipt.edge not in range(len(seating.edges)):
        return False
    return signed_by(seating.edges[receipt.edge].account, signed, receipt.signature)
