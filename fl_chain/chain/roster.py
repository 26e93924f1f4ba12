"""Typed bindings of `Roster.sol`: the owner's side of a federation."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from eth_abi.abi import decode
from eth_hash.auto import keccak

from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.binding import Deployed, create
from fl_chain.chain.node import Node, from_hex, to_hex
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Address, Deadlines, EdgeKeys, Roster, Thresholds

UNLIMITED = 2**32 - 1
# So many enrolments fit a transaction, and so many members an answer.
_BATCH, _PAGE = 100, 1000


@dataclass(frozen=True)
class Enrolment:
    account: Address
    size: int = 1


@dataclass(frozen=True)
class Standing:
    """A client, and in how many rounds it was flagged, and rejected."""

    account: Address
    size: int
    flagged: int
    rejected: int
    enrolled: bool


@dataclass(frozen=True)
class Membership:
    """All that the owner decides. `thresholds.clients` are invited to a round, of the `clients`
    enrolled under their ids; `models` is when to stop; `settings` is JSON."""

    thresholds: Thresholds
    deadlines: Deadlines
    edges: Sequence[EdgeKeys]
    clients: Mapping[int, Enrolment] = field(repr=False)
    models: int = UNLIMITED
    settings: bytes = b""

    def amendment(self, changed: Sequence[int], removed: Sequence[int]) -> tuple[object, ...]:
        counts = self.thresholds
        terms = (counts.hostile, counts.clients, *astuple(self.deadlines), self.models)
        clients = [(id_, *astuple(self.clients[id_])) for id_ in changed]
        return terms, list(map(astuple, self.edges)), clients, removed, self.settings


class RosterContract(Deployed):
    def __init__(self, node: Node, address: Address, artifacts: Path = SHIPPED) -> None:
        super().__init__(node, address, Artifact("Roster", artifacts))

    @classmethod
    def deploy(
        cls,
        node: Node,
        owner: Identity,
        charter: tuple[object, ...],
        membership: Membership,
        artifacts: Path,
    ) -> "RosterContract":
        first = membership.amendment(sorted(membership.clients)[:_BATCH], [])
        address = create(node, owner, Artifact("Roster", artifacts), charter, first)
        roster = cls(node, address, artifacts)
        if len(membership.clients) > _BATCH:
            roster.amend(owner, membership)
        return roster

    @cached_property
    def _charter(self) -> tuple[Any, ...]:
        return self._call("charter")

    def rule_name(self) -> str:
        call = {"to": self._charter[3], "data": to_hex(keccak(b"name()")[:4])}
        return str(decode(["string"], from_hex(self.node.request("eth_call", call, "latest")))[0])

    def watermarks(self) -> Address:
        return _account(self._call("watermarks")[0])

    def first_block(self) -> int:
        return int(self._call("FIRST_BLOCK")[0])

    def owner(self) -> Address:
        return _account(self._call("owner")[0])

    def settings(self) -> bytes:
        return bytes(self._call("settings")[0])

    def seated(self, federation: Address, seating: int, block: int | None = None) -> Roster:
        return self._seated(federation, seating, block)[0]

    def standings(self) -> list[Standing]:
        """Of every client ever enrolled, by id."""
        found: list[Standing] = []
        while True:
            page = self._call("members", len(found), _PAGE)[0]
            found += [Standing(_account(m[0]), m[1], m[2], m[3], m[4] != 0) for m in page]
            if len(page) < _PAGE:
                return found

    def membership(self) -> Membership:
        """As the latest amendment left it."""
        roster, models = self._seated(self.address, self._call("latest")[0], None)
        clients = {
            id_: Enrolment(standing.account, standing.size)
            for id_, standing in enumerate(self.standings())
            if standing.enrolled
        }
        settings = self.settings()
        return Membership(
            roster.thresholds, roster.deadlines, roster.edges, clients, models, settings
        )

    def serve(self, owner: Identity, federation: Address, watermarks: Address) -> None:
        self._transact(owner, "serve", federation, watermarks)

    def amend(self, owner: Identity, wanted: Membership) -> None:
        """Holds from the next round on. Many changes of clients take several transactions."""
        enrolled = self.membership().clients
        changed = sorted(i for i, client in wanted.clients.items() if enrolled.get(i) != client)
        removed = sorted(enrolled.keys() - wanted.clients.keys())
        while True:
            # Those who come, before those who go: each step must leave enough clients.
            coming, changed = changed[:_BATCH], changed[_BATCH:]
            going, removed = ([], removed) if changed else (removed[:_BATCH], removed[_BATCH:])
            self._transact(owner, "amend", wanted.amendment(coming, going))
            if not changed and not removed:
                return

    def hand_over(self, owner: Identity, successor: Address) -> None:
        self._transact(owner, "transferOwnership", successor)

    def take_over(self, successor: Identity) -> None:
        self._transact(successor, "acceptOwnership")

    def _seated(self, federation: Address, seating: int, block: int | None) -> tuple[Roster, int]:
        (_, invited, _, _, terms), edges, clients = self._call("seated", seating, block=block)
        hostile, _, upload, relay, resolve, models = terms
        colluding, faulty, max_norm, _ = self._charter
        roster = Roster(
            self.node.chain_id,
            federation,
            Thresholds(invited, hostile, len(edges), colluding, faulty),
            Deadlines(upload, relay, resolve),
            max_norm,
            tuple(EdgeKeys(_account(account), key) for account, key in edges),
            tuple(_account(account) for _, account, _ in clients),
            tuple(id_ for id_, _, _ in clients),
        )
        return roster, models


def _account(text: str) -> Address:
    return Address(from_hex(text))
