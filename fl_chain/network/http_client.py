"""A party's calls to the edges over HTTP. Transfers go on from where a connection broke."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self, cast

import aiohttp

from fl_chain.errors import FinalRefusal, Refusal
from fl_chain.files import FileBlob
from fl_chain.network import wire
from fl_chain.network.authentication import sign_request
from fl_chain.network.delays import Delays
from fl_chain.network.loop import BackgroundLoop
from fl_chain.network.transfers import emptied
from fl_chain.node.transport import Answer, Request
from fl_chain.protocol.identity import Identity, domain_separator
from fl_chain.protocol.parameters import Address, Seating
from fl_chain.sharing.blobs import PIECE_BYTES, Blob, Tail, pieces
from fl_chain.sharing.prg import digest

_SILENT_SECONDS = 60
_FRUITLESS_TRIES = 3
# An exchange may take a few times its own bytes, and some more for what broken connections swallow.
_EFFORT_TIMES, _SPARE_EFFORT_BYTES = 4, 8 * PIECE_BYTES


@dataclass(frozen=True)
class Endpoint:
    """Where an edge listens. `certificate` is the SHA-256 of its own TLS certificate; without it, a
    certificate authority must vouch for the edge."""

    url: str
    certificate: bytes | None = None


@cache
def _pin(certificate: bytes | None) -> aiohttp.Fingerprint | bool:
    """aiohttp's check of a certificate. Cached, as it reuses a connection only for the same
    object."""
    return aiohttp.Fingerprint(certificate) if certificate else True


class HttpClient:
    """A party's HTTP connections to the edges, shared by all of its threads.

    For each edge, `sessions` has the current session, and `delays` how slow it has lately been.
    """

    def __init__(self) -> None:
        self._loop = BackgroundLoop()
        self._http = self._loop.run(self._open())
        self.sessions: dict[Address, bytes] = {}
        self.delays = Delays()

    def close(self) -> None:
        self._loop.run(self._http.close())
        self._loop.close()

    def run(self, work: Any, seconds: float) -> Any:
        """Runs a call for at most `seconds`. Every way in which it can fail is a `Refusal`."""
        try:
            return self._loop.run(asyncio.wait_for(work, seconds))
        except aiohttp.ServerFingerprintMismatch:
            raise Refusal("its certificate is not the one in the federation's file") from None
        except TimeoutError:
            raise Refusal(f"it did not answer within {seconds:g} s") from None
        except aiohttp.ClientError as error:
            raise Refusal(f"it cannot be reached: {_plain(str(error) or repr(error))}") from None

    def health(self, endpoint: Endpoint) -> dict[str, Any]:
        """Asks an edge for its round and its problems."""
        try:
            health = json.loads(self.run(self.get(endpoint, "/health"), 5))
            return {"round": int(health["round"]), "problems": [*map(_plain, health["problems"])]}
        except (ValueError, LookupError, TypeError):
            raise Refusal("it does not answer as an edge") from None

    def call(self, endpoint: Endpoint, method: str, path: str, **options: Any) -> Any:
        url = endpoint.url.rstrip("/") + path
        return self._http.request(
            method, url, ssl=_pin(endpoint.certificate), allow_redirects=False, **options
        )

    async def get(self, endpoint: Endpoint, path: str) -> bytes:
        async with self.call(endpoint, "GET", path) as response:
            return await _small(response)

    async def _open(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=PIECE_BYTES,
        )


@dataclass(frozen=True)
class HttpTransport:
    """The `Transport` of a deployed party: signed requests over HTTP.

    `endpoints` may change as edges come and go. `model_bytes` bounds what an edge may send back,
    and `seconds` how long a request may take in a round of a given seating. Large answers gather in
    the folder `spool`.
    """

    http_client: HttpClient
    identity: Identity
    endpoints: Mapping[Address, Endpoint]
    model_bytes: Callable[[], int]
    seconds: Callable[[Seating], float]
    spool: Path
    seating: Seating | None = None

    def among(self, seating: Seating) -> Self:
        return replace(self, seating=seating)

    def send(self, edge: int, request: Request[Answer]) -> Answer:
        assert self.seating is not None
        account = self.seating.edges[edge].account
        if (endpoint := self.endpoints.get(account)) is None:
            raise Refusal("the federation's file has no address for it: get the current file")
        audience = domain_separator(self.seating.chain_id, self.seating.contract) + account
        limit = wire.answer_limit(request, self.model_bytes())
        exchange = _Exchange(
            self, endpoint, account, audience, limit, *wire.encode_request(request)
        )
        with self.http_client.delays.timing(account):
            data = self.http_client.run(exchange.complete(), self.seconds(self.seating))
        return cast(Answer, wire.decode_answer(request, data))

    def quickest_first(self, edges: Iterable[int]) -> list[int]:
        assert self.seating is not None
        keys, delays = self.seating.edges, self.http_client.delays
        return sorted(edges, key=lambda edge: delays.of(keys[edge].account))

    def clear_spool(self) -> None:
        emptied(self.spool)


@dataclass
class _Exchange:
    """One request and its answer. It reconnects for as long as the attempts make progress.

    An edge could claim a byte of progress for each whole payload, so `effort`, the bytes sent, has
    a limit too. The next exchange goes on from where this one stopped.
    """

    transport: HttpTransport
    endpoint: Endpoint
    edge: Address
    audience: bytes
    limit: int
    name: str
    head: bytes
    payload: Blob
    progress: int = 0
    effort: int = 0

    async def complete(self) -> Blob:
        fruitless, size = 0, len(self.head) + len(self.payload) + self.limit
        while True:
            before = self.progress
            try:
                if (answer := await self._attempt()) is not None:
                    return answer
                failure: Exception = Refusal("it does not take the request")
            except aiohttp.ClientConnectorError:
                raise
            except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                failure = error
            fruitless = 0 if self.progress > before else fruitless + 1
            if fruitless == _FRUITLESS_TRIES:
                raise failure
            if self.effort > _EFFORT_TIMES * size + _SPARE_EFFORT_BYTES:
                raise Refusal(
                    "it keeps too little of what it is sent, or its line breaks too often"
                )

    async def _attempt(self) -> Blob | None:
        """Sends the request, and then any payload that the edge asks for. None means to try
        again."""
        fits = len(self.head) + len(self.payload) <= wire.body_limit(self.name)
        body = self.head + bytes(self.payload[:]) if fits else self.head
        partial = self.transport.spool / digest("download", self.edge, self.head).hex()
        held = partial.stat().st_size if partial.exists() else 0
        async with self._call(f"/v1/{self.name}?from={held}", body, body) as response:
            if response.status == 200:
                return await self._download(response, partial, held)
            if response.status != 202:
                return None
            try:
                transfer = json.loads(await _small(response))
                ticket, start = bytes.fromhex(transfer["ticket"]).hex(), int(transfer["from"])
                if transfer["size"] != len(self.payload) or not 0 <= start < len(self.payload):
                    raise ValueError
            except (ValueError, LookupError, TypeError, OverflowError):
                raise Refusal(f"it does not expect {len(self.payload)} bytes") from None
        self.progress, rest = max(self.progress, start + 1), Tail(self.payload, start)
        # Not a PUT, which aiohttp would repeat by itself, with a nonce that is spent.
        async with self._call(f"/v1/parcels/{ticket}?from={start}", b"", rest):
            return None

    @asynccontextmanager
    async def _call(
        self, path: str, signed: bytes, body: Blob
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        http_client = self.transport.http_client
        if self.edge not in http_client.sessions:
            http_client.sessions[self.edge] = (await http_client.get(self.endpoint, "/v1/session"))[
                :16
            ]
        session, target = http_client.sessions[self.edge], f"POST {path}"
        headers = {
            "Authorization": sign_request(
                self.transport.identity, self.audience, session, target, signed
            ),
            "Content-Length": str(len(body)),
        }
        self.effort += max(min(len(body), PIECE_BYTES), wire.SMALL_BYTES)
        data = self._stream(body) if len(body) > PIECE_BYTES else bytes(body[:])
        async with http_client.call(
            self.endpoint, "POST", path, data=data, headers=headers
        ) as response:
            if response.status == 401:
                http_client.sessions.pop(self.edge, None)
            elif response.status >= 300 and response.status not in (408, 409):
                kind = FinalRefusal if wire.FINAL_HEADER in response.headers else Refusal
                raise kind(_plain((await _small(response)).decode(errors="replace")))
            yield response

    async def _stream(self, blob: Blob) -> AsyncIterator[bytes | memoryview]:
        for place, piece in enumerate(pieces(blob)):
            self.effort += len(piece) if place else 0  # the call has counted the first
            yield piece

    async def _download(self, response: aiohttp.ClientResponse, partial: Path, held: int) -> Blob:
        length = response.content_length
        if length is None or held + length > self.limit:
            raise Refusal(f"its answer is longer than {self.limit} bytes")
        if not held and length <= PIECE_BYTES:
            return await response.read()
        with partial.open("ab") as file:
            while piece := await asyncio.wait_for(response.content.readany(), _SILENT_SECONDS):
                self.progress += file.write(piece)
        whole = FileBlob(partial)
        partial.unlink()
        return whole


async def _small(response: aiohttp.ClientResponse) -> bytes:
    """Reads a short answer, and never more than `SMALL_BYTES` of it."""
    try:
        return await response.content.readexactly(wire.SMALL_BYTES)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial


def _plain(text: object) -> str:
    """Makes another party's text safe for one line of a log: printable, and short."""
    return "".join(c if c.isprintable() else " " for c in str(text)[:300])
