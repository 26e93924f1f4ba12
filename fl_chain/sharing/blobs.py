"""Bytes that may be too many to hold at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

PIECE_BYTES = 2**20


class Blob(Protocol):
    """`bytes` is one, and so is a file."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes | memoryview: ...


@dataclass(frozen=True)
class Tail:
    whole: Blob
    start: int

    def __len__(self) -> int:
        return len(self.whole) - self.start

    def __getitem__(self, span: slice) -> bytes | memoryview:
        start, stop, _ = span.indices(len(self))
        return _sliced(self.whole)[self.start + start : self.start + stop]


def pieces(blob: Blob) -> Iterator[bytes | memoryview]:
    whole = _sliced(blob)
    return (whole[start : start + PIECE_BYTES] for start in range(0, len(blob), PIECE_BYTES))


def words_at(blob: Blob, span: slice) -> NDArray[np.uint64]:
    return np.frombuffer(_sliced(blob)[8 * span.start : 8 * span.stop], "<u8")


def _sliced(blob: Blob) -> Blob:
    """A view, as a slice of bytes is a copy."""
    return memoryview(blob) if isinstance(blob, bytes) else blob
