"""An edge's HTTP service. docs/network.md describes its requests."""

import asyncio
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from aiohttp import web

from fl_chain.errors import ChainError, FinalRefusal, Refusal, SetupError
from fl_chain.files import FileBlob
from fl_chain.network import wire
from fl_chain.network.authentication import SCHEME, Authenticator, Credentials, Unauthenticated
from fl_chain.network.limits import CallerLimits
from fl_chain.network.loop import BackgroundLoop
from fl_chain.network.transfers import Transfers
from fl_chain.node import transport as requests
from fl_chain.node.handler import RequestHandler
from fl_chain.protocol.identity import domain_separator
from fl_chain.protocol.parameters import MAX_CLIENTS, Address
from fl_chain.sharing.blobs import Blob, Tail, pieces

logger = logging.getLogger(__name__)

IDLE_SECONDS = 30
# Connections with no authenticated request under way. Beyond this many, the oldest are closed.
_IDLE_CONNECTIONS = 400

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Monitor(Protocol):
    """What the server reports to, and asks for `/health` and `/metrics`."""

    def health(self) -> dict[str, Any]:
        """The body of `/health`. The edge is healthy if its list of `problems` is empty."""

    def metrics(self) -> bytes: ...

    def answered(self, name: str, status: int, trouble: Exception | None) -> None:
        """Notes an answered request, which may have given the edge something new to do."""


class EdgeServer:
    """Serves an edge's `RequestHandler` over HTTP. It authenticates callers, limits what
    each may ask of it, and gathers large payloads in the folder `spool`."""

    def __init__(self, handler: RequestHandler, monitor: Monitor, spool: Path) -> None:
        self._handler, self._state = handler, handler.state
        self._monitor, self._transfers = monitor, Transfers(spool)
        seating, account = self._state.status.seating, self._state.identity.address
        audience = domain_separator(seating.chain_id, seating.contract) + account
        self._authenticator = Authenticator(audience, self._state.may_call)
        # A client's request waits on peers, whose own clients wait on this edge: one pool for
        # both could fill up with requests that wait for each other. Each client of a round
        # can have a thread, so those that wait on a stalling peer hold up no other.
        self._for_clients, self._for_others = ThreadPoolExecutor(MAX_CLIENTS), ThreadPoolExecutor(8)
        self._limits = CallerLimits(self._state)
        self._idle_since: dict[object, float] = {}
        self._busy: set[object] = set()

    @contextmanager
    def listening(self, host: str, port: int, tls: ssl.SSLContext | None) -> Iterator[int]:
        """Serves from a thread of its own. Yields the port."""
        loop = BackgroundLoop()
        try:
            runner, sweeper = loop.run(self._start(host, port, tls))
            try:
                yield runner.addresses[0][1]
            finally:
                loop.run(self._stop(runner, sweeper))
        finally:
            loop.close()
            for pool in (self._for_clients, self._for_others):
                pool.shutdown(wait=False, cancel_futures=True)

    async def _start(
        self, host: str, port: int, tls: ssl.SSLContext | None
    ) -> tuple[web.AppRunner, "asyncio.Task[None]"]:
        app = web.Application()
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/session", self._session)
        app.router.add_post("/v1/parcels/{ticket}", self._guarded("parcel", self._receive))
        for name in wire.KINDS:
            app.router.add_post(f"/v1/{name}", self._guarded(name, self._answer))
        # aiohttp logs a traceback for each malformed request, which would let anyone fill the log.
        quiet = logging.Logger("aiohttp", logging.CRITICAL)
        limits: dict[str, Any] = {"max_headers": 32, "max_field_size": 1024, "lingering_time": 1}
        runner = web.AppRunner(
            app, access_log=None, logger=quiet, auto_decompress=False, shutdown_timeout=1, **limits
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError as error:
            await runner.cleanup()
            raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        return runner, asyncio.create_task(self._sweep(runner))

    async def _stop(self, runner: web.AppRunner, sweeper: "asyncio.Task[None]") -> None:
        sweeper.cancel()
        await runner.cleanup()

    async def _sweep(self, runner: web.AppRunner) -> None:
        """Closes connections that are held open for nothing, and drops old rounds' transfers."""
        assert runner.server is not None
        while True:
            now = time.monotonic()
            idle = [c for c in runner.server.connections if c not in self._busy]
            self._idle_since = {c: self._idle_since.get(c, now) for c in idle}
            idle.sort(key=self._idle_since.__getitem__, reverse=True)
            for place, connection in enumerate(idle):
                stale = now - self._idle_since[connection] > IDLE_SECONDS
                if (stale or place >= _IDLE_CONNECTIONS) and connection.transport:
                    connection.transport.abort()
            self._transfers.turn_to(self._state.status.round)
            await asyncio.sleep(0.25)

    async def _health(self, _: web.Request) -> web.Response:
        health = self._monitor.health()
        return web.json_response(health, status=503 if health["problems"] else 200)

    async def _metrics(self, _: web.Request) -> web.Response:
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._monitor.metrics(), headers=kind)

    async def _session(self, _: web.Request) -> web.Response:
        return web.Response(body=self._authenticator.session())

    def _guarded(
        self,
        name: str,
        handler: Callable[[web.Request, Credentials], Awaitable[web.StreamResponse]],
    ) -> Handler:
        """Wraps a route so that its caller is authenticated, and each failure gets a status."""

        async def guarded(request: web.Request) -> web.StreamResponse:
            trouble: Exception | None = None
            try:
                header = request.headers.get("Authorization", "")
                credentials = self._authenticator.authenticate(
                    header, f"{request.method} {request.raw_path}"
                )
                with self._counted(request, credentials.caller):
                    response = await handler(request, credentials)
            except web.HTTPException as refusal:
                response = _refusal(refusal.status, refusal.text)
            except Unauthenticated as refusal:
                response = _refusal(401, refusal)
                response.headers["WWW-Authenticate"] = SCHEME
            except Refusal as refusal:
                response = _refusal(403, refusal)
                if isinstance(refusal, FinalRefusal):
                    response.headers[wire.FINAL_HEADER] = "true"
            except (TimeoutError, ConnectionError, web.RequestPayloadError):
                response = _refusal(408, "the request stopped short")
            except ChainError:
                response = _refusal(503, "this edge cannot reach the chain")
            except OSError as error:
                response, trouble = _refusal(507, "this edge cannot write to its disk"), error
            except Exception:
                logger.exception("a %s request failed", name)
                response = _refusal(500, "this edge failed")
            if not request.content.at_eof():
                response.force_close()  # the rest of its body is never read
            self._monitor.answered(name, response.status, trouble)
            return response

        return guarded

    @contextmanager
    def _counted(self, request: web.Request, caller: Address) -> Iterator[None]:
        """Counts a request against its caller's limit, and keeps its connection from the sweep."""
        with self._limits.under_way(caller):
            self._busy.add(connection := request.protocol)
            self._idle_since.pop(connection, None)
            try:
                yield
            finally:
                self._busy.discard(connection)

    async def _answer(self, request: web.Request, credentials: Credentials) -> web.StreamResponse:
        """Answers a request, or replies 202 with a transfer's ticket if its payload is to come."""
        name, caller = request.path.removeprefix("/v1/"), credentials.caller
        length = _length(request, wire.body_limit(name))
        async with asyncio.timeout(IDLE_SECONDS):
            body = await request.content.readexactly(length)
        credentials.check(body)
        message = wire.decode_request(name, body)
        pool = self._for_clients if isinstance(message, requests.Submit) else self._for_others

        async def run(threads: ThreadPoolExecutor, work: Callable[..., Any]) -> Any:
            async with self._limits.thread(caller):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(threads, work, caller, message)

        _, head, payload = wire.encode_request(message)
        count_sent = self._limits.admit(caller, message, head)
        size = await run(self._for_others, self._handler.expected_bytes)
        if size and not len(payload):
            self._transfers.turn_to(self._state.status.round)
            slot = message.upload.seat if hasattr(message, "upload") else -1
            transfer = self._transfers.expect(caller, slot, head, size)
            if transfer.held < size:
                state = {"ticket": transfer.ticket, "from": transfer.held, "size": size}
                return web.json_response(state, status=202)
            message = wire.with_payload(message, FileBlob(transfer.path))
            self._transfers.drop(caller, transfer)
        answer = await run(pool, self._handler.handle)
        return await _send(request, wire.encode_answer(message, answer), count_sent)

    async def _receive(self, request: web.Request, credentials: Credentials) -> web.StreamResponse:
        """Appends the request's body to a transfer, from the byte at which that stopped."""
        transfer = self._transfers.find(credentials.caller, request.match_info["ticket"])
        if transfer is None:
            raise Refusal("this edge expects no such transfer")
        if transfer.writer:  # an earlier request, whose connection broke unnoticed
            transfer.writer.cancel()
        if _start(request) != transfer.held:
            raise web.HTTPConflict(text=f"the transfer goes on from byte {transfer.held}")
        _length(request, transfer.size - transfer.held)
        transfer.writer = asyncio.current_task()
        try:
            # Unbuffered: a writer that is cancelled must add nothing later.
            with transfer.path.open("ab", buffering=0) as file:
                while piece := await asyncio.wait_for(request.content.readany(), IDLE_SECONDS):
                    if transfer.writer is not asyncio.current_task():
                        raise ConnectionError
                    while piece:
                        piece = piece[file.write(piece) :]
        finally:
            if transfer.writer is asyncio.current_task():
                transfer.writer = None
        return web.Response(status=204)


