"""Who sat in each round, from the roster's events: the twin of `Roster.sol`'s bookkeeping."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fl_chain.chain.node import from_hex
from fl_chain.protocol.draw import draw
from fl_chain.protocol.parameters import Address, Deadlines, EdgeKeys, Roster, Thresholds


@dataclass(frozen=True)
class Seating:
    roster: Roster
    sizes: list[int]


class Enrolment:
    def __init__(self, chain_id: int, federation: str, charter: Mapping[str, Any]) -> None:
        self._where, self._charter = (chain_id, Address(from_hex(federation))), charter
        self._clients: dict[int, tuple[Address, int]] = {}
        self._enrolled: list[int] = []

    def amend(self, amendment: Mapping[str, Any]) -> None:
        for id_ in amendment["removed"]:
            self._enrolled[self._enrolled.index(id_)] = self._enrolled[-1]
            self._enrolled.pop()
        for client in amendment["clients"]:
            if client["id"] not in self._clients:
                self._enrolled.append(client["id"])
            self._clients[client["id"]] = Address(from_hex(client["account"])), client["size"]
        self._terms = amendment["terms"]
        self._edges = tuple(
            EdgeKeys(Address(from_hex(edge["account"])), edge["sealingKey"])
            for edge in amendment["edges"]
        )

    def seat(self, model_hash: bytes, number: int) -> Seating:
        terms, charter, enrolled = self._terms, self._charter, self._enrolled
        places = draw(len(enrolled), terms["invited"], model_hash, number)
        ids = tuple(enrolled[place] for place in places)
        counts = (len(ids), terms["hostile"], len(self._edges))
        roster = Roster(
            *self._where,
            Thresholds(*counts, charter["colluding"], charter["faulty"]),
            Deadlines(terms["uploadSeconds"], terms["relaySeconds"], terms["resolveSeconds"]),
            charter["maxNorm"],
            self._edges,
            tuple(self._clients[id_][0] for id_ in ids),
            ids,
        )
        return Seating(roster, [self._clients[id_][1] for id_ in ids])
