"""Gets sealed rounds' viewing keys from the edges, for `explore`, `audit` and `status`."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.round_log import RoundLog, UnsealedLog
from fl_chain.deployment.party import Party
from fl_chain.errors import Refusal
from fl_chain.node.transport import Answer, Request, Transport
from fl_chain.node.viewing_keys import fetch_viewing_key
from fl_chain.protocol.ballot import judge_sealed
from fl_chain.protocol.parameters import Address, Seating
from fl_chain.protocol.viewing import ViewingKey
from fl_chain.protocol.weighing import Judge

_REQUEST_SECONDS = 10
# An edge that takes half of that time to fail is not asked again for this long.
_SHUNNED_SECONDS = 600


class KeySource(Protocol):
    """Somewhere that viewing keys come from."""

    @property
    def name(self) -> str:
        """Ends the sentence "Unsealed with …"."""

    def fetch(self, number: int, seating: Seating, log: RoundLog) -> ViewingKey:
        """The key that fits a judged round's events. Raises `Refusal` if it has none."""

    def has_expired(self, sealed_at: int) -> bool:
        """Whether nobody need still have the key of a round that was sealed at this time."""


def unseal(
    keys: KeySource, rule: Judge, number: int, seating: Seating, log: RoundLog, sealed_at: int
) -> UnsealedLog | None:
    """Opens a judged round, and runs the rule on it. Gives None if its key has expired, and raises
    `Refusal` if the key should exist but cannot be had."""
    try:
        key = keys.fetch(number, seating, log)
    except Refusal:
        if keys.has_expired(sealed_at):
            return None
        raise
    return UnsealedLog(log, judge_sealed(rule, seating, key, log.measurements))


class KeysAtEdges:
    """The viewing keys that the edges give to the `transport`'s caller, who goes by `caller`:
    those of the rounds in which it was an edge or an auditor."""

    def __init__(self, contract: FederationContract, transport: Transport, caller: str) -> None:
        self._contract, self._transport = contract, _Impatient(transport)
        self.name = f"the key of {caller}"

    def fetch(self, number: int, seating: Seating, log: RoundLog) -> ViewingKey:
        return fetch_viewing_key(
            self._transport.among(seating),
            range(len(seating.edges)),
            number,
            log.seal,
            lambda key: log.is_opened_by(key, seating),
        )

    def has_expired(self, sealed_at: int) -> bool:
        return self._contract.status().now >= sealed_at + self._contract.viewing_seconds


@contextmanager
def keys_at_edges(party: Party) -> Iterator[KeysAtEdges]:
    """Unlocks the party's key, and connects to the edges of its file."""
    with party.command_transport(_REQUEST_SECONDS) as transport:
        yield KeysAtEdges(party.contract, transport, party.file.name_of(party.identity.address))


@dataclass(frozen=True)
class _Impatient:
    """A transport that waits out a silent edge once, and not again for each round."""

    inner: Transport
    accounts: tuple[Address, ...] = ()
    shunned_until: dict[Address, float] = field(default_factory=dict)

    def among(self, seating: Seating) -> Self:
        accounts = tuple(edge.account for edge in seating.edges)
        return replace(self, inner=self.inner.among(seating), accounts=accounts)

    def send(self, edge: int, request: Request[Answer]) -> Answer:
        account, start = self.accounts[edge], time.monotonic()
        if start < self.shunned_until.get(account, 0):
            raise Refusal("it did not answer an earlier request in time")
        try:
            return self.inner.send(edge, request)
        except Refusal:
            if time.monotonic() - start > _REQUEST_SECONDS / 2:
                self.shunned_until[account] = start + _SHUNNED_SECONDS
            raise

    def quickest_first(self, edges: Iterable[int]) -> list[int]:
        return self.inner.quickest_first(edges)
