"""The numbers that a federation agrees on, and who its members are."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import comb
from typing import Literal, NewType

from fl_chain.errors import InputError
from fl_chain.sharing.shamir import Coalition, coalitions

MAX_CLIENTS = 100
MAX_ENROLLED = 10_000
MAX_EDGES = 64
MAX_SEEDS = 512
MAX_SIZE = 2**32 - 1
# Tallies are numbered from the next number on, so that none is also a round's.
BEFORE_TALLIES = 2**31

Address = NewType("Address", bytes)
# The number that a client gets when it is enrolled, and keeps. People see ids.
ClientId = NewType("ClientId", int)
# A client's index in one round. Messages, contract calls and events use seats.
Seat = NewType("Seat", int)
Distances = Literal["public", "sealed"]

# The view seed belongs to the empty coalition. No edge is in that, so every edge gets the seed, and
# checks and recovers it like any other.
VIEW: Coalition = ()


def invited_of(enrolled: int, invited: int | None) -> int:
    """How many clients a round has: all of them, up to the limit, unless fewer are asked for."""
    if not isinstance(enrolled, int) or not 3 <= enrolled <= MAX_ENROLLED:
        raise InputError(
            f"clients must be from 3 to {MAX_ENROLLED:,}, in whole numbers, not {enrolled}"
        )
    most = min(enrolled, MAX_CLIENTS)
    if invited is not None and not 3 <= invited <= most:
        raise InputError(f"invited must be from 3 to {most}, not {invited}")
    return most if invited is None else invited


def default_hostile(clients: int) -> int:
    """How many of m clients may be hostile by default: the largest f ≤ 0.3·m with m ≥ 2f + 4, and
    1 for five clients."""
    return max(int(clients == 5), min(3 * clients // 10, (clients - 4) // 2))


@dataclass(frozen=True)
class Thresholds:
    """The counts that a round's promises rest on, checked against the protocol's limits.

    There are m clients, f of them hostile; and n edges, t of them colluding, e of those faulty.
    """

    clients: int
    hostile: int
    edges: int
    colluding: int
    faulty: int

    @classmethod
    def of(
        cls,
        clients: int,
        edges: int = 5,
        colluding: int = 1,
        faulty: int | None = None,
        hostile: int | None = None,
    ) -> "Thresholds":
        """Fills in the defaults: e = t, and f from `default_hostile`."""
        hostile = default_hostile(clients) if hostile is None else hostile
        return cls(clients, hostile, edges, colluding, colluding if faulty is None else faulty)

    def __post_init__(self) -> None:
        m, f, n, t, e = self.clients, self.hostile, self.edges, self.colluding, self.faulty
        if not all(isinstance(count, int) for count in (m, f, n, t, e)):
            raise InputError(f"counts of clients and edges must be whole numbers, not {self}")
        if not 3 <= m <= MAX_CLIENTS:
            raise InputError(f"clients must be from 3 to {MAX_CLIENTS}, not {m}")
        most = min((m - 3) // 2, (m - 1) // 3)
        if not 0 <= f <= most:
            raise InputError(
                f"hostile_clients must be from 0 to {most} with {m} clients, not {f}: "
                "f hostile clients need at least 2f+3 and 3f+1 clients"
            )
        if t < 1:
            raise InputError(f"colluding_edges must be at least 1, not {t}, or nothing is private")
        if not 0 <= e <= t:
            raise InputError(f"faulty_edges must be from 0 to colluding_edges ({t}), not {e}")
        if n > MAX_EDGES:
            raise InputError(f"edges must be at most {MAX_EDGES}, not {n}")
        if n < 2 * t + 1 + 2 * e:
            raise InputError(
                f"colluding_edges={t} and faulty_edges={e} need at least {2 * t + 1 + 2 * e} "
                f"edges (2t+1+2e), not {n}: add edges or lower one of the two"
            )
        if comb(n, t) > MAX_SEEDS:
            raise InputError(
                f"{n} edges with colluding_edges={t} need {comb(n, t)} seeds for each update, and "
                f"the limit is {MAX_SEEDS}: lower one of the two"
            )

    @property
    def coalitions(self) -> tuple[Coalition, ...]:
        return coalitions(self.edges, self.colluding)


@dataclass(frozen=True)
class Deadlines:
    """How long a round's steps may take, in seconds of the chain's time. `Terms` in IRoster.sol
    says what each spans."""

    upload: int = 3600
    relay: int = 600
    resolve: int = 3600


@dataclass(frozen=True)
class EdgeKeys:
    """An edge's public keys: the account that it signs with, and the key for its boxes."""

    account: Address
    sealing_key: bytes


@dataclass(frozen=True)
class Kind:
    """Which contracts a federation has: the release that they are from, and whether its distances
    are sealed. Version 1 is public, seals to long-term keys, and has a weaker crowd floor."""

    version: int
    sealed: bool

    @property
    def distances(self) -> Distances:
        return "sealed" if self.sealed else "public"

    @property
    def has_course(self) -> bool:
        """Whether edges also measure each update against the model's last step."""
        return self.version > 1


VERSION_1, PUBLIC, SEALED = Kind(1, sealed=False), Kind(2, sealed=False), Kind(2, sealed=True)


@dataclass(frozen=True)
class Seating:
    """The members and the terms of one round.

    An edge is known by its index in `edges`. `clients` (their accounts), `ids` and `sizes` go by
    seat.
    """

    chain_id: int
    contract: Address
    thresholds: Thresholds
    deadlines: Deadlines
    max_norm: int
    edges: tuple[EdgeKeys, ...]
    clients: tuple[Address, ...]
    ids: tuple[ClientId, ...]
    sizes: tuple[int, ...]
    kind: Kind = PUBLIC

    @property
    def coalitions(self) -> tuple[Coalition, ...]:
        """Those that an upload has a seed for, in the order of its commitments."""
        return self.thresholds.coalitions + (VIEW,) * self.kind.sealed

    def coalitions_without(self, edge: int) -> list[Coalition]:
        """Those whose seeds `edge` may hold."""
        return [coalition for coalition in self.coalitions if edge not in coalition]

    @property
    def seats(self) -> list[Seat]:
        return [Seat(seat) for seat in range(len(self.clients))]

    def id_of(self, seat: Seat) -> ClientId:
        return self.ids[seat]

    def ids_of(self, seats: Iterable[Seat]) -> list[ClientId]:
        """The ids of the clients in these seats, in ascending order."""
        return sorted(map(self.id_of, seats))

    def account_of(self, seat: Seat) -> Address:
        return self.clients[seat]

    def seat_of(self, account: Address) -> Seat | None:
        return Seat(self.clients.index(account)) if account in self.clients else None

    def edge_of(self, account: Address) -> int | None:
        return next((k for k, edge in enumerate(self.edges) if edge.account == account), None)

    def context(self, round_number: int, seat: Seat) -> bytes:
        """Names one upload. Each of its commitments, boxes and keys is bound to these bytes."""
        chain, number = self.chain_id.to_bytes(32, "big"), round_number.to_bytes(32, "big")
        return chain + self.contract + number + self.account_of(seat)
