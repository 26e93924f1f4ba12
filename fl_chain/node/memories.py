"""Keeps the rule's memory at an edge, and gets it from peers when this edge lacks it."""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress

from fl_chain.errors import Refusal
from fl_chain.node.storage import Store
from fl_chain.node.transport import GetMemory, Transport
from fl_chain.protocol import codec
from fl_chain.protocol.boxes import SealingKey, seal
from fl_chain.protocol.memory import NO_MEMORY, Memory
from fl_chain.sharing.blobs import Blob
from fl_chain.sharing.prg import digest

logger = logging.getLogger(__name__)


class MemoryMissing(Refusal):
    """No peer gave the memory. `lacking` of them answered that they do not have it either."""

    def __init__(self, lacking: int) -> None:
        super().__init__("this edge lacks the rule's memory, and no peer gave it, so it abstains")
        self.lacking = lacking


class Memories:
    """Holds each memory under its commitment, so a wrong one is never used."""

    def __init__(self, store: Store[Blob]) -> None:
        self._store = store

    def keep(self, number: int, memory: Memory) -> None:
        """Stores a memory that round `number` made or needs. It is on the disk on return."""
        if self.find(memory.commitment) is None:
            self._store.put((number, memory.commitment.hex()), codec.dumps(memory))

    def find(self, commitment: bytes) -> Memory | None:
        if commitment == NO_MEMORY:
            return Memory()
        for key in self._store.list_keys():
            if key[1] == commitment.hex():
                with suppress(Refusal, FileNotFoundError):  # damaged, or just deleted
                    memory = codec.loads(Memory, bytes(self._store.get(key)[:]))
                    if memory.commitment == commitment:
                        return memory
        return None

    def obtain(
        self, commitment: bytes, number: int, transport: Transport, peers: Iterable[int]
    ) -> Memory:
        """Gives the memory with this commitment, from a peer if need be. Raises `MemoryMissing`."""
        if memory := self.find(commitment):
            return memory
        lacking, reply_key = 0, SealingKey()
        for peer in transport.quickest_first(peers):
            try:
                box = bytes(transport.send(peer, GetMemory(commitment, reply_key.public))[:])
                lacking += not box
                if box:
                    memory = codec.loads(Memory, reply_key.unseal(box, _purpose(commitment)))
            except Refusal as refusal:
                logger.debug("edge %d did not give the rule's memory: %s", peer, refusal)
            if memory and memory.commitment == commitment:
                self.keep(number, memory)
                return memory
        raise MemoryMissing(lacking)

    def answer(self, request: GetMemory) -> bytes:
        if (memory := self.find(request.commitment)) is None:
            return b""
        return seal(codec.dumps(memory), request.reply_key, _purpose(request.commitment))

    def forget_before(self, number: int, needed: Collection[bytes]) -> None:
        """Deletes earlier rounds' memories, but for those whose commitments are still `needed`."""
        for key in self._store.list_keys():
            if key[0] < number and bytes.fromhex(key[1]) not in needed:
                self._store.delete(key)


def _purpose(commitment: bytes) -> bytes:
    return digest("memory box", commitment)
