"""Proves to an edge who is calling. Each request is signed for one edge, and works once.

An edge hands out a session, a random value that it changes every minute, and remembers the nonces
of the last two. So a replay fails, even after a restart, and no clocks need agree.
"""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from fl_chain.errors import Refusal
from fl_chain.protocol.identity import Identity, signer_of
from fl_chain.protocol.parameters import Address
from fl_chain.sharing.prg import digest

SCHEME = "Fl-Chain"
_SESSION_SECONDS = 60
_HEADER = re.compile(SCHEME + r" ([0-9a-f]{32})\.([0-9a-f]{32})\.([0-9a-f]{64})\.([0-9a-f]{128})")


class Unauthenticated(Refusal):
    """A request has no signature, or its session has ended. The caller may sign it afresh."""


@dataclass(frozen=True)
class Credentials:
    """What a valid Authorization header proves: who signed it, and for which body."""

    caller: Address
    body_hash: bytes

    def check(self, body: bytes) -> None:
        if digest("request body", body) != self.body_hash:
            raise Refusal("the body is not the one that was signed")


def sign_request(
    caller: Identity, audience: bytes, session: bytes, target: str, body: bytes
) -> str:
    """Makes a request's Authorization header. `audience` is the federation's domain and the edge's
    account, and `target` the method, path and query."""
    parts = [session, os.urandom(16), digest("request body", body)]
    signature = caller.sign(digest("request", audience, target.encode(), *parts))
    return f"{SCHEME} " + ".".join(part.hex() for part in (*parts, signature))


class Authenticator:
    """Checks the signatures on an edge's requests. It is not thread-safe.

    It needs only the header, so that no stranger's body is ever read. `knows` says whether an
    account is a member.
    """

    def __init__(self, audience: bytes, knows: Callable[[Address], bool]) -> None:
        self._audience, self._knows = audience, knows
        self._used: dict[bytes, set[bytes]] = {}
        self._renew_at = 0.0

    def session(self) -> bytes:
        """The current session, which is renewed first if it is a minute old."""
        if (now := time.monotonic()) >= self._renew_at:
            self._used = {**dict(list(self._used.items())[-1:]), os.urandom(16): set()}
            self._renew_at = now + _SESSION_SECONDS
        return next(reversed(self._used))

    def authenticate(self, header: str, target: str) -> Credentials:
        """Identifies the caller and spends the nonce. Refuses strangers and replays."""
        self.session()
        if not (match := _HEADER.fullmatch(header)):
            raise Unauthenticated("the request is not signed")
        session, nonce, body_hash, signature = map(bytes.fromhex, match.groups())
        if session not in self._used:
            raise Unauthenticated("the request's session has ended")
        line = target.encode(errors="replace")
        signed = digest("request", self._audience, line, session, nonce, body_hash)
        caller = signer_of(signed, signature)
        if caller is None or not self._knows(caller):
            raise Refusal("the request is not signed, for this edge, by an enrolled party")
        if caller + nonce in self._used[session]:
            raise Refusal("the request is a replay")
        self._used[session].add(caller + nonce)
        return Credentials(caller, body_hash)
