"""Derives a watermark's triggers and Merkle tree from one secret. The triggers' labels also depend
on a model's hash from the chain."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, log2
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.protocol.identity import hash_words
from fl_chain.protocol.parameters import Address
from fl_chain.sharing.prg import digest
from fl_chain.watermark import merkle
from fl_chain.watermark.triggers import Form

MAX_CLASSES = 2**16
# The labels' information by default: enough for a claim even if a quarter of it is lost.
_LABEL_BITS = 128


def default_triggers(classes: int) -> int:
    """Returns how many triggers it takes for their labels to hold 128 bits."""
    return ceil(_LABEL_BITS / log2(classes))


def leaves_of(owner: Address, form: bytes, first: int, seeds: Sequence[bytes]) -> list[bytes]:
    """Hashes the leaves of the triggers from the index `first` on, as the contract does."""
    return [hash_words(owner, index, form, seed) for index, seed in enumerate(seeds, first)]


def labels_of(
    root: bytes, triggers: int, classes: int, model_hash: bytes, first: int, seeds: Sequence[bytes]
) -> list[int]:
    """Derives the labels of a mark's triggers from the index `first` on, as the contract does."""
    mark = root, triggers, classes, model_hash
    draws = (hash_words(*mark, *place) for place in enumerate(seeds, first))
    return [int.from_bytes(draw, "big") % classes for draw in draws]


@dataclass(frozen=True)
class Key:
    """A mark owner's secret key, from which its triggers follow. `owner` is the account that
    registers the mark, `shape` is that of one input, and `triggers` is their count."""

    FORMAT: ClassVar[int] = 2

    owner: Address
    shape: tuple[int, ...]
    classes: int
    triggers: int
    pattern: str = "specks"
    secret: bytes = field(default_factory=lambda: os.urandom(32), repr=False)

    def __post_init__(self) -> None:
        if not 2 <= self.classes <= MAX_CLASSES:
            raise InputError(f"a watermark needs a classifier of 2 to {MAX_CLASSES:,} classes")
        self.form.check_count(self.triggers)

    @property
    def form(self) -> Form:
        return Form(self.shape, self.pattern)

    @cached_property
    def seeds(self) -> list[bytes]:
        """A seed for each trigger. It gives away that trigger and its label, and no other."""
        return [digest("seed", self.secret, i.to_bytes(2, "big")) for i in range(self.triggers)]

    @cached_property
    def inputs(self) -> NDArray[np.float32]:
        """The triggers."""
        return self.form.triggers(self.seeds)

    def labels(self, model_hash: bytes) -> list[int]:
        """Returns the class that a marked model favours on each trigger. `model_hash` is the first
        that a round committed after the mark's registration."""
        return labels_of(self.root, self.triggers, self.classes, model_hash, 0, self.seeds)

    @property
    def root(self) -> bytes:
        """The Merkle root of the triggers, which the mark owner registers on the chain."""
        return self._levels[-1][0]

    def proof(self, first: int, count: int) -> list[bytes]:
        """Returns the Merkle proof of `count` triggers, from the index `first` on."""
        return merkle.proof_of(self._levels, first, count)

    @cached_property
    def _levels(self) -> list[list[bytes]]:
        return merkle.levels_of(leaves_of(self.owner, self.form.hash, 0, self.seeds))
