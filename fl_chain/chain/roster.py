"""Typed bindings of `Roster.sol`: the owner's side of a federation."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from fl_chain.chain.abi import SHIPPED, Artifact, Struct
from fl_chain.chain.announced_keys import KeyAnnouncements
from fl_chain.chain.deployed import create
from fl_chain.chain.node import Node, address_from
from fl_chain.chain.rule import RuleContract
from fl_chain.protocol.encoding import DEFAULT_MAX_NORM
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Address, ClientId, Deadlines, EdgeKeys, Seating, Thresholds

UNLIMITED = 2**32 - 1
# How many enrolments fit one transaction, and how many members one call's answer.
_BATCH, _PAGE = 100, 1000
# A removal costs more, and may share its transaction with a batch of enrolments.
_REMOVALS = 40


@dataclass(frozen=True)
class Enrolment:
    """A client as the owner enrols it."""

    account: Address
    size: int = 1


@dataclass(frozen=True)
class Standing:
    """A client as the roster has it, with the counts of rounds that flagged and rejected it."""

    account: Address
    size: int
    flagged: int
    rejected: int
    enrolled: bool


@dataclass(frozen=True)
class Membership:
    """All that the owner can amend: the members and the terms.

    A round invites `thresholds.clients` of the enrolled `clients`. No round opens once `models`
    are committed. `settings` are the parties' training settings, as JSON.
    """

    thresholds: Thresholds
    deadlines: Deadlines
    edges: Sequence[EdgeKeys]
    clients: Mapping[ClientId, Enrolment] = field(repr=False)
    models: int = UNLIMITED
    settings: bytes = b""

    def amendment(self, changed: Sequence[ClientId], removed: Sequence[ClientId]) -> Struct:
        """The contract's `Amendment` that sets these terms, and changes these clients."""
        return {
            "terms": {
                "hostile": self.thresholds.hostile,
                "invited": self.thresholds.clients,
                "uploadSeconds": self.deadlines.upload,
                "relaySeconds": self.deadlines.relay,
                "resolveSeconds": self.deadlines.resolve,
                "models": self.models,
            },
            "edges": [{"account": e.account, "sealingKey": e.sealing_key} for e in self.edges],
            "clients": [{"id": id_, **asdict(self.clients[id_])} for id_ in changed],
            "removed": removed,
            "settings": self.settings,
        }


def decode_seating(
    chain_id: int,
    federation: Address,
    charter: Struct,
    terms: Struct,
    edges: Sequence[Struct],
    clients: Sequence[Struct],
    seats: int,
) -> Seating:
    """Builds a round's seating from the structs of `IRoster.sol`. `clients` go by seat, and fill
    all `seats` unless they are yet to be drawn."""
    return Seating(
        chain_id,
        federation,
        _thresholds(charter, terms, len(edges), seats),
        _deadlines(terms),
        charter["maxNorm"],
        edges=_edge_keys(edges),
        clients=tuple(address_from(client["account"]) for client in clients),
        ids=tuple(ClientId(client["id"]) for client in clients),
        sizes=tuple(client["size"] for client in clients),
    )


def _unless_zero(text: str) -> Address | None:
    return address if any(address := address_from(text)) else None


def _thresholds(charter: Struct, terms: Struct, edges: int, clients: int) -> Thresholds:
    return Thresholds(clients, terms["hostile"], edges, charter["colluding"], charter["faulty"])


def _deadlines(terms: Struct) -> Deadlines:
    return Deadlines(terms["uploadSeconds"], terms["relaySeconds"], terms["resolveSeconds"])


def _edge_keys(edges: Sequence[Struct]) -> tuple[EdgeKeys, ...]:
    return tuple(EdgeKeys(address_from(edge["account"]), edge["sealingKey"]) for edge in edges)


@dataclass(frozen=True)
class ModelSince:
    """A model, by the count of commits, and the first round that opened on it."""

    commits: int
    first_round: int


