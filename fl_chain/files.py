"""Writes that a kill or a power cut leaves whole or undone, and reads of large files."""

import os
import threading
import weakref
from pathlib import Path
from typing import IO, Any

from fl_chain.sharing.blobs import Blob, pieces


def flush(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def write_draft(path: Path, *parts: Blob, private: bool = False) -> None:
    """A `private` file is readable by its owner alone, from its first byte on."""
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    mode = 0o600 if private else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(piece for part in parts for piece in pieces(part))
            flush(file)
    except OSError:
        draft.unlink(missing_ok=True)  # a full disk gets its space back
        raise


def publish_draft(path: Path) -> None:
    draft_of(path).replace(path)
    if os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_durably(path: Path, *parts: Blob, private: bool = False) -> None:
    write_draft(path, *parts, private=private)
    publish_draft(path)


class FileBlob:
    """A file that is read a piece at a time, and stays readable if it is deleted meanwhile."""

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
