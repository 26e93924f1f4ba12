"""The keys and the revealed triggers of version 1, whose marks stay in that version's contracts.

Its Merkle tree has no fixed depth and hashes pairs in sorted order, so a root can hide any number
of leaves for one index. Its labels follow from a salt alone, and its leaves do not cover a
trigger's shape. `Version1Triggers` refuses or counts each of these freedoms.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import Any, ClassVar

import numpy as np
from eth_hash.auto import keccak
from numpy.typing import NDArray

from fl_chain.chain.watermarks import Binding, Mark, WatermarksContract
from fl_chain.errors import FalseClaim
from fl_chain.protocol.identity import Identity, hash_words
from fl_chain.protocol.parameters import Address
from fl_chain.sharing.prg import Stream, digest
from fl_chain.watermark.key import Key
from fl_chain.watermark.revealed import parse_count, parse_hash

# No tree of up to 1,000 leaves was deeper.
_MAX_DEPTH = 10


@dataclass(frozen=True)
class Version1Key(Key):
    """A key that version 1 made. Its seeds are salts, which give the labels but not the inputs."""

    FORMAT: ClassVar[int] = 1

    @cached_property
    def seeds(self) -> list[bytes]:
        return [digest("salt", self.secret, i.to_bytes(2, "big")) for i in range(self.triggers)]

    @cached_property
    def inputs(self) -> NDArray[np.float32]:
        return self.form.draw(Stream(digest("triggers", self.secret)), self.triggers)

    def labels(self, model_hash: bytes) -> list[int]:
        return _labels(self.seeds, model_hash, self.classes)

    @property
    def root(self) -> bytes:
        return self._heap[0]

    def path(self, index: int) -> list[bytes]:
        """Returns the Merkle proof of the trigger at `index`."""
        place, siblings = self.triggers - 1 + index, []
        while place:
            siblings.append(self._heap[place + 1 if place % 2 else place - 1])
            place = (place - 1) // 2
        return siblings

    @cached_property
    def _heap(self) -> list[bytes]:
        """The Merkle tree, with the root first."""
        heap = [b""] * (self.triggers - 1) + _leaves(self.owner, 0, self.inputs, self.seeds)
        for place in reversed(range(self.triggers - 1)):
            heap[place] = _parent(heap[2 * place + 1], heap[2 * place + 2])
        return heap


@dataclass(frozen=True)
class Version1Triggers:
    """Consecutive triggers of a key of version 1, each with its salt and its own Merkle proof."""

    FORMAT: ClassVar[int] = 1

    first: int
    inputs: NDArray[np.float32]
    salts: list[bytes]
    proofs: list[list[bytes]]

    @classmethod
    def of(cls, key: Version1Key, first: int, count: int) -> "Version1Triggers":
        chosen = slice(first, first + count)
        proofs = [key.path(index) for index in range(first, first + count)]
        return cls(first, key.inputs[chosen], key.seeds[chosen], proofs)

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> "Version1Triggers":
        triggers = document["triggers"]
        inputs = np.array([trigger["input"] for trigger in triggers], np.float32)
        if inputs.ndim < 2 or not inputs.size:
            raise ValueError("it reveals nothing")
        return cls(
            parse_count(document["first"]),
            inputs,
            [parse_hash(trigger["salt"]) for trigger in triggers],
            [list(map(parse_hash, trigger["proof"])) for trigger in triggers],
        )

    def document(self) -> dict[str, Any]:
        triggers = [
            {"input": x.tolist(), "salt": salt.hex(), "proof": [step.hex() for step in proof]}
            for x, salt, proof in zip(self.inputs, self.salts, self.proofs, strict=True)
        ]
        return {"first": self.first, "triggers": triggers}

    def __len__(self) -> int:
        return len(self.salts)

    def labels(self, mark: Mark, model_hash: bytes) -> list[int]:
        """Returns their labels. Raises `FalseClaim` unless they are the mark's, and independent."""
        self._children(mark)
        if len(set(self.salts)) < len(self):
            raise FalseClaim("it repeats a salt, so its labels are not independent")
        return _labels(self.salts, model_hash, mark.classes)

    def choices(self, mark: Mark) -> int:
        """Weighs the claimant's choice of these leaves and of their shape.

        The leaves can be named by going down from the root, and saying of each node that all below
        it is revealed, that nothing is, or that its children differ. That is one choice in three at
        each node, whatever the tree hides. A claim that reveals the whole tree pays least.
        """
        children, leaves = self._children(mark), set(self._leaves(mark))

        def is_revealed(node: bytes) -> bool:
            return all(map(is_revealed, children[node])) if node in children else node in leaves

        def nodes_named(node: bytes) -> int:
            is_split = node in children and not is_revealed(node)
            return 1 + (sum(map(nodes_named, children[node])) if is_split else 0)

        axes = self.inputs.ndim - 1
        return int(3 ** nodes_named(mark.root) * 2**axes * _shapes(self.inputs[0].size, axes))

    def publish(
        self, watermarks: WatermarksContract, sender: Identity, mark: int, binding: Binding
    ) -> None:
        openings = zip(map(_input_hash, self.inputs), self.salts, self.proofs, strict=True)
        watermarks.open_version_1(sender, mark, binding, self.first, list(openings))

    def _leaves(self, mark: Mark) -> list[bytes]:
        return _leaves(mark.owner, self.first, self.inputs, self.salts)

    def _children(self, mark: Mark) -> dict[bytes, tuple[bytes, bytes]]:
        """Checks the proofs, and returns the children of each node that they pass through."""
        children = {}
        for index, (node, proof) in enumerate(zip(self._leaves(mark), self.proofs, strict=True)):
            for sibling in proof[:_MAX_DEPTH]:
                children[parent := _parent(node, sibling)] = node, sibling
                node = parent
            if node != mark.root or len(proof) > _MAX_DEPTH or self.first + index >= mark.triggers:
                raise FalseClaim(f"trigger {self.first + index} is not one of mark {mark.id}")
        return children


def _labels(salts: list[bytes], model_hash: bytes, classes: int) -> list[int]:
    return [int.from_bytes(hash_words(salt, model_hash), "big") % classes for salt in salts]


def _input_hash(trigger: NDArray[np.float32]) -> bytes:
    return keccak(trigger.astype("<f4").tobytes())


def _leaves(
    owner: Address, first: int, inputs: NDArray[np.float32], salts: list[bytes]
) -> list[bytes]:
    pairs = enumerate(zip(inputs, salts, strict=True), first)
    return [hash_words(owner, index, _input_hash(x), salt) for index, (x, salt) in pairs]


def _parent(one: bytes, other: bytes) -> bytes:
    return keccak(min(one, other) + max(one, other))


def _shapes(size: int, axes: int) -> int:
    """Counts the shapes with so many axes that hold `size` values."""
    count, prime = 1, 2
    while size > 1:
        power = 0
        while size % prime == 0:
            size, power = size // prime, power + 1
        count *= comb(power + axes - 1, power)
        prime = prime + 1 if prime * prime < size else max(size, prime + 1)
    return count
