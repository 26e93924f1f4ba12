"""Typed bindings of `Watermarks.sol`."""

from collections.abc import Sequence
from dataclasses import dataclass

from fl_chain.chain.abi import Artifact
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.deployed import Deployed
from fl_chain.chain.node import address_from
from fl_chain.chain.state import Phase
from fl_chain.errors import InputError
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Address


@dataclass(frozen=True)
class Mark:
    """A registered watermark. `root` commits to its triggers, of which there are `triggers`, and
    `after_round` is the latest round that had opened when it was registered."""

    id: int
    owner: Address
    after_round: int
    triggers: int
    registered_at: int
    classes: int
    root: bytes


@dataclass(frozen=True)
class Binding:
    """The committed model whose hash fixes a mark's labels, and the round that committed it."""

    round: int
    model_hash: bytes


@dataclass(frozen=True)
class Reveal:
    """One revealed trigger: its hash, its salt, and the Merkle proof that the mark's root has
    it."""

    input_hash: bytes
    salt: bytes
    proof: list[bytes]


class WatermarksContract(Deployed):
    """Registers a federation's marks, looks them up, and checks their revealed triggers."""

    def __init__(self, federation: FederationContract) -> None:
        super().__init__(federation.node, federation.registry.watermarks(), Artifact("Watermarks"))
        self._federation = federation

    def register(self, owner: Identity, root: bytes, triggers: int, classes: int) -> None:
        self._transact(owner, "register", root, triggers, classes)

    def mark(self, id_: int) -> Mark:
        struct = self._call("getMark", id_)
        return Mark(
            id=id_,
            owner=address_from(struct["owner"]),
            after_round=struct["afterRound"],
            triggers=struct["triggers"],
            registered_at=struct["registeredAt"],
            classes=struct["classes"],
            root=struct["root"],
        )

    def lookup(self, owner: Address, root: bytes) -> Mark | None:
        """The earliest mark that this owner registered with this root, or None."""
        marks = map(self.mark, range(self._call("count")))
        return next((mark for mark in marks if (mark.owner, mark.root) == (owner, root)), None)

    def find(self, owner: Address, root: bytes) -> Mark:
        if (mark := self.lookup(owner, root)) is None:
            raise InputError("this watermark key is not registered with this federation")
        return mark

    def binding(self, mark: Mark) -> Binding | None:
        """The first model committed by a round that opened after the mark was registered. None
        until there is one."""
        federation = self._federation
        for number in range(mark.after_round + 1, federation.status().round + 1):
            if (past := federation.past(number)).phase == Phase.COMMITTED:
                (committed,) = federation.log(past, "ModelCommitted").args("ModelCommitted")
                return Binding(number, committed["modelHash"])
        return None

    def bound(self, owner: Address, root: bytes) -> Binding:
        """The binding of this owner's mark. Raises `InputError` if it is unregistered or
        unbound."""
        if (binding := self.binding(self.find(owner, root))) is None:
            raise InputError("no model has been committed since this key was registered")
        return binding

    def labels(
        self, id_: int, binding: Binding, first: int, reveals: Sequence[Reveal]
    ) -> list[int]:
        """Has the contract check the triggers revealed from `first` on, and give their labels."""
        return list(self._call("labels", *_arguments(id_, binding, first, reveals)))

    def reveal(
        self, sender: Identity, id_: int, binding: Binding, first: int, reveals: Sequence[Reveal]
    ) -> None:
        """Publishes revealed triggers on the chain."""
        self._transact(sender, "open", *_arguments(id_, binding, first, reveals))


def _arguments(id_: int, binding: Binding, first: int, reveals: Sequence[Reveal]) -> list[object]:
    structs = [{"inputHash": r.input_hash, "salt": r.salt, "proof": r.proof} for r in reveals]
    return [id_, {"round": binding.round, "modelHash": binding.model_hash}, first, structs]


def watermarks_of(federation: FederationContract) -> list[WatermarksContract]:
    """The marks' contract of each of a federation's deployments, the oldest first. A mark stays
    where it was registered when the federation is upgraded."""
    return list(map(WatermarksContract, federation.lineage))


def holder_of(federation: FederationContract, owner: Address, root: bytes) -> WatermarksContract:
    """The earliest contract in which this mark is bound to a model, or else the present one."""
    *earlier, present = watermarks_of(federation)
    for watermarks in earlier:
        if (mark := watermarks.lookup(owner, root)) and watermarks.binding(mark):
            return watermarks
    return present
