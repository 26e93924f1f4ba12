"""A client: fetches the committed model, and sends one message a round."""

from typing import Any

from numpy.typing import NDArray

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.state import Phase, Status
from fl_chain.errors import Refusal, UnusableUpdate
from fl_chain.node.shelves import Shelf
from fl_chain.node.transport import Submit, Transport, fetch_model
from fl_chain.protocol.encoding import encode
from fl_chain.protocol.identity import Identity, receipt_digest, signed_by
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Roster
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.upload import Invitation, deal
from fl_chain.sharing.field import embed


class Client:
    """`upload` is the last one that it signed, and `shelf` keeps that. Each method works on the
    `status` that it is given, or else asks the chain."""

    def __init__(
        self,
        identity: Identity,
        contract: FederationContract,
        transport: Transport,
        shelf: Shelf[Upload] | None = None,
    ) -> None:
        self.identity, self.contract, self.transport = identity, contract, transport
        self._shelf = shelf
        self.upload = next(map(shelf.get, reversed(shelf.listed())), None) if shelf else None
        self._model_hash, self._dimension = b"", 0

    def fetch_model(self, status: Status | None = None) -> Model:
        """The model that the chain committed: the only one to train on."""
        status = status or self.contract.status()
        link = self.transport.among(status.roster)
        model = fetch_model(link, self._edges(status.roster), status.model_hash)
        self._model_hash, self._dimension = model.hash, model.dimension
        return model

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
        index = status.roster.client_of(self.identity.address)
        if index is None:
            raise Refusal(f"this client is not invited to round {status.round}")
        if not self.has_signed(status.round):
            upload = self.deal(status.invitation, index, update, status.now)
            if shelf := self._shelf:
                upload = shelf.keep((status.round, "signed"), upload)
                for key in shelf.listed()[:-1]:
                    shelf.drop(key)
            self.upload = upload
        return self.resend(status)

    def resend(self, status: Status) -> Upload:
        if self.upload is None or self.upload.round > status.round:
            raise Refusal(f"a reorganisation brought round {status.round} back: it signs no second")
        self._deliver(status.roster, self.upload)
        return self.upload

    def deal(self, invitation: Invitation, index: int, update: NDArray[Any], now: int) -> Upload:
        roster = invitation.roster
        encoded = encode(update, roster.max_norm)
        return deal(
            invitation,
            index,
            self.identity,
            norm=encoded.norm,
            direction=embed(encoded.direction),
            seeds=Seeds.draw(roster.context(invitation.round, index), roster.thresholds.coalitions),
            timestamp=now,
        )

    def _deliver(self, roster: Roster, upload: Upload) -> None:
        """One of e + 1 receipts is an honest edge's, which sees the upload through."""
        needed, link = roster.thresholds.faulty + 1, self.transport.among(roster)
        signed = receipt_digest(roster, upload.round, upload.client, upload.manifest_hash)
        promised: set[int] = set()
        failures = []
        for edge in link.quickest_first(self._edges(roster)):
            try:
                receipts = link.send(edge, Submit(upload))
            except Refusal as refusal:
                failures.append(f"; edge {edge}: {refusal}")
                continue
            promised.update(r.edge for r in receipts if _is_genuine(roster, r, signed))
            if len(promised) >= needed:
                return
        raise Refusal(f"the upload got {len(promised)} of {needed} receipts{''.join(failures)}")

    def _edges(self, roster: Roster) -> list[int]:
        """Each client starts with another edge, which spreads the load."""
        first, count = roster.client_of(self.identity.address) or 0, len(roster.edges)
        return [(first + offset) % count for offset in range(count)]


def _is_genuine(roster: Roster, receipt: Receipt, signed: bytes) -> bool:
    if receipt.edge not in range(len(roster.edges)):
        return False
    return signed_by(roster.edges[receipt.edge].account, signed, receipt.signature)
