"""Works out each round's seating from the roster's events: the twin of `Roster.sol`'s lists."""

from fl_chain.chain.abi import Struct
from fl_chain.chain.roster import decode_seating
from fl_chain.protocol.draw import draw
from fl_chain.protocol.parameters import Address, ClientId, Seating


class RosterReplay:
    """Follows the roster through its amendments. Give it each `Amended` event in order, and ask for
    a seating as each round opens."""

    def __init__(self, chain_id: int, federation: Address, charter: Struct) -> None:
        self._chain_id, self._federation, self._charter = chain_id, federation, charter
        self._clients: dict[ClientId, Struct] = {}
        self._enrolled: list[ClientId] = []

    def amend(self, amendment: Struct) -> None:
        for id_ in amendment["removed"]:  # the last takes its place, as in the contract
            self._enrolled[self._enrolled.index(id_)] = self._enrolled[-1]
            self._enrolled.pop()
        for client in amendment["clients"]:
            if client["id"] not in self._clients:
                self._enrolled.append(client["id"])
            self._clients[client["id"]] = client
        self._terms, self._edges = amendment["terms"], amendment["edges"]

    def seating(self, model_hash: bytes, number: int) -> Seating:
        """The seating of the round with this number, which opened on this model."""
        places = draw(len(self._enrolled), self._terms["invited"], model_hash, number)
        clients = [self._clients[self._enrolled[place]] for place in places]
        structs = (self._charter, self._terms, self._edges, clients)
        return decode_seating(self._chain_id, self._federation, *structs, len(clients))
