"""Typed bindings of `Watermarks.sol`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from fl_chain.chain.abi import SHIPPED, Artifact, Struct
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.deployed import Deployed
from fl_chain.chain.node import address_from
from fl_chain.chain.state import Phase
from fl_chain.errors import InputError
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Address, ClientId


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
    """Consecutive triggers from the index `first` on: the hash of their form, their seeds, and the
    Merkle proof that the mark's root has them."""

    form: bytes
    first: int
    seeds: list[bytes]
    proof: list[bytes]


class WatermarksContract(Deployed):
    """Registers a federation's marks, looks them up, and checks their revealed triggers."""

    def __init__(self, federation: FederationContract) -> None:
        self._federation, self.is_of_version_1 = federation, federation.kind.version == 1
        artifact = Artifact("Watermarks", SHIPPED / "v1" if self.is_of_version_1 else SHIPPED)
        super().__init__(federation.node, federation.registry.watermarks(), artifact)

    def register(
        self, owner: Identity, client: ClientId, root: bytes, triggers: int, classes: int
    ) -> None:
        """Registers a mark for the enrolled `client`, whose key is `owner`."""
        enrolled = [] if self.is_of_version_1 else [client]
        self._transact(owner, "register", *enrolled, root, triggers, classes)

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

    def labels(self, id_: int, binding: Binding, reveal: Reveal) -> list[int]:
        """Has the contract check revealed triggers, and give their labels."""
        return list(self._call("labels", id_, _struct(binding), asdict(reveal)))

    def open(self, sender: Identity, id_: int, binding: Binding, reveal: Reveal) -> None:
        """Publishes revealed triggers on the chain."""
        if self.is_of_version_1:
            raise InputError(
                "this mark is in a contract of version 1, which cannot read a new key's triggers: "
                "the claim's file holds without being published"
            )
        self._transact(sender, "open", id_, _struct(binding), asdict(reveal))

    def open_version_1(
        self,
        sender: Identity,
        id_: int,
        binding: Binding,
        first: int,
        openings: Sequence[tuple[bytes, bytes, list[bytes]]],
    ) -> None:
        """Publishes triggers of version 1, each as its hash, its salt and its Merkle proof."""
        structs = [dict(zip(("inputHash", "salt", "proof"), one, strict=True)) for one in openings]
        self._transact(sender, "open", id_, _struct(binding), first, structs)


def _struct(binding: Binding) -> Struct:
    return {"round": binding.round, "modelHash": binding.model_hash}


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
