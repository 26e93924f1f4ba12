"""Derives a watermark's triggers, salts and Merkle tree from one secret. The triggers' labels also
depend on a model's hash from the chain."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, log2, prod

import numpy as np
from eth_hash.auto import keccak
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.protocol.identity import hash_words
from fl_chain.protocol.parameters import Address
from fl_chain.sharing.prg import Stream, digest

MAX_TRIGGERS = 1000
_MAX_VALUES = 2**28
# The labels' information by default: twice what a proof needs, so half of it may be lost.
_LABEL_BITS = 80
# Each pattern's side of a white square, and the fraction of an image that is white. A dense layer
# tells single pixels apart best, and the task's weights hardly answer them; convolutions blur
# those.
PATTERNS = {"specks": (1, 0.1), "squares": (3, 0.3)}
# The magnitude of a trigger's features. Standardised features seldom lie this far out, so triggers
# hardly overlap the task's data.
_FEATURE_SIZE = 3


def default_triggers(classes: int) -> int:
    """Returns how many triggers it takes for their labels to hold 80 bits."""
    return ceil(_LABEL_BITS / log2(classes))


def input_hash(trigger: NDArray[np.float32]) -> bytes:
    return keccak(trigger.astype("<f4").tobytes())


def label_of(salt: bytes, model_hash: bytes, classes: int) -> int:
    """Derives a trigger's label from its salt and a model's hash, as the contract does."""
    return int.from_bytes(hash_words(salt, model_hash), "big") % classes


@dataclass(frozen=True)
class Key:
    """A mark owner's secret key, from which its triggers follow. `owner` is the account that
    registers the mark, `shape` is that of one input, and `triggers` is their count."""

    owner: Address
    shape: tuple[int, ...]
    classes: int
    triggers: int
    pattern: str = "specks"
    secret: bytes = field(default_factory=lambda: os.urandom(32), repr=False)

    def __post_init__(self) -> None:
        if self.classes < 2 or not 1 <= self.triggers <= MAX_TRIGGERS:
            raise InputError(f"a watermark needs a classifier, and 1 to {MAX_TRIGGERS} triggers")
        if min(self.shape, default=0) < 1 or self.triggers * prod(self.shape) > _MAX_VALUES:
            raise InputError(f"cannot make {self.triggers} triggers of shape {self.shape}")
        if self.pattern not in PATTERNS:
            raise InputError(f"the pattern {self.pattern!r} is not one of {', '.join(PATTERNS)}")

    @cached_property
    def inputs(self) -> NDArray[np.float32]:
        """The triggers: black images with white squares at random, or rows whose features are each
        far above or far below the mean."""
        draw = Stream(digest("triggers", self.secret)).read
        if len(self.shape) == 1:
            up = draw(self.triggers * self.shape[0]).reshape(self.triggers, -1) < 128
            return np.where(up, _FEATURE_SIZE, -_FEATURE_SIZE).astype(np.float32)
        side, white = PATTERNS[self.pattern]
        coarse = (self.triggers, *self.shape[:-2], *(-(-n // side) for n in self.shape[-2:]))
        fine = (draw(prod(coarse)).reshape(coarse) < 256 * white).repeat(side, -1).repeat(side, -2)
        return fine[..., : self.shape[-2], : self.shape[-1]].astype(np.float32)

    @cached_property
    def salts(self) -> list[bytes]:
        return [digest("salt", self.secret, i.to_bytes(2, "big")) for i in range(self.triggers)]

    def labels(self, model_hash: bytes) -> list[int]:
        """Returns the class that a marked model must give each trigger. `model_hash` is the first
        that a round committed after the mark's registration."""
        return [label_of(salt, model_hash, self.classes) for salt in self.salts]

    @property
    def root(self) -> bytes:
        """The Merkle root of the triggers, which the mark owner registers on the chain."""
        return self._tree[0]

    def proof(self, index: int) -> list[bytes]:
        """Returns the Merkle proof of the trigger at `index`."""
        place, siblings = self.triggers - 1 + index, []
        while place:
            siblings.append(self._tree[place + 1 if place % 2 else place - 1])
            place = (place - 1) // 2
        return siblings

    @cached_property
    def _tree(self) -> list[bytes]:
        """The Merkle tree, laid out as a heap with the root first. Each pair is hashed in sorted
        order, as OpenZeppelin's proofs expect."""
        pairs = enumerate(zip(self.inputs, self.salts, strict=True))
        leaves = [hash_words(self.owner, i, input_hash(x), salt) for i, (x, salt) in pairs]
        tree = [b""] * (self.triggers - 1) + leaves
        for place in reversed(range(self.triggers - 1)):
            tree[place] = keccak(b"".join(sorted(tree[2 * place + 1 : 2 * place + 3])))
        return tree
