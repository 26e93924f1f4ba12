"""Writes that survive a kill or a power cut: they leave the old file or the new, never a part."""

import os
from pathlib import Path
from typing import IO, Any


def flush(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


def write_draft(path: Path, *parts: bytes, private: bool = False) -> None:
    """A `private` file is readable by its owner alone, from its first byte on."""
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    mode = 0o600 if private else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(parts)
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


def write_durably(path: Path, *parts: bytes, private: bool = False) -> None:
    write_draft(path, *parts, private=private)
    publish_draft(path)
