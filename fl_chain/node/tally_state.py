"""What an edge knows and holds of tallies."""

from dataclasses import dataclass

from fl_chain.chain.state import Phase, Status
from fl_chain.chain.tallies import Result, Standing, TalliesContract
from fl_chain.errors import Refusal
from fl_chain.node.aggregation_state import AggregationState
from fl_chain.node.consent import Consent
from fl_chain.node.opening import SharesOfSum
from fl_chain.node.storage import TallyStorage
from fl_chain.node.survey import question_of
from fl_chain.node.transport import Transport, fetch_totals
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.tensor_file import sha256_of
from fl_chain.protocol.upload import Invitation
from fl_chain.sharing.blobs import Blob
from fl_chain.tallies import validation
from fl_chain.tallies.form import Form
from fl_chain.tallies.topics import Topics


@dataclass
class TallyOpening(SharesOfSum):
    """The opening of the sum of so many `sites`, with the counts of so many that are `pooled`."""

    sites: int
    pooled: int
    result: Result | None = None


class TallyState(AggregationState):
    """`form` and `topics` are those of the current tally, once `consent` has approved it."""

    contract: TalliesContract
    storage: TallyStorage
    opening: TallyOpening | None

    def __init__(
        self,
        identity: Identity,
        contract: TalliesContract,
        transport: Transport,
        storage: TallyStorage,
        consent: Consent,
    ) -> None:
        super().__init__(identity, contract, transport, storage)
        self.consent, self.form, self.topics = consent, Form(), Topics()
        self._standing = self.stage, contract.standing(self.status)

    @property
    def stage(self) -> tuple[Invitation, Phase]:
        return self.status.invitation, self.status.phase

    @property
    def standing(self) -> Standing:
        """As of `status`. It asks the chain only when that has moved on."""
        with self._lock:
            if self._standing[0] != self.stage:
                self._standing = self.stage, self.contract.standing(self.status)
            return self._standing[1]

    @property
    def best_model(self) -> bytes | None:
        standing = self.standing
        return standing.best_model if standing.best else None

    def needed_models(self) -> list[bytes]:
        """The best model, and the last that was asked about, which may become the best."""
        return [self.standing.best_model, self.status.model_hash]

    def stored(self, sum_hash: bytes) -> Blob | None:
        totals, key = self.storage.totals, (0, sum_hash.hex())
        return totals.get(key) if key in totals.list_keys() else None

    def store(self, totals: bytes) -> None:
        self.storage.totals.put((0, sha256_of([totals]).hex()), totals)

    def forget_before(self, number: int) -> None:
        with self._lock:
            self._erase_before(number)
            self.journal.forget_before(number)

    def _prepare(self, status: Status) -> int:
        self.topics = self.consent.approve_tally(status)
        if not status.commits:
            self.form = question_of(self.topics.survey, self.contract, status, self._totals).form
        elif self.topics.scores:
            self.form = validation.FORM
        else:
            raise Refusal("its file asks for no validation")
        return self.form.dimension

    def _totals(self, sum_hash: bytes) -> bytes:
        """An earlier question's sums, from a peer if it took no part in opening them."""
        if (held := self.stored(sum_hash)) is not None:
            return bytes(held[:])
        seating = self.status.seating
        peers = [edge for edge in range(len(seating.edges)) if edge != self.index]
        self.store(totals := fetch_totals(self.transport.among(seating), peers, sum_hash))
        return totals