class RosterContract(KeyAnnouncements):
    """Reads and amends who takes part in a federation, and on what terms."""

    def __init__(self, node: Node, address: Address, artifacts: Path = SHIPPED) -> None:
        super().__init__(node, address, Artifact("Roster", artifacts))

    @classmethod
    def deploy(
        cls,
        node: Node,
        owner: Identity,
        membership: Membership,
        rule: str,
        max_norm: int = DEFAULT_MAX_NORM,
        artifacts: Path = SHIPPED,
    ) -> "RosterContract":
        """Deploys a rule, and a roster with that rule and this membership."""
        charter = {
            "colluding": membership.thresholds.colluding,
            "faulty": membership.thresholds.faulty,
            "maxNorm": max_norm,
            "rule": create(node, owner, Artifact(rule, artifacts)),
        }
        first = membership.amendment(sorted(membership.clients)[:_BATCH], [])
        address = create(node, owner, Artifact("Roster", artifacts), charter, first)
        roster = cls(node, address, artifacts)
        if len(membership.clients) > _BATCH:
            roster.amend(owner, membership)
        return roster

    @cached_property
    def _charter(self) -> Struct:
        return dict(self._call("charter"))

    def rule(self) -> RuleContract:
        return RuleContract(self.node, address_from(self._charter["rule"]))

    def watermarks(self) -> Address:
        return address_from(self._call("watermarks"))

    def first_block(self) -> int:
        return int(self._call("FIRST_BLOCK"))

    def owner(self) -> Address:
        return address_from(self._call("owner"))

    def settings(self) -> bytes:
        return bytes(self._call("settings"))

    def seating(self, federation: Address, index: int, block: int | None = None) -> Seating:
        """The seating with this index, as a round's `seating` field gives it."""
        seated = self._call("seated", index, block=block)
        terms, edges, clients = seated["seating"]["terms"], seated["edges"], seated["clients"]
        chain_id, seats = self.node.chain_id, seated["seating"]["clients"]
        return decode_seating(chain_id, federation, self._charter, terms, edges, clients, seats)

    def standings(self) -> list[Standing]:
        """The standing of every client ever enrolled, by id."""
        found: list[Standing] = []
        while True:
            page = self._call("members", len(found), _PAGE)
            for member in page:
                account, enrolled = address_from(member["account"]), member["place"] != 0
                found.append(
                    Standing(
                        account, member["size"], member["flagged"], member["rejected"], enrolled
                    )
                )
            if len(page) < _PAGE:
                return found

    def membership(self) -> Membership:
        """The members and the terms, as the latest amendment left them."""
        latest = self._call("seated", self._call("latest"))
        terms, edges = latest["seating"]["terms"], _edge_keys(latest["edges"])
        clients = {
            ClientId(id_): Enrolment(standing.account, standing.size)
            for id_, standing in enumerate(self.standings())
            if standing.enrolled
        }
        thresholds = _thresholds(self._charter, terms, len(edges), latest["seating"]["clients"])
        return Membership(
            thresholds, _deadlines(terms), edges, clients, terms["models"], self.settings()
        )

    def origin(self, index: int) -> Struct:
        """Where the seating with this index came from: `IRoster.Origin`. Version 1 has none."""
        return dict(self._call("originOf", index))

    def enrolment(self, index: int) -> list[Enrolment]:
        """The enrolment that the seating with this index was drawn from. Version 1 has none."""
        found: list[Enrolment] = []
        while True:
            page = self._call("enrolmentOf", index, len(found), _PAGE)
            found += [Enrolment(address_from(c["account"]), c["size"]) for c in page]
            if len(page) < _PAGE:
                return found

    def model_since(self) -> ModelSince:
        """Where its draws have got to. Version 1 does not say."""
        found = self._call("modelSince")
        return ModelSince(found["commits"], found["firstRound"])

    def predecessor(self) -> Address | None:
        """The federation that this roster's took over from. Version 1 has none."""
        return _unless_zero(self._call("predecessor"))

    def successor(self) -> Address | None:
        """The roster that this one was retired for. Version 1 has none."""
        return _unless_zero(self._call("successor"))

    def federation(self) -> Address | None:
        return _unless_zero(self._call("federation"))

    def tallies(self) -> Address | None:
        """The federation's `Tallies`. Version 1 has none."""
        return _unless_zero(self._call("tallies"))

    def succeed(self, owner: Identity, predecessor: Address) -> None:
        self._transact(owner, "succeed", predecessor)

    def retire(self, owner: Identity, successor: Address) -> None:
        self._transact(owner, "retire", successor)

    def serve(self, owner: Identity, federation: Address, watermarks: Address) -> None:
        """Ties a new roster to its federation's and its watermarks' contracts."""
        self._transact(owner, "serve", federation, watermarks)

    def serve_tallies(self, owner: Identity, tallies: Address) -> None:
        self._transact(owner, "serveTallies", tallies)

    def amend(self, owner: Identity, wanted: Membership) -> None:
        """Changes the membership from the next round on, in as many transactions as it takes."""
        enrolled = self.membership().clients
        changed = sorted(i for i, client in wanted.clients.items() if enrolled.get(i) != client)
        removed = sorted(enrolled.keys() - wanted.clients.keys())
        while True:
            # Enrol before removing: each transaction must leave enough clients.
            coming, changed = changed[:_BATCH], changed[_BATCH:]
            going, removed = (
                ([], removed) if changed else (removed[:_REMOVALS], removed[_REMOVALS:])
            )
            self._transact(owner, "amend", wanted.amendment(coming, going))
            if not changed and not removed:
                return

    def hand_over(self, owner: Identity, successor: Address) -> None:
        """Offers the ownership to `successor`, who must then call `take_over`."""
        self._transact(owner, "transferOwnership", successor)

    def take_over(self, successor: Identity) -> None:
        self._transact(successor, "acceptOwnership")
