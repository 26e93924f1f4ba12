"""Keeps sealed rounds' viewing keys at an edge, and fetches them from there."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fl_chain.errors import Refusal
from fl_chain.node.storage import Key, Store
from fl_chain.node.transport import GetViewingKey, Transport
from fl_chain.protocol import codec
from fl_chain.protocol.boxes import SealingKey, seal
from fl_chain.protocol.parameters import Address
from fl_chain.protocol.viewing import ViewingKey
from fl_chain.sharing.blobs import Blob
from fl_chain.sharing.prg import digest


@dataclass(frozen=True)
class KeptKey:
    """A viewing key, and the accounts that may have it: its round's edges and auditors."""

    key: ViewingKey
    viewers: tuple[Address, ...]


class ViewingKeys:
    """Holds each key until its time is up. A key is named by its round, its seal and that time, so
    both branches of a reorganisation have their own. Any thread may call it."""

    def __init__(self, store: Store[Blob]) -> None:
        self._store, self._lock = store, threading.Lock()
        self._names = {(number, name.partition("-")[0]): name for number, name in store.list_keys()}

    def keep(self, key: ViewingKey, viewers: Sequence[Address], until: int) -> None:
        """`until` is in the chain's time."""
        with self._lock:
            if (key.round, key.seal.hex()) not in self._names:
                name = f"{key.seal.hex()}-{until}"
                self._store.put((key.round, name), codec.dumps(KeptKey(key, tuple(viewers))))
                self._names[key.round, key.seal.hex()] = name

    def find(self, number: int, seal_hash: bytes) -> KeptKey | None:
        with self._lock:
            if (name := self._names.get((number, seal_hash.hex()))) is None:
                return None
            return codec.loads(KeptKey, bytes(self._store.get((number, name))[:]))

    def answer(self, caller: Address, request: GetViewingKey) -> bytes:
        """Boxes a key for one of its round's viewers."""
        if (kept := self.find(request.round, request.seal)) is None:
            raise Refusal(f"this edge holds no viewing key of round {request.round}")
        if caller not in kept.viewers:
            raise Refusal(f"the caller was no edge or auditor in round {request.round}")
        return seal(codec.dumps(kept.key), request.reply_key, _purpose(request.seal))

    def erase_expired(self, now: int) -> None:
        """Keys expire in the order of their rounds, so this looks no further than the oldest."""
        with self._lock:
            while self._names:
                oldest: Key = next(iter(self._names))
                name = self._names[oldest]
                if int(name.partition("-")[2]) > now:
                    return
                self._store.delete((oldest[0], name))
                del self._names[oldest]


def fetch_viewing_key(
    transport: Transport,
    edges: Iterable[int],
    number: int,
    seal_hash: bytes,
    is_genuine: Callable[[ViewingKey], bool],
) -> ViewingKey:
    """A round's key, from the first edge that gives a genuine one."""
    failures, reply_key = [], SealingKey()
    for edge in transport.quickest_first(edges):
        try:
            box = transport.send(edge, GetViewingKey(number, seal_hash, reply_key.public))
            key = codec.loads(ViewingKey, reply_key.unseal(bytes(box[:]), _purpose(seal_hash)))
        except Refusal as refusal:
            failures.append(f"edge {edge}: {refusal}")
            continue
        if (key.round, key.seal) == (number, seal_hash) and is_genuine(key):
            return key
        failures.append(f"edge {edge}: it sent a key that does not fit the chain")
    raise Refusal(f"no edge gave the viewing key of round {number} ({'; '.join(failures)})")


def _purpose(seal_hash: bytes) -> bytes:
    return digest("viewing key box", seal_hash)
