"""A party's keys: its Ethereum account, and the EIP-712 messages that it signs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import coincurve
from eth_hash.auto import keccak

from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.parameters import Address, EdgeKeys, Seat, Seating
from fl_chain.sharing import prg

SIGNATURE_BYTES = 64

_DOMAIN = b"EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"
_MANIFEST = keccak(b"Manifest(uint256 round,address client,uint256 norm,bytes32 manifestHash)")
_RECEIPT = keccak(b"Receipt(uint256 round,address client,bytes32 manifestHash)")
_SEALING_KEYS = keccak(b"SealingKeys(uint256 firstRound,bytes32[] keys)")
_HALF_ORDER = coincurve.utils.GROUP_ORDER_INT // 2


def _secret() -> bytes:
    return os.urandom(32)


@dataclass(frozen=True)
class Identity:
    """A party's secret keys. All derive from one Ethereum key, so one keystore holds them."""

    signing_secret: bytes = field(default_factory=_secret, repr=False)

    @cached_property
    def _signing_key(self) -> coincurve.PrivateKey:
        return coincurve.PrivateKey(self.signing_secret)

    @cached_property
    def sealing_key(self) -> SealingKey:
        """The long-term key on its card. Only rounds of version 1 seal anything to it."""
        return SealingKey(prg.digest("sealing key", self.signing_secret))

    @cached_property
    def address(self) -> Address:
        return _address(self._signing_key.public_key)

    @property
    def edge_keys(self) -> EdgeKeys:
        return EdgeKeys(self.address, self.sealing_key.public)

    def sign(self, digest: bytes) -> bytes:
        """Signs a hash, in the compact form of EIP-2098: r, then s with the parity in its top
        bit."""
        signature = bytearray(self._signing_key.sign_recoverable(digest, hasher=None))
        signature[32] |= signature.pop() << 7
        return bytes(signature)


def signer_of(digest: bytes, signature: bytes) -> Address | None:
    """The account that signed a hash, or None for an invalid signature.

    It accepts exactly what the contract accepts: an edge must not take what it cannot record.
    """
    if len(signature) != SIGNATURE_BYTES:
        return None
    parity, s = divmod(int.from_bytes(signature[32:], "big"), 2**255)
    recoverable = signature[:32] + s.to_bytes(32, "big") + bytes([parity])
    try:
        key = coincurve.PublicKey.from_signature_and_message(recoverable, digest, hasher=None)
    except ValueError:
        return None
    return _address(key) if s <= _HALF_ORDER else None


def signed_by(account: Address, digest: bytes, signature: bytes) -> bool:
    return signer_of(digest, signature) == account


def hash_words(*values: int | bytes) -> bytes:
    """Solidity's keccak256(abi.encode(…)) of unsigned integers, addresses and bytes32."""
    words = (v.to_bytes(32, "big") if isinstance(v, int) else v.rjust(32, b"\0") for v in values)
    return keccak(b"".join(words))


@lru_cache(maxsize=8)
def domain_separator(chain_id: int, contract: Address) -> bytes:
    """The EIP-712 domain, which binds a signature to one federation on one chain."""
    return hash_words(keccak(_DOMAIN), keccak(b"fl-chain"), keccak(b"1"), chain_id, contract)


def manifest_digest(
    seating: Seating, round_number: int, seat: Seat, norm: int, manifest_hash: bytes
) -> bytes:
    """The EIP-712 hash that a client signs for its upload."""
    return _typed(seating, _MANIFEST, round_number, seating.account_of(seat), norm, manifest_hash)


def receipt_digest(seating: Seating, round_number: int, seat: Seat, manifest_hash: bytes) -> bytes:
    """The EIP-712 hash that an edge signs as its receipt for an upload."""
    return _typed(seating, _RECEIPT, round_number, seating.account_of(seat), manifest_hash)


def sealing_keys_digest(seating: Seating, first_round: int, keys: Sequence[bytes]) -> bytes:
    """The EIP-712 hash that an edge signs for its keys, one for each round from the first on."""
    return _typed(seating, _SEALING_KEYS, first_round, hash_words(*keys))


def _typed(seating: Seating, *struct: int | bytes) -> bytes:
    domain = domain_separator(seating.chain_id, seating.contract)
    return keccak(b"\x19\x01" + domain + hash_words(*struct))


def _address(key: coincurve.PublicKey) -> Address:
    return Address(keccak(key.format(compressed=False)[1:])[12:])
