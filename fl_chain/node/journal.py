"""An edge's durable memory of the sums that it opened."""

import os
from pathlib import Path

from fl_chain.protocol.parameters import Roster


class Journal:
    """A file for each round, holding the hash of the weights whose sum was opened."""

    def __init__(self, folder: Path, roster: Roster) -> None:
        self._folder = folder / f"openings-v1-{roster.chain_id}-{roster.contract.hex()}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def claim(self, round_number: int, weights_hash: bytes) -> bytes:
        """The weights whose sum may be opened in this round: the first ever claimed. That is on
        the disk before this returns."""
        path = self._folder / str(round_number)
        if not path.exists():
            draft = path.with_suffix(".draft")
            with draft.open("wb") as file:
                file.write(weights_hash)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(path)
            self._flush_names()
        return path.read_bytes()

    def _flush_names(self) -> None:
        if os.name == "posix":
            folder = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