def _length(request: web.Request, limit: int) -> int:
    if request.content_length is None:
        raise web.HTTPLengthRequired(text="the request must state its length")
    if request.content_length > limit:
        text = f"the body has {request.content_length} bytes, and the limit is {limit}"
        raise web.HTTPRequestEntityTooLarge(limit, request.content_length, text=text)
    return request.content_length


def _start(request: web.Request) -> int:
    text = request.query.get("from", "0")
    if not (text.isascii() and text.isdecimal() and len(text) < 20):
        raise Refusal("`from` must be a count of bytes")
    return int(text)


async def _send(
    request: web.Request, parts: list[Blob], count_sent: Callable[[float], None]
) -> web.StreamResponse:
    """Streams an answer, without the bytes that the caller says it has already. It tells
    `count_sent` of each fraction of the whole; a short answer counts in full."""
    skipped, rest = _start(request), []
    for part in parts:
        rest.append(Tail(part, min(skipped, len(part))))
        skipped = max(skipped - len(part), 0)
    response = web.StreamResponse()
    response.content_length = sum(map(len, rest))
    whole = sum(map(len, parts))
    if is_short := whole <= wire.SMALL_BYTES:
        count_sent(1)
    await response.prepare(request)
    try:
        for piece in (piece for part in rest for piece in pieces(part)):
            if not is_short:
                count_sent(len(piece) / whole)
            await asyncio.wait_for(response.write(piece), IDLE_SECONDS)
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response


def _refusal(status: int, reason: object) -> web.Response:
    return web.Response(status=status, text=str(reason))
