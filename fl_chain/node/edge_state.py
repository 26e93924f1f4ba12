"""What an edge knows and holds. Its steps and its request handler share this across threads."""

from collections.abc import Collection, Sequence

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.state import Status
from fl_chain.errors import Refusal
from fl_chain.node.aggregation_state import AggregationState
from fl_chain.node.consent import Consent
from fl_chain.node.memories import Memories
from fl_chain.node.opening import Opening
from fl_chain.node.storage import Storage
from fl_chain.node.tally_state import TallyState
from fl_chain.node.transport import Transport
from fl_chain.node.viewing_keys import ViewingKeys
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import BEFORE_TALLIES, Address
from fl_chain.protocol.server_step import Trajectory
from fl_chain.sharing.blobs import Blob

KEPT_MODELS = 4


class EdgeState(AggregationState):
    """The chain's `status` as last seen, what is in `storage`, and the work of the current round.

    `trajectory` (with the model that the round trains on), `inbox`, `opening` and `auditors` belong
    to that round, and go when the next begins. A round that `consent` refuses has none of them.
    `membership` is the owner's latest, which may not hold yet, and `tallies` is set if the
    federation has any.
    """

    contract: FederationContract
    storage: Storage
    opening: Opening | None

    def __init__(
        self,
        identity: Identity,
        contract: FederationContract,
        transport: Transport,
        storage: Storage,
        consent: Consent,
    ) -> None:
        super().__init__(identity, contract, transport, storage)
        self.viewing_keys = ViewingKeys(storage.viewing_keys)
        self.memories, self._consent = Memories(storage.memories), consent
        self.auditors: Sequence[Address] = ()
        self.trajectory: Trajectory | None = None
        self.tallies: TallyState | None = None
        self._previous_hashes: dict[tuple[int, bytes], bytes | None] = {}
        self._read_membership()

    def refresh(self) -> Status:
        with self._lock:
            if (status := super().refresh()).latest_amendment != self._membership_as_of:
                self._read_membership()
            return status

    def of(self, number: int) -> AggregationState:
        """The state that a request with this number is about: this one, or the tallies'."""
        return self.tallies if self.tallies and number >= BEFORE_TALLIES else self

    def is_member(self, account: Address) -> bool:
        """Whether an account is enrolled. Asks nothing of the chain, so a stranger costs little."""
        seating = self.status.seating
        in_round = account in seating.clients or seating.edge_of(account) is not None
        return in_round or account in self._members

    def may_call(self, account: Address) -> bool:
        """Whether an account may send any request at all: a member, or an auditor."""
        return self.is_member(account) or self._consent.is_auditor(account)

    def is_edge(self, account: Address) -> bool:
        """Whether an account is an edge of the current round, or of the last one."""
        return self.status.seating.edge_of(account) is not None

    def check_consent(self) -> None:
        """Raises `Refusal` unless its operator agreed to the current round's members, or the last
        round's. The owner can seat an edge of its own, and so pass `is_edge`."""
        with self._lock:
            self._consent.approve(self.status)

    def store_model(self, model: Model) -> None:
        """Keeps a model for others to fetch. They ask by its hash, so a wrong one does no harm."""
        with self._lock:
            if self.stored_model(model.hash) is None:
                self.storage.models.put((self.status.round, model.hash.hex()), model.data)

    def stored_model(self, model_hash: bytes) -> Blob | None:
        models, name = self.storage.models, model_hash.hex()
        return next((models.get(key) for key in models.list_keys() if key[1] == name), None)

    def previous_model(self, status: Status) -> Model | None:
        """The model that the model of `status` was made from; None for a first model. Raises
        `Refusal` if this edge lacks it. It fetches and keeps only its `needed_models`."""
        if (model_hash := self._previous_hash(status)) is None:
            return None
        if (data := self.stored_model(model_hash)) is None:
            raise Refusal(f"it lacks the previous model, {model_hash.hex()}")
        return Model(bytes(data[:]))

    def needed_models(self, status: Status) -> list[bytes]:
        """The hashes of the models that a step starts from: the committed one, and mostly the one
        before it."""
        if not self._needs_previous(status):
            return [status.model_hash]
        return [status.model_hash, *filter(None, [self._previous_hash(status)])]

    def missing_models(self, status: Status) -> list[bytes]:
        return [wanted for wanted in self.needed_models(status) if not self.stored_model(wanted)]

    def forget_before(self, number: int, confirmed_models: Collection[bytes]) -> None:
        """Deletes earlier rounds' uploads and sealing keys, and all but the last few models. Those
        that are needed now, or as of the last confirmed block, always stay, as does the best."""
        with self._lock:
            self._erase_before(number)
            scored = self.tallies.needed_models() if self.tallies else []
            wanted = (*self.needed_models(self.status), *confirmed_models, *scored)
            needed = {model_hash.hex() for model_hash in wanted}
            for key in self.storage.models.list_keys()[:-KEPT_MODELS]:
                if key[1] not in needed:
                    self.storage.models.delete(key)
            self.journal.forget_before(number)

    def _prepare(self, status: Status) -> int:
        if not (data := self.stored_model(status.model_hash)):
            raise Refusal("it lacks the model")
        auditors, step = self._consent.approve(status), self._consent.server_step(status)
        previous = self.previous_model(status) if self._needs_previous(status) else None
        self.auditors = auditors
        self.trajectory = Trajectory(Model(bytes(data[:])), step, status.commits, previous)
        return self.trajectory.model.dimension

    def _end_round(self) -> None:
        super()._end_round()
        self.trajectory, self.auditors = None, ()

    def _needs_previous(self, status: Status) -> bool:
        """Whether the last step is measured along, or carried on."""
        step = self._consent.server_step(status)
        is_measured = status.seating.kind.has_course and status.commits != step.forget_step
        return is_measured or step.needs_previous(status.commits)

    def _previous_hash(self, status: Status) -> bytes | None:
        """Asks the chain once for each committed model."""
        with self._lock:
            if (key := (status.commits, status.model_hash)) not in self._previous_hashes:
                recent = dict(list(self._previous_hashes.items())[-KEPT_MODELS:])
                self._previous_hashes = recent | {key: self.contract.previous_model_hash(status)}
            return self._previous_hashes[key]

    def _read_membership(self) -> None:
        roster, as_of = self.contract.registry, self.status.latest_amendment
        self.membership = membership = roster.membership()
        self._members = {
            roster.owner(),
            *(edge.account for edge in membership.edges),
            *(client.account for client in membership.clients.values()),
        }
        self._membership_as_of = as_of
