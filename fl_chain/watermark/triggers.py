"""Turns random bytes into triggers. Stored keys and claims name a pattern, so none may change."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from fl_chain.errors import InputError
from fl_chain.sharing.prg import Stream, digest

MAX_TRIGGERS = 1000
_MAX_VALUES, _MAX_AXES = 2**28, 8
# Standardised features seldom lie this far out, so triggers hardly overlap the task's data.
_FEATURE_SIZE = 3


@dataclass(frozen=True)
class _Pattern:
    """An image of tiles with this `side`, each of which is `on` with some chance, and else `off`.
    In a `chequered` one, every other pixel takes the other value."""

    side: int
    chance: float
    off: float = 0
    on: float = 1
    chequered: bool = False


_PATTERNS = {
    # To learn by heart. A dense layer tells single pixels apart best; convolutions blur those.
    "specks": _Pattern(1, 0.1),
    "squares": _Pattern(3, 0.3),
    # To lean on. Images have little this fine, so training neither builds nor undoes an answer to
    # it. The first is for pixels from 0 to 1, and the second for standardised ones.
    "checks": _Pattern(2, 0.5, 0, 0.25, chequered=True),
    "signed-checks": _Pattern(2, 0.5, -_FEATURE_SIZE, _FEATURE_SIZE, chequered=True),
}


@dataclass(frozen=True)
class Form:
    """What a mark's triggers look like: the `shape` of one input, and a `pattern` for images. A
    trigger with one axis is a row whose features are each far above or far below the mean."""

    shape: tuple[int, ...]
    pattern: str

    def __post_init__(self) -> None:
        counts = all(type(n) is int and 0 < n <= _MAX_VALUES for n in self.shape)
        if not (counts and 0 < len(self.shape) <= _MAX_AXES):
            raise InputError(f"a trigger cannot have the shape {self.shape}")
        if self.pattern not in _PATTERNS:
            raise InputError(f"the pattern {self.pattern!r} is not one of {', '.join(_PATTERNS)}")

    @property
    def hash(self) -> bytes:
        return digest("form", self.pattern.encode(), *(n.to_bytes(4, "big") for n in self.shape))

    def check_count(self, count: int) -> None:
        if not 1 <= count <= MAX_TRIGGERS or count * prod(self.shape) > _MAX_VALUES:
            raise InputError(
                f"cannot make {count} triggers of shape {self.shape}: a mark has 1 to "
                f"{MAX_TRIGGERS}, with {_MAX_VALUES:,} values in all"
            )

    def triggers(self, seeds: Sequence[bytes]) -> NDArray[np.float32]:
        """Makes one trigger from each seed."""
        self.check_count(len(seeds))
        return np.concatenate([self.draw(Stream(digest("trigger", seed)), 1) for seed in seeds])

    def draw(self, stream: Stream, count: int) -> NDArray[np.float32]:
        """Makes `count` triggers from the next bytes of a stream."""
        if len(self.shape) == 1:
            up = stream.read(count * self.shape[0]).reshape(count, -1) < 128
            return np.where(up, _FEATURE_SIZE, -_FEATURE_SIZE).astype(np.float32)
        pattern, (*channels, height, width) = _PATTERNS[self.pattern], self.shape
        tiles = (count, *channels, -(-height // pattern.side), -(-width // pattern.side))
        on = stream.read(prod(tiles)).reshape(tiles) < 256 * pattern.chance
        on = on.repeat(pattern.side, -1).repeat(pattern.side, -2)[..., :height, :width]
        if pattern.chequered:
            on = on ^ (np.add.outer(np.arange(height), np.arange(width)) % 2 == 1)
        return np.where(on, np.float32(pattern.on), np.float32(pattern.off))
