"""The explorer's pages: plain HTML from templates that escape every value, with no script."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import jinja2
from eth_utils.address import to_checksum_address

from fl_chain.chain.node import to_hex
from fl_chain.chain.state import members
from fl_chain.explorer import tally_views, views
from fl_chain.explorer.aggregation import Aggregation
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import Log, Transaction
from fl_chain.explorer.tally_views import Stopping
from fl_chain.protocol.encoding import ONE
from fl_chain.protocol.parameters import BEFORE_TALLIES

TEMPLATES = Path(__file__).with_name("templates")
_ROUNDS, _ROWS, _SUSPECTS, _LISTED = 200, 200, 12, 100

_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= {
    "checksum": to_checksum_address,
    "hex": to_hex,
    "members": members,
    "count": "{:,}".format,
    "decimals": lambda value: f"{value / ONE:.6g}",
    "time": lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC",
}
_environment.tests["bytes"] = lambda value: isinstance(value, bytes)
_environment.globals |= {
    "views": views,
    "tally_views": tally_views,
    "BEFORE_TALLIES": BEFORE_TALLIES,
}


class Missing(Exception):
    """There is no such page. The message is shown to the visitor."""


class Moved(Exception):
    """Redirects the visitor to the path that is its message."""


@dataclass(frozen=True)
class Pages:
    """Renders each page of one history as HTML.

    `names` maps addresses to members' names. `scores` are the run's own test scores, by round, and
    `stopping` is from its own settings. `note` says how far the history has been checked.
    """

    history: History
    title: str
    note: Callable[[], str]
    names: Mapping[str, str] = field(default_factory=dict)
    scores: Mapping[int, float] = field(default_factory=dict)
    score_name: str = "accuracy"
    stopping: Stopping | None = None

    @cached_property
    def roles(self) -> dict[str, str]:
        """What each known address is, such as "owner" or "edge 2"."""
        roles = {self.history.rule_address: "the rule", **self.history.ledger.contracts}
        for log in self.history.ledger.logs():
            if log.name == "OwnershipTransferred":
                roles[log.args["newOwner"]] = "owner"
        for past in self._aggregations:
            seating = past.seating
            roles |= {to_hex(edge.account): f"edge {k}" for k, edge in enumerate(seating.edges)}
            roles |= {
                to_hex(a): f"client {i}" for i, a in zip(seating.ids, seating.clients, strict=True)
            }
        return roles

    @property
    def _aggregations(self) -> list[Aggregation]:
        return [*self.history.tallies.values(), *self.history.rounds.values()]

    @cached_property
    def belonging(self) -> dict[Log, Aggregation]:
        """The round or the tally that each event is part of, if any."""
        return {log: past for past in self._aggregations for log in past.logs}

    def part_of(self, transaction: Transaction) -> list[Aggregation]:
        """Its round or its tally. A call through another contract may be part of several."""
        return list(dict.fromkeys(filter(None, map(self.belonging.get, transaction.logs))))

    def label(self, address: str) -> str:
        role, name = self.roles.get(address), self.names.get(address)
        return f"{name} ({role})" if name and role else name or role or f"{address[:10]}…"

    def render(self, template: str, **values: Any) -> str:
        return _environment.get_template(f"{template}.html").render(pages=self, **values)

    def overview(self, page: int) -> str:
        """The front page: a grid of clients and rounds. If not all clients fit, the flagged and the
        rejected are kept first."""
        everything = list(self.history.rounds.values())
        end = len(everything) - (page - 1) * _ROUNDS
        rounds = everything[max(end - _ROUNDS, 0) : max(end, 0)]
        suspects = list(views.suspects(everything))
        accounts = {
            id_: to_hex(account)
            for past in rounds
            for id_, account in zip(past.seating.ids, past.seating.clients, strict=True)
        }
        first = [suspect["id"] for suspect in suspects if suspect["id"] in accounts]
        shown = sorted(islice(dict.fromkeys([*first, *sorted(accounts)]), _ROWS))
        numbers = {None, *(past.number for past in rounds)}
        return self.render(
            "overview",
            tallies=[tally for tally in self.history.tallies.values() if tally.round in numbers],
            everything=everything,
            rounds=rounds,
            grid=[(past, views.cells(past)) for past in rounds],
            accounts={id_: accounts[id_] for id_ in shown},
            hidden=len(accounts) - len(shown),
            suspects=suspects[:_SUSPECTS],
            more_suspects=len(suspects[_SUSPECTS:]),
            page=page,
            has_more=end > _ROUNDS,
        )

    def round(self, number: str) -> str:
        if (past := self.history.rounds.get(_number(number))) is None:
            raise Missing(f"There is no round {number}.")
        return self.render("round", past=past, tally=self.history.scorings.get(past.number))

    def tally(self, number: str) -> str:
        if (tally := self.history.tallies.get(BEFORE_TALLIES + _number(number))) is None:
            raise Missing(f"There is no tally {number}.")
        return self.render("tally", tally=tally)

    def transaction(self, hash_: str) -> str:
        for transaction in self.history.ledger.transactions:
            if transaction.hash == hash_.lower():
                return self.render("transaction", transaction=transaction)
        raise Missing(f"The federation has no transaction {hash_}.")

    def blocks(self, page: int) -> str:
        grouped = groupby(
            reversed(self.history.ledger.transactions), lambda transaction: transaction.block
        )
        return self._paged("blocks", [list(transactions) for _, transactions in grouped], page)

    def block(self, number: str, page: int) -> str:
        transactions = [t for t in self.history.ledger.transactions if t.block == _number(number)]
        if not transactions:
            raise Missing(f"Block {number} has no transaction of the federation.")
        return self._listing(f"Block {_number(number)}", transactions, page)

    def transactions(self, page: int) -> str:
        return self._listing("Transactions", self.history.ledger.transactions[::-1], page)

    def address(self, address: str, page: int) -> str:
        address = address.lower()
        transactions = [
            t for t in self.history.ledger.transactions if address in (t.sender, t.target)
        ]
        parts = []
        for past in reversed(self.history.rounds.values()):
            for id_, account in zip(past.seating.ids, past.seating.clients, strict=True):
                if to_hex(account) == address:
                    parts.append((past, id_, views.cells(past)[id_]))
        if not transactions and address not in self.roles:
            raise Missing(f"The federation does not know the address {address}.")
        return self._listing(
            self.label(address), transactions[::-1], page, address=address, parts=parts
        )

    def search(self, query: str, page: int) -> str:
        """Raises `Moved` if the query names a round, a tally, a block, a party or a hash. Otherwise
        lists the transactions with a call or an event whose name contains it."""
        text, transactions = query.strip().lower(), self.history.ledger.transactions
        digits = "0x" + text.removeprefix("0x")
        kind, _, number = text.rpartition(" ")
        if number.isdecimal() and kind in ("round", "tally", "block", ""):
            kind = kind or ("round" if _number(number) in self.history.rounds else "block")
            raise Moved(f"/{kind}/{_number(number)}")
        for address, role in self.roles.items():
            if text in (role.lower(), self.names.get(address, role).lower()) or digits == address:
                raise Moved(f"/address/{address}")
        if len(digits) >= 10:
            for past in self.history.rounds.values():
                if to_hex(past.model_hash or b"").startswith(digits):
                    raise Moved(f"/round/{past.number}")
            for transaction in transactions:
                if transaction.hash.startswith(digits):
                    raise Moved(f"/tx/{transaction.hash}")
        found = [
            transaction
            for transaction in reversed(transactions)
            if any(
                text in name.lower()
                for name in (*(log.name for log in transaction.logs), transaction.function)
            )
        ]
        return self._listing(f"Calls and events like “{query}”", found, page, query=query)

    def _listing(
        self, heading: str, transactions: Sequence[Transaction], page: int, **more: Any
    ) -> str:
        values = {"address": None, "parts": [], "query": ""} | more
        return self._paged("listing", transactions, page, heading=heading, **values)

    def _paged(self, template: str, items: Sequence[Any], page: int, **values: Any) -> str:
        shown, has_more = items[(page - 1) * _LISTED : page * _LISTED], len(items) > page * _LISTED
        return self.render(
            template, items=shown, total=len(items), page=page, has_more=has_more, **values
        )


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 20 else -1
