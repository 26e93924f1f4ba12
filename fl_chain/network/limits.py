"""Limits what any one caller can make an edge's server do, without slowing any other caller."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from aiohttp import web

from fl_chain.errors import Refusal
from fl_chain.node import transport as requests
from fl_chain.node.backoff import Backoff
from fl_chain.node.edge_state import EdgeState
from fl_chain.node.relays import longest_wait
from fl_chain.node.transport import Request
from fl_chain.protocol.parameters import Address
from fl_chain.sharing.prg import digest

_AT_ONCE_FROM_A_CLIENT, _AT_ONCE_FROM_AN_EDGE = 4, 32
_THREADS_FOR_A_CLIENT, _THREADS_FOR_AN_EDGE = 1, 2
_FREE_REPEATS = 8
_FREE_CHAIN_READS, _CHAIN_READ_SECONDS = 8, 1


class CallerLimits:
    """Counts, for each caller, its requests under way, its threads, the answers that it has had
    before, and the times that it made the edge ask the chain. Only the server's loop calls it."""

    def __init__(self, state: EdgeState) -> None:
        self._state = state
        self._under_way = Counter[Address]()
        self._threads = WeakValueDictionary[Address, asyncio.Semaphore]()
        self._begin_round()

    @contextmanager
    def under_way(self, caller: Address) -> Iterator[None]:
        """Counts a request while it lasts. Refuses it if the caller has too many."""
        most = _AT_ONCE_FROM_AN_EDGE if self._is_edge(caller) else _AT_ONCE_FROM_A_CLIENT
        if self._under_way[caller] >= most:
            raise web.HTTPTooManyRequests(text="the caller has too many requests under way")
        self._under_way[caller] += 1
        try:
            yield
        finally:
            self._under_way -= Counter([caller])

    @asynccontextmanager
    async def thread(self, caller: Address) -> AsyncIterator[None]:
        """Waits until the caller may have a thread. So its requests queue behind its own, and not
        in front of other callers'."""
        most = _THREADS_FOR_AN_EDGE if self._is_edge(caller) else _THREADS_FOR_A_CLIENT
        async with self._threads.setdefault(caller, asyncio.Semaphore(most)):
            yield

    def admit(self, caller: Address, request: Request[Any], head: bytes) -> Callable[[float], None]:
        """Refuses, for a while, a request that its caller has made too often. Gives a function to
        call with each fraction of the answer that is sent, so that a resumed one counts once."""
        if self._state.status.round != self._round:
            self._begin_round()
        if self._asks_the_chain(request):
            if self._chain_reads.wait(caller):
                raise Refusal("this edge does not see that on the chain yet: ask again in a second")
            self._chain_reads.count(caller)
        # These are cheap, and come in so many forms that to remember them would cost more.
        if isinstance(request, requests.Offer | requests.GetSeeds):
            return lambda _: None
        if isinstance(request, requests.GetBase):  # or another size would pass for a new request
            head = request.base_hash
        key = caller, type(request), digest("request head", head)
        if wait := self._repeats.wait(key):
            raise web.HTTPTooManyRequests(
                text=f"the caller has had this answer many times: ask again in {math.ceil(wait)} s"
            )
        return partial(self._repeats.count, key)

    def _begin_round(self) -> None:
        status = self._state.status
        self._round = status.round
        self._repeats = Backoff(_FREE_REPEATS, longest_wait(status.seating))
        self._chain_reads = Backoff(_FREE_CHAIN_READS, _CHAIN_READ_SECONDS)

    def _asks_the_chain(self, request: Request[Any]) -> bool:
        if isinstance(request, requests.PutModel | requests.PutBase):
            return True
        number = getattr(getattr(request, "upload", request), "round", None)
        return number is not None and self._state.of(number).is_behind(number)

    def _is_edge(self, caller: Address) -> bool:
        return self._state.status.seating.edge_of(caller) is not None
