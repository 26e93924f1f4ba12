"""Keeps a Flower client's `context.state` on disk, for a resumed run or a restarted client."""

import hashlib
from pathlib import Path
from typing import Any

from fl_chain.errors import InputError
from fl_chain.files import write_durably

_FORMAT = b"fl-chain flower state 1\n"


class StateFolder:
    """One client's state, in a file for each of the last two rounds that changed it. A run that is
    killed plays its last round again, and then needs the older one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._digest = hashlib.sha256(b"").digest()  # an empty state needs no file

    def load(self, last_round: int | None) -> Any | None:
        """Returns the state after `last_round`, and drops later ones. None if there is none."""
        from fl_chain.learning.flower.records import state_from

        for number in reversed(self._rounds()):
            file = self._file(number)
            if last_round is not None and number > last_round:
                file.unlink()
                continue
            stored = file.read_bytes()
            data = stored.removeprefix(_FORMAT)
            if not stored.startswith(_FORMAT) or (state := state_from(data)) is None:
                raise InputError(f"{file} is not a Flower client's state that this release reads")
            self._digest = hashlib.sha256(data).digest()
            return state
        return None

    def save(self, state: Any, number: int) -> None:
        from fl_chain.learning.flower.records import bytes_of

        data = bytes_of(state)
        if (digest := hashlib.sha256(data).digest()) == self._digest:
            return
        for folder in (self._path.parent, self._path):
            folder.mkdir(mode=0o700, exist_ok=True)
        # After an aborted round, a deployed client evaluates an earlier round's model again.
        newest = max([number, *self._rounds()])
        write_durably(self._file(newest), _FORMAT + data, private=True)
        self._digest = digest
        for old in self._rounds()[:-2]:
            self._file(old).unlink()

    def _rounds(self) -> list[int]:
        return sorted(int(file.stem) for file in self._path.glob("*.state") if file.stem.isdigit())

    def _file(self, number: int) -> Path:
        return self._path / f"{number}.state"
