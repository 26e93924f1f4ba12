"""The triggers that a claim reveals, and how they are checked against their mark."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fl_chain.chain.watermarks import Binding, Mark, Reveal, WatermarksContract
from fl_chain.errors import FalseClaim
from fl_chain.protocol.identity import Identity
from fl_chain.watermark import merkle
from fl_chain.watermark.key import Key, labels_of, leaves_of
from fl_chain.watermark.triggers import Form

# What no chain records: other federations that the claimant has run, and other suspects that it has
# tried. A claim allows for this many.
UNRECORDED_TRIES = 2**24


@dataclass(frozen=True)
class Triggers:
    """Consecutive triggers of a mark, from the index `first` on, with their Merkle proof."""

    FORMAT: ClassVar[int] = 2

    form: Form
    first: int
    seeds: list[bytes]
    proof: list[bytes]

    @classmethod
    def of(cls, key: Key, first: int, count: int) -> "Triggers":
        return cls(key.form, first, key.seeds[first : first + count], key.proof(first, count))

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> "Triggers":
        form = Form(tuple(document["shape"]), document["pattern"])
        form.check_count(len(document["seeds"]))
        seeds, proof = (list(map(parse_hash, document[name])) for name in ("seeds", "proof"))
        return cls(form, parse_count(document["first"]), seeds, proof)

    def document(self) -> dict[str, Any]:
        seeds, proof = ([word.hex() for word in words] for words in (self.seeds, self.proof))
        form = {"shape": self.form.shape, "pattern": self.form.pattern}
        return {**form, "first": self.first, "seeds": seeds, "proof": proof}

    def __len__(self) -> int:
        return len(self.seeds)

    @cached_property
    def inputs(self) -> NDArray[np.float32]:
        return self.form.triggers(self.seeds)

    @property
    def reveal(self) -> Reveal:
        """These triggers as the contract takes them."""
        return Reveal(self.form.hash, self.first, self.seeds, self.proof)

    def labels(self, mark: Mark, model_hash: bytes) -> list[int]:
        """Returns their labels. Raises `FalseClaim` unless they are the mark's."""
        leaves = leaves_of(mark.owner, self.form.hash, self.first, self.seeds)
        end = self.first + len(self)
        if end > mark.triggers or merkle.root_from(leaves, self.first, self.proof) != mark.root:
            raise FalseClaim(f"triggers {self.first} to {end - 1} are not those of mark {mark.id}")
        return labels_of(mark.root, mark.triggers, mark.classes, model_hash, self.first, self.seeds)

    def choices(self, mark: Mark) -> int:
        """Weighs the claimant's choice of these triggers, and its tries that are on no record. Half
        of the weight goes to the sequences that begin with the first trigger."""
        sequences = mark.triggers * (mark.triggers - 1) // 2 if self.first else mark.triggers
        return 2 * sequences * UNRECORDED_TRIES

    def publish(
        self, watermarks: WatermarksContract, sender: Identity, mark: int, binding: Binding
    ) -> None:
        watermarks.open(sender, mark, binding, self.reveal)


def parse_count(number: object) -> int:
    if type(number) is not int or not 0 <= number < 2**64:
        raise ValueError("a number in it is not a count")
    return number


def parse_hash(text: str) -> bytes:
    if len(word := bytes.fromhex(text)) != 32:
        raise ValueError("a hash is not 32 bytes long")
    return word
