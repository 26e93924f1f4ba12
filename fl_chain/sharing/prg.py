"""Hashing under a label for each use, and the generator that expands seeds."""

import numpy as np
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from fl_chain.sharing.blobs import Blob, pieces
from fl_chain.sharing.field import CHUNK, Words

# What update_into may ask for beyond the data.
SPARE_WORDS = 2
_ZEROS = memoryview(bytes(16 * CHUNK))


def digest(label: str, *parts: Blob) -> bytes:
    """BLAKE3 of `parts`. No two labels, and no two ways to cut the same bytes, hash alike."""
    hasher = blake3(derive_key_context=f"fl-chain 1 {label}")
    for part in parts:
        hasher.update(len(part).to_bytes(8, "big"))
        for piece in pieces(part):
            hasher.update(piece)
    return hasher.digest()


class Stream:
    """The AES-256-CTR keystream of a key that is used for nothing else."""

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
        """The next `count` words, at most a chunk, into a row with `SPARE_WORDS` to spare."""
        self._cipher.update_into(_ZEROS[: 8 * count], row)

    def words(self, count: int) -> Words:
        """The low 61 bits of each word are a field element, within 2^−61 of uniform."""
        return self.read(8 * count).view("<u8")
