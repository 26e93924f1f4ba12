"""The requests that an edge answers, and the way that they reach it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, Self, TypeVar

from fl_chain.errors import Refusal
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.model import Model, Pin
from fl_chain.protocol.parameters import Address, Seat, Seating
from fl_chain.protocol.tensor_file import sha256_of
from fl_chain.sharing.blobs import Blob
from fl_chain.sharing.shamir import Coalition

Answer = TypeVar("Answer")


class Request(Generic[Answer]):
    """A request to an edge, typed by its answer. Any member may send `GetModel`, `GetBase` and
    `GetTotals`, a client `Submit`, and the owner `PutModel` and `PutBase`. A round's edges and
    auditors may send `GetViewingKey`. The others are for edges. A `round` may be a tally's."""


@dataclass(frozen=True)
class GetModel(Request[Blob]):
    """Asks for the bytes of the model with this hash."""

    model_hash: bytes


@dataclass(frozen=True)
class PutModel(Request[None]):
    """Hands an edge the first model, which the chain has committed already."""

    model_hash: bytes
    data: Blob = field(repr=False)


@dataclass(frozen=True)
class GetBase(Request[Blob]):
    """Asks for the file of a frozen base, by the hash and the size that a model pins."""

    base_hash: bytes
    size: int


@dataclass(frozen=True)
class PutBase(Request[None]):
    """Hands an edge the frozen base that the committed model pins."""

    base_hash: bytes
    data: Blob = field(repr=False)


@dataclass(frozen=True)
class Submit(Request[list[Receipt]]):
    """A client's upload, answered with the receipts of the edge and of the peers it relayed to."""

    upload: Upload


@dataclass(frozen=True)
class Offer(Request[set[Seat]]):
    """Tells a peer of uploads, by seat and manifest hash; answered with the seats that it wants."""

    round: int
    manifest_hashes: dict[Seat, bytes]


@dataclass(frozen=True)
class Relay(Request[list[Receipt]]):
    """Passes an upload to a peer. Answered with its receipt, unless it is too late to promise."""

    upload: Upload


@dataclass(frozen=True)
class GetUpload(Request[Upload]):
    """Asks a peer for an upload that the caller lacks."""

    round: int
    seat: Seat


@dataclass(frozen=True)
class GetSeeds(Request[bytes]):
    """Asks a peer for seeds of an upload; answered with a box sealed to `reply_key`, which the
    caller has made for this request alone."""

    round: int
    seat: Seat
    coalitions: tuple[Coalition, ...]
    reply_key: bytes


@dataclass(frozen=True)
class GetMemory(Request[Blob]):
    """Asks a peer for the rule's memory with this commitment; answered with a box sealed to
    `reply_key`, or with nothing if the peer lacks it."""

    commitment: bytes
    reply_key: bytes


@dataclass(frozen=True)
class GetViewingKey(Request[Blob]):
    """Asks for a sealed round's viewing key; answered with a box sealed to `reply_key`."""

    round: int
    seal: bytes
    reply_key: bytes


@dataclass(frozen=True)
class GetShareOfSum(Request[Blob]):
    """Asks a peer for its share of the round's sum under these weights."""

    round: int
    weights_hash: bytes


@dataclass(frozen=True)
class GetTotals(Request[Blob]):
    """Asks for the opened sums of one of the schema's questions, by their hash."""

    sum_hash: bytes


class Transport(Protocol):
    """Carries one party's requests to the edges.

    It must tell an edge, truly, who is calling, and keep what is said from anyone else. It need not
    vouch for answers: every party checks what it gets.
    """

    def among(self, seating: Seating) -> "Transport":
        """A transport to the edges of this seating, which it knows by their indices there."""

    def send(self, edge: int, request: Request[Answer]) -> Answer:
        """Returns the edge's answer. Raises `Refusal` if it refuses or cannot be reached."""

    def quickest_first(self, edges: Iterable[int]) -> list[int]:
        """Orders edges so that the slow or silent come last; the others keep their order."""


class Handler(Protocol):
    """An edge's side of a transport: answers a request whose caller is authenticated."""

    def handle(self, caller: Address, request: Request[Answer]) -> Answer: ...


@dataclass(frozen=True)
class MemoryTransport:
    """Calls edges that live in this process, and keep their indices from round to round."""

    caller: Address
    handler_of: Callable[[int], Handler]

    def among(self, seating: Seating) -> Self:
        return self

    def send(self, edge: int, request: Request[Answer]) -> Answer:
        return self.handler_of(edge).handle(self.caller, request)

    def quickest_first(self, edges: Iterable[int]) -> list[int]:
        return list(edges)


@dataclass(frozen=True)
class TallyTransport:
    """Carries a tally's requests. Edges know callers only under the `federation`'s address."""

    transport: Transport
    federation: Address

    def among(self, seating: Seating) -> Transport:
        return self.transport.among(replace(seating, contract=self.federation))

    def send(self, edge: int, request: Request[Answer]) -> Answer:
        return self.transport.send(edge, request)

    def quickest_first(self, edges: Iterable[int]) -> list[int]:
        return self.transport.quickest_first(edges)


def fetch_totals(transport: Transport, edges: Iterable[int], sum_hash: bytes) -> bytes:
    """The opened sums with this hash, from the first edge that has them."""
    return bytes(_fetch(transport, edges, GetTotals(sum_hash), sum_hash, "sum")[:])


def fetch_model(transport: Transport, edges: Iterable[int], model_hash: bytes) -> Model:
    """The model with this hash, from the first edge that has it."""
    return Model(bytes(_fetch(transport, edges, GetModel(model_hash), model_hash, "model")[:]))


def fetch_base(transport: Transport, edges: Iterable[int], pin: Pin) -> Blob:
    """The file of the base with this pin, from the first edge that has it."""
    wanted = bytes.fromhex(pin.hash)
    return _fetch(transport, edges, GetBase(wanted, pin.size), wanted, "base")


def _fetch(
    transport: Transport, edges: Iterable[int], request: Request[Blob], wanted: bytes, what: str
) -> Blob:
    failures = []
    for edge in transport.quickest_first(edges):
        try:
            data = transport.send(edge, request)
        except Refusal as refusal:
            failures.append(f"edge {edge}: {refusal}")
            continue
        if sha256_of([data]) == wanted:
            return data
        failures.append(f"edge {edge}: it sent another {what}")
    raise Refusal(f"no edge gave the committed {what} ({'; '.join(failures)})")
