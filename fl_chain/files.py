"""Writes files atomically and durably, and reads large ones a piece at a time.

A write goes to a draft file that is then renamed, so a kill or a power cut leaves it whole or
undone.
"""

import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from fl_chain.sharing.blobs import Blob, pieces


def flush(file: IO[Any]) -> None:
    """Forces what was written to `file` onto the disk."""
    file.flush()
    os.fsync(file.fileno())


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def write_draft(path: Path, *parts: Blob, private: bool = False) -> None:
    """Writes `parts` to the draft of `path`, for `publish_draft` to move into place. A `private`
    file is readable by its owner alone, from its first byte on."""
    _write_draft(path, (piece for part in parts for piece in pieces(part)), private)


def _write_draft(path: Path, data: Iterable[Any], private: bool) -> None:
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    mode = 0o600 if private else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(data)
            flush(file)
    except BaseException:
        draft.unlink(missing_ok=True)  # a full disk gets its space back
        raise


def publish_draft(path: Path) -> None:
    """Renames the draft to `path`, and syncs the folder so that a power cut cannot undo that."""
    draft_of(path).replace(path)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_durably(path: Path, *parts: Blob, private: bool = False) -> None:
    """Replaces `path` with `parts` in one atomic step, and returns once they are on the disk."""
    write_draft(path, *parts, private=private)
    publish_draft(path)


def write_stream(path: Path, data: Iterable[bytes]) -> None:
    """As `write_durably`, for data that is made piece by piece. If that fails, nothing changes."""
    _write_draft(path, data, private=False)
    publish_draft(path)


class FileBlob:
    """A file as a `Blob`, read a piece at a time. It stays readable if it is deleted meanwhile."""

    def __init__(self, path: Path) -> None:
        self._file, self._lock = path.open("rb"), threading.Lock()
        self._length = os.fstat(self._file.fileno()).st_size
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self._length)
        with self._lock:
            self._file.seek(start)
            return self._file.read(max(stop - start, 0))
