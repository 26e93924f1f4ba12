"""Boxes: secrets encrypted to one party's sealing key, with HPKE (RFC 9180)."""

import os
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fl_chain.errors import Refusal

BOX_OVERHEAD = 48
KEY_BYTES = 32

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


@dataclass(frozen=True)
class SealingKey:
    """An X25519 key that boxes are sealed to. With no argument, a fresh random one."""

    secret: bytes = field(default_factory=lambda: os.urandom(KEY_BYTES), repr=False)

    @cached_property
    def _key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self.secret)

    @cached_property
    def public(self) -> bytes:
        return self._key.public_key().public_bytes_raw()

    def unseal(self, box: bytes, purpose: bytes) -> bytes:
        """Decrypts a box. Raises `Refusal` unless it was sealed to this key for this `purpose`."""
        try:
            return _SUITE.decrypt(box, self._key, info=purpose)
        except (InvalidTag, ValueError):
            raise Refusal("the box was not sealed for this key and purpose") from None


def seal(secret: bytes, recipient: bytes, purpose: bytes) -> bytes:
    """Encrypts a secret to a public key, for this `purpose` alone. Raises `Refusal` if the key is
    invalid."""
    try:
        return _SUITE.encrypt(secret, X25519PublicKey.from_public_bytes(recipient), info=purpose)
    except ValueError:
        raise Refusal("the sealing key is invalid") from None


@lru_cache(maxsize=256)
def is_valid(public: bytes) -> bool:
    """Whether boxes can be sealed to this key. Anyone could open one sealed to a point of low
    order, such as zeros, so X25519 refuses those."""
    try:
        seal(b"", public, b"")
    except Refusal:
        return False
    return True
