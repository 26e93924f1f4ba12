"""A client: fetches the committed model, and sends one message a round."""

from typing import Any

from numpy.typing import NDArray

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.state import Phase
from fl_chain.errors import Refusal, UnusableUpdate
from fl_chain.node.transport import Submit, Transport, fetch_model
from fl_chain.protocol.encoding import encode
from fl_chain.protocol.identity import Identity, receipt_digest, signed_by
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.model import Model
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.upload import Invitation, deal
from fl_chain.sharing.field import embed


class Client:
    def __init__(
        self, identity: Identity, contract: FederationContract, transport: Transport
    ) -> None:
        self.identity, self.contract, self.transport = identity, contract, transport
        self.roster = contract.roster
        self.index = self.roster.clients.index(identity.address)
        self.upload: Upload | None = None
        self._model_hash, self._dimension = b"", 0
        # Each client starts with another edge, which spreads the load.
        count = len(self.roster.edges)
        self._edges = [(self.index + offset) % count for offset in range(count)]

    def fetch_model(self) -> Model:
        """The model that the chain committed: the only one to train on."""
        model = fetch_model(self.transport, self._edges, self.contract.status().model_hash)
        self._model_hash, self._dimension = model.hash, model.dimension
        return model

    def submit(self, update: NDArray[Any]) -> Upload:
        """Shares an update of the fetched model. Called again in the same round, it resends the
        first upload: a client signs one manifest a round."""
        status = self.contract.status()
        if status.phase != Phase.RECORDING:
            raise Refusal(f"no round is taking uploads: the phase is {status.phase.name.lower()}")
        if status.model_hash != self._model_hash:
            raise Refusal("the update is not of the committed model: fetch that and train again")
        if update.shape != (self._dimension,):
            raise UnusableUpdate(f"the update has shape {update.shape}, not ({self._dimension},)")
        if self.upload is None or self.upload.round != status.round:
            self.upload = self._deal(status.invitation(self.roster), update, status.now)
        self._deliver(self.upload)
        return self.upload

    def _deal(self, invitation: Invitation, update: NDArray[Any], now: int) -> Upload:
        encoded = encode(update, self.roster.max_norm)
        context = self.roster.context(invitation.round, self.index)
        return deal(
            invitation,
            self.index,
            self.identity,
            norm=encoded.norm,
            direction=embed(encoded.direction),
            seeds=Seeds.draw(context, self.roster.thresholds.coalitions),
            timestamp=now,
        )

    def _deliver(self, upload: Upload) -> None:
        """One of e + 1 receipts is an honest edge's, which sees the upload through."""
        needed = self.roster.thresholds.faulty + 1
        signed = receipt_digest(self.roster, upload.round, self.index, upload.manifest_hash)
        promised: set[int] = set()
        failures = []
        for edge in self._edges:
            try:
                receipts = self.transport.send(edge, Submit(upload))
            except Refusal as refusal:
                failures.append(f"; edge {edge}: {refusal}")
                continue
            promised.update(r.edge for r in receipts if self._is_genuine(r, signed))
            if len(promised) >= needed:
                return
        raise Refusal(f"the upload got {len(promised)} of {needed} receipts{''.join(failures)}")

    def _is_genuine(self, receipt: Receipt, signed: bytes) -> bool:
        if receipt.edge not in self._edges:
            return False
        return signed_by(self.roster.edges[receipt.edge].account, signed, receipt.signature)
