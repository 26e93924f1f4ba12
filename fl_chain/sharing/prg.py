"""The protocol's domain-separated hash, and the pseudorandom generator that expands seeds."""

import numpy as np
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from fl_chain.sharing.blobs import Blob, pieces
from fl_chain.sharing.field import CHUNK, Words

# The cipher's `update_into` may need this much room in its output beyond the data.
SPARE_WORDS = 2
_ZEROS = memoryview(bytes(16 * CHUNK))


def digest(label: str, *parts: Blob) -> bytes:
    """Hashes `parts` with BLAKE3, under a `label` that names the use. Another label, or another way
    to cut the same bytes into parts, gives another hash."""
    hasher = blake3(derive_key_context=f"fl-chain 1 {label}")
    for part in parts:
        hasher.update(len(part).to_bytes(8, "big"))
        for piece in pieces(part):
            hasher.update(piece)
    return hasher.digest()


class Stream:
    """Expands a key into pseudorandom bytes: its AES-256-CTR keystream. The key must be used for
    nothing else."""

    def __init__(self, key: bytes) -> None:
        # GCM encrypts in counter mode, and OpenSSL runs it on wider AES instructions than its
        # plain CTR: the same cipher at twice the rate. The tag is never asked for.
        self._cipher = Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor()

    def read(self, count: int) -> NDArray[np.uint8]:
        out = np.empty(count + 8 * SPARE_WORDS, np.uint8)
        for start in range(0, count, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: count - start], out.data[start:])
        return out[:count]

    def fill(self, row: memoryview, count: int) -> None:
        """Writes the next `count` words, at most a chunk, into `row`, which must have room for
        `SPARE_WORDS` more."""
        self._cipher.update_into(_ZEROS[: 8 * count], row)

    def words(self, count: int) -> Words:
        """Returns the next `count` words. The low 61 bits of each are a field element, within 2^−61
        of uniform."""
        return self.read(8 * count).view("<u8")
