"""A client: fetches the committed model, and sends one message a round."""

from typing import Any

from numpy.typing import NDArray

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.state import Phase, Status
from fl_chain.errors import Refusal, UnusableUpdate
from fl_chain.node.transport import fetch_base, fetch_model
from fl_chain.node.uploader import Uploader
from fl_chain.protocol.messages import Upload
from fl_chain.protocol.model import Model, Pin
from fl_chain.protocol.parameters import Seat
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.upload import Invitation, deal_update
from fl_chain.sharing.blobs import Blob


class Client(Uploader):
    """Takes part in rounds for one key: `fetch_model`, train, then `submit`. Each method works
    on the `status` that it is given, or else asks the chain."""

    contract: FederationContract
    _model_hash, _dimension = b"", 0

    def fetch_model(self, status: Status | None = None) -> Model:
        """The model that the chain committed: the only one to train on."""
        status = status or self.contract.status()
        model = self.fetch_earlier(status.model_hash, status)
        self._model_hash, self._dimension = model.hash, model.dimension
        return model

    def fetch_earlier(self, model_hash: bytes, status: Status) -> Model:
        """A model that was committed before, such as the best, which it will not train on."""
        link = self.transport.among(status.seating)
        return fetch_model(link, self._edges(status.seating), model_hash)

    def fetch_base(self, pin: Pin) -> Blob:
        """The file of the frozen base that a committed model pins."""
        seating = self.contract.status().seating
        return fetch_base(self.transport.among(seating), self._edges(seating), pin)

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
        return self._submit(
            status, lambda seat: self.deal(status.invitation, seat, update, status.now)
        )

    def deal(self, invitation: Invitation, seat: Seat, update: NDArray[Any], now: int) -> Upload:
        """Makes the round's upload, under fresh secret seeds."""
        seating = invitation.seating
        seeds = Seeds.draw(seating.context(invitation.round, seat), seating.coalitions)
        keys = self.sealing_keys(invitation)
        return deal_update(invitation, seat, self.identity, update, seeds, now, keys)
