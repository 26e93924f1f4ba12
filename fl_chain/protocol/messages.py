"""What a client uploads, and what it gets back."""

import struct
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fl_chain.errors import Refusal
from fl_chain.protocol.identity import BOX_OVERHEAD
from fl_chain.protocol.parameters import Seat, Thresholds
from fl_chain.sharing.blobs import Blob, Tail, pieces
from fl_chain.sharing.field import P, Words
from fl_chain.sharing.prg import digest

SEED_BYTES = 32
_HASH_BYTES = 32
_FORMAT = 1
_HEADER = struct.Struct(">B32sQ32s32s")
# The format, the round, the seat, the norm, the signature, and the next two parts' lengths.
_ENVELOPE = struct.Struct(">BQB12s64sII")
# More than any upload's envelope, manifest and proof.
MAX_HEAD_BYTES = 2**20


@dataclass(frozen=True)
class Manifest:
    """The list of hashes and boxes that fixes all of an upload.

    `commitments` has the hash of each coalition's seed, and `boxes` each edge's sealed seeds.
    """

    model_hash: bytes
    timestamp: int
    vector_hash: bytes
    proof_hash: bytes
    commitments: tuple[bytes, ...]
    boxes: tuple[bytes, ...]

    def encode(self) -> bytes:
        head = (_FORMAT, self.model_hash, self.timestamp, self.vector_hash, self.proof_hash)
        return b"".join([_HEADER.pack(*head), *self.commitments, *self.boxes])

    @classmethod
    def decode(cls, data: bytes, thresholds: Thresholds) -> "Manifest":
        box_bytes = BOX_OVERHEAD + SEED_BYTES * len(thresholds.coalitions_without(0))
        first_box = _HEADER.size + _HASH_BYTES * len(thresholds.coalitions)
        expected = first_box + box_bytes * thresholds.edges
        if len(data) != expected:
            raise Refusal(f"the manifest has {len(data)} bytes, not {expected}")
        version, model_hash, timestamp, vector_hash, proof_hash = _HEADER.unpack_from(data)
        if version != _FORMAT:
            raise Refusal(f"the manifest has format {version}, not {_FORMAT}")
        commitments = cut(data[_HEADER.size : first_box], _HASH_BYTES)
        boxes = cut(data[first_box:], box_bytes)
        return cls(model_hash, timestamp, vector_hash, proof_hash, commitments, boxes)


@dataclass(frozen=True)
class Upload:
    """A client's one message of a round. Edges may relay it: it reveals only the norm."""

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
        claims = (self.round, self.seat, self.norm.to_bytes(12, "big"), self.signature)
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
    return digest("manifest", manifest)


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
