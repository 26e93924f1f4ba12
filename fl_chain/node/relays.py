"""Sends a round's uploads to an edge's peers, each as few times as its receipt's promise allows."""

import logging
import threading
from collections.abc import Iterable

from fl_chain.errors import FinalRefusal, Refusal
from fl_chain.node.backoff import Backoff
from fl_chain.node.transport import Relay, Transport
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.parameters import Seat, Seating

logger = logging.getLogger(__name__)

_FREE_TRIES = 2


def longest_wait(seating: Seating) -> float:
    """The most seconds that repeated work is put off. With a request's own third of the relay time,
    that still lets an upload arrive before the edges attest."""
    return seating.deadlines.relay / 4


class Relays:
    """Relays each upload to each peer until that peer takes it, or refuses it for good.

    After any other failure it tries again, less and less often. That is counted for each peer and
    seat apart, so no bad upload holds up a sound one. Any thread may call it.
    """

    def __init__(self, transport: Transport, seating: Seating) -> None:
        self._transport = transport
        self._backoff = Backoff(_FREE_TRIES, longest_wait(seating))
        self._answers: dict[tuple[int, Seat], list[Receipt]] = {}
        self._locks: dict[tuple[int, Seat], threading.Lock] = {}

    def due(self, peer: int, seats: Iterable[Seat]) -> set[Seat]:
        """Those of the seats whose uploads may be sent to this peer now."""
        return {seat for seat in seats if self._is_due((peer, seat))}

    def send(self, peer: int, upload: Upload) -> list[Receipt] | None:
        """Relays an upload if that is due, and gives the peer's receipts, now or from before. None
        means that it is still to be delivered."""
        key = peer, upload.seat
        with self._locks.setdefault(key, threading.Lock()):
            if self._is_due(key):
                try:
                    self._answers[key] = self._transport.send(peer, Relay(upload))[:1]
                except Refusal as refusal:
                    logger.debug("edge %d did not take seat %d: %s", *key, refusal)
                    self._backoff.count(key)
                    if isinstance(refusal, FinalRefusal):
                        self._answers[key] = []
            return self._answers.get(key)

    def _is_due(self, key: tuple[int, Seat]) -> bool:
        return key not in self._answers and not self._backoff.wait(key)
