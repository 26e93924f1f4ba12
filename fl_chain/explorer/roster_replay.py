"""Works out each round's seating from the roster's events: the twin of `Roster.sol`'s lists."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fl_chain.chain.abi import Struct
from fl_chain.chain.roster import ModelSince, decode_seating
from fl_chain.protocol.draw import draw
from fl_chain.protocol.parameters import VERSION_1, Address, ClientId, Kind, Seating


@dataclass(frozen=True)
class _Roster:
    """The roster as one amendment left it. `clients` are in the contract's order."""

    terms: Struct
    edges: Sequence[Struct]
    clients: Sequence[Struct]

    @property
    def seats(self) -> int:
        return int(min(len(self.clients), self.terms["invited"]))


class RosterReplay:
    """Follows the roster through its amendments. Give it each `Amended` event in order, and call
    `seat` once as each round opens. A successor's draws go on from its predecessor's `since`."""

    def __init__(
        self, chain_id: int, federation: Address, charter: Struct, since: ModelSince | None
    ) -> None:
        self._since, self._retries = since, 0
        self._chain_id, self._federation, self._charter = chain_id, federation, charter
        self._clients: dict[ClientId, Struct] = {}
        self._enrolled: list[ClientId] = []
        self._first: _Roster | None = None
        # The rosters that draws use: on the present model, and on the next.
        self._frozen: _Roster | None = None
        self._next_frozen: _Roster | None = None

    def amend(self, amendment: Struct) -> None:
        for id_ in amendment["removed"]:  # the last takes its place, as in the contract
            self._enrolled[self._enrolled.index(id_)] = self._enrolled[-1]
            self._enrolled.pop()
        for client in amendment["clients"]:
            if client["id"] not in self._clients:
                self._enrolled.append(client["id"])
            self._clients[client["id"]] = client
        clients = [self._clients[id_] for id_ in self._enrolled]
        self._latest = _Roster(amendment["terms"], amendment["edges"], clients)
        self._first = self._first or self._latest

    def founding(self, kind: Kind) -> Seating:
        """The edges and the terms that hold before the first round. It seats no client."""
        first = self._first or self._latest
        return self._seating(kind, replace(first, clients=[]), first.seats)

    def everyone(self, kind: Kind) -> Seating:
        """The latest amendment's own seating, which the owner's questions have."""
        return self._seating(kind, self._latest, self._latest.seats)

    def seat(self, kind: Kind, model_hash: bytes, number: int, commits: int) -> Seating:
        """The seating of the round with this number, which opened on this model, after this many
        were committed.

        Since version 2 a draw takes the clients, their count and f as they stood when the round
        that made that model opened. Each abort moves on to that model's next draw, and an
        amendment goes back to its first.
        """
        latest = self._latest
        if self._since is None or self._since.commits != commits:
            self._since, self._retries, frozen = ModelSince(commits, number), 0, self._next_frozen
        else:
            self._retries = self._retries + 1 if latest is self._next_frozen else 0
            frozen = self._frozen
        self._frozen, self._next_frozen = frozen or latest, latest
        pool, nonce = latest, number
        if kind != VERSION_1 and latest.seats < len(latest.clients):
            pool, nonce = self._frozen, self._since.first_round + self._retries
        places = draw(len(pool.clients), pool.seats, model_hash, nonce)
        terms = {**latest.terms, "hostile": pool.terms["hostile"]}
        seated = _Roster(terms, latest.edges, [pool.clients[place] for place in places])
        return self._seating(kind, seated, pool.seats)

    def _seating(self, kind: Kind, roster: _Roster, seats: int) -> Seating:
        structs = (self._charter, roster.terms, roster.edges, roster.clients)
        return replace(decode_seating(self._chain_id, self._federation, *structs, seats), kind=kind)
