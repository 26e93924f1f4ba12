"""Typed bindings of `Watermarks.sol`."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from fl_chain.chain.abi import Artifact
from fl_chain.chain.binding import Deployed
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.node import from_hex
from fl_chain.chain.state import Phase
from fl_chain.errors import InputError
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Address


@dataclass(frozen=True)
class Mark:
    id: int
    owner: Address
    after_round: int
    triggers: int
    registered_at: int
    classes: int
    root: bytes


@dataclass(frozen=True)
class Binding:
    round: int
    model_hash: bytes


@dataclass(frozen=True)
class Opening:
    input_hash: bytes
    salt: bytes
    proof: list[bytes]


class WatermarksContract(Deployed):
    def __init__(self, federation: FederationContract) -> None:
        super().__init__(federation.node, federation.registry.watermarks(), Artifact("Watermarks"))
        self._federation = federation

    def register(self, owner: Identity, root: bytes, triggers: int, classes: int) -> None:
        self._transact(owner, "register", root, triggers, classes)

    def mark(self, id_: int) -> Mark:
        owner, *rest = self._call("getMark", id_)[0]
        return Mark(id_, Address(from_hex(owner)), *rest)

    def lookup(self, owner: Address, root: bytes) -> Mark | None:
        """The earliest such registration."""
        marks = map(self.mark, range(self._call("count")[0]))
        return next((mark for mark in marks if (mark.owner, mark.root) == (owner, root)), None)

    def find(self, owner: Address, root: bytes) -> Mark:
        if (mark := self.lookup(owner, root)) is None:
            raise InputError("this watermark key is not registered with this federation")
        return mark

    def binding(self, mark: Mark) -> Binding | None:
        """None until a round that opened after the registration has committed a model."""
        federation = self._federation
        for number in range(mark.after_round + 1, federation.status().round + 1):
            if (past := federation.past(number)).phase == Phase.COMMITTED:
                (committed,) = federation.log(past, "ModelCommitted").args("ModelCommitted")
                return Binding(number, committed["modelHash"])
        return None

    def bound(self, owner: Address, root: bytes) -> Binding:
        if (binding := self.binding(self.find(owner, root))) is None:
            raise InputError("no model has been committed since this key was registered")
        return binding

    def labels(
        self, id_: int, binding: Binding, first: int, opened: Sequence[Opening]
    ) -> list[int]:
        return list(self._call("labels", id_, astuple(binding), first, [*map(astuple, opened)])[0])

    def open(
        self, sender: Identity, id_: int, binding: Binding, first: int, opened: Sequence[Opening]
    ) -> None:
        self._transact(sender, "open", id_, astuple(binding), first, [*map(astuple, opened)])
