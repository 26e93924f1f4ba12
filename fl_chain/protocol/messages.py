"""What a client uploads, and what it gets back."""

import struct
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fl_chain.errors import Refusal
from fl_chain.protocol.boxes import BOX_OVERHEAD
from fl_chain.protocol.parameters import Seat, Seating
from fl_chain.sharing.blobs import Blob, Tail, pieces
from fl_chain.sharing.field import P, Words
from fl_chain.sharing.prg import digest

SEED_BYTES = 32
_HASH_BYTES = 32
NORM_BYTES = 12
_FORMAT, _SEALED_FORMAT = 1, 2
# The end of a sealed manifest: the view seed's commitment, and the hidden norm.
_TRAILER_BYTES = _HASH_BYTES + NORM_BYTES
_HEADER = struct.Struct(">B32sQ32s32s")
# The format, the round, the seat, the norm, the signature, and the next two parts' lengths.
_ENVELOPE = struct.Struct(">BQB12s64sII")
# More than any upload's envelope, manifest and proof.
MAX_HEAD_BYTES = 2**20


@dataclass(frozen=True)
class Manifest:
    """The list of hashes and boxes that fixes all of an upload.

    `commitments` has the hash of each coalition's seed, and `boxes` each edge's sealed seeds. In a
    sealed round the last commitment is the view seed's, and `hidden_norm` is the declared norm,
    encrypted under that seed.
    """

    model_hash: bytes
    timestamp: int
    vector_hash: bytes
    proof_hash: bytes
    commitments: tuple[bytes, ...]
    boxes: tuple[bytes, ...]
    hidden_norm: bytes = b""

    def encode(self) -> bytes:
        version, commitments, trailer = _FORMAT, self.commitments, b""
        if self.hidden_norm:
            version, commitments = _SEALED_FORMAT, self.commitments[:-1]
            trailer = self.commitments[-1] + self.hidden_norm
        head = (version, self.model_hash, self.timestamp, self.vector_hash, self.proof_hash)
        return b"".join([_HEADER.pack(*head), *commitments, *self.boxes, trailer])

    @classmethod
    def decode(cls, data: bytes, seating: Seating) -> "Manifest":
        thresholds, sealed = seating.thresholds, seating.kind.sealed
        first_box = _HEADER.size + _HASH_BYTES * len(thresholds.coalitions)
        end = first_box + box_bytes(seating) * thresholds.edges
        if len(data) != (expected := end + _TRAILER_BYTES * sealed):
            raise Refusal(f"the manifest has {len(data)} bytes, not {expected}")
        version, model_hash, timestamp, vector_hash, proof_hash = _HEADER.unpack_from(data)
        if version != (wanted := _SEALED_FORMAT if sealed else _FORMAT):
            raise Refusal(f"the manifest has format {version}, not {wanted}")
        view_commitment, hidden_norm = data[end : end + _HASH_BYTES], data[end + _HASH_BYTES :]
        commitments = cut(data[_HEADER.size : first_box] + view_commitment, _HASH_BYTES)
        boxes = cut(data[first_box:end], box_bytes(seating))
        return cls(model_hash, timestamp, vector_hash, proof_hash, commitments, boxes, hidden_norm)


@dataclass(frozen=True)
class Upload:
    """A client's one message of a round. Edges may relay it: it reveals only `norm`, which is
    zero in a sealed round."""

    round: int
    seat: Seat
    norm: int
    manifest: bytes = field(repr=False)
    signature: bytes = field(repr=False)
    masked_vector: Blob = field(repr=False)
    masked_proof: bytes = field(repr=False)

    @cached_property
    def manifest_hash(self) -> bytes:
        return hash_manifest(self.manifest)

    @property
    def size(self) -> int:
        parts = (self.manifest, self.masked_proof, self.masked_vector)
        return _ENVELOPE.size + sum(map(len, parts))

    def head(self) -> bytes:
        """Encodes all but the masked vector, which follows it on the wire and on the disk."""
        claims = (self.round, self.seat, self.norm.to_bytes(NORM_BYTES, "big"), self.signature)
        lengths = (len(self.manifest), len(self.masked_proof))
        return _ENVELOPE.pack(_FORMAT, *claims, *lengths) + self.manifest + self.masked_proof

    @classmethod
    def decode(cls, data: Blob) -> "Upload":
        if len(data) < _ENVELOPE.size:
            raise Refusal("the upload is cut short")
        version, number, seat, norm, signature, *lengths = _ENVELOPE.unpack(data[: _ENVELOPE.size])
        if version != _FORMAT:
            raise Refusal(f"the upload has format {version}, not {_FORMAT}")
        middle = _ENVELOPE.size + lengths[0]
        if (end := middle + lengths[1]) > min(len(data), MAX_HEAD_BYTES):
            raise Refusal("the upload is cut short")
        manifest, proof = bytes(data[_ENVELOPE.size : middle]), bytes(data[middle:end])
        norm = int.from_bytes(norm, "big")
        return cls(number, Seat(seat), norm, manifest, signature, Tail(data, end), proof)


@dataclass(frozen=True)
class Receipt:
    """An edge's signed promise to relay an upload and to see it recorded."""

    edge: int
    signature: bytes


def hash_manifest(manifest: bytes) -> bytes:
    """The hash that a client signs, and the contract records."""
    if manifest[:1] != bytes([_SEALED_FORMAT]):
        return digest("manifest", manifest)
    return hash_sealed_manifest(hash_body(manifest), manifest[-_TRAILER_BYTES:])


def hash_body(sealed_manifest: bytes) -> bytes:
    """Hashes all of a sealed manifest but its trailer."""
    return digest("manifest body", sealed_manifest[:-_TRAILER_BYTES])


def hash_sealed_manifest(body_hash: bytes, trailer: bytes) -> bytes:
    """The trailer is hashed apart, so that a viewing key can be checked without the boxes."""
    return digest("sealed manifest", body_hash, trailer)


def box_bytes(seating: Seating) -> int:
    """The length of each edge's box."""
    return BOX_OVERHEAD + SEED_BYTES * len(seating.coalitions_without(0))


def cut(data: bytes, size: int) -> tuple[bytes, ...]:
    return tuple(data[start : start + size] for start in range(0, len(data), size))


def write_words(words: Words) -> memoryview:
    """Field elements as little-endian bytes. It avoids a copy, so they must not change later."""
    return np.ascontiguousarray(words, "<u8").data.cast("B").toreadonly()


def check_words(data: Blob, count: int, what: str) -> None:
    """Raises `Refusal` unless `data` is exactly `count` field elements. `what` names it there."""
    if len(data) != 8 * count:
        raise Refusal(f"{what} has {len(data)} bytes, not {8 * count}")
    if any(np.frombuffer(piece, "<u8").max() >= P for piece in pieces(data)):
        raise Refusal(f"{what} holds a word that is not below p")
