"""Reads long byte strings a piece at a time, whether they are in memory or in a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

PIECE_BYTES = 2**20


class Blob(Protocol):
    """A byte string that has a length and can be sliced, such as `bytes` or a `FileBlob`."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes | memoryview: ...


@dataclass(frozen=True)
class Tail:
    """A view of the blob `whole` from byte `start` on. It copies nothing."""

    whole: Blob
    start: int

    def __len__(self) -> int:
        return len(self.whole) - self.start

    def __getitem__(self, span: slice) -> bytes | memoryview:
        start, stop, _ = span.indices(len(self))
        return _zero_copy(self.whole)[self.start + start : self.start + stop]


def pieces(blob: Blob) -> Iterator[bytes | memoryview]:
    """Yields a blob's bytes in order, at most `PIECE_BYTES` at a time."""
    whole = _zero_copy(blob)
    return (whole[start : start + PIECE_BYTES] for start in range(0, len(blob), PIECE_BYTES))


def words_at(blob: Blob, span: slice) -> NDArray[np.uint64]:
    """Reads little-endian 64-bit words from a blob. `span` counts words, not bytes."""
    return np.frombuffer(_zero_copy(blob)[8 * span.start : 8 * span.stop], "<u8")


def _zero_copy(blob: Blob) -> Blob:
    """Wraps `bytes` in a memoryview, so that slicing it makes no copy."""
    return memoryview(blob) if isinstance(blob, bytes) else blob
