"""An edge's durable memory of the sums that it opened."""

from pathlib import Path

from fl_chain.files import write_durably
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
            write_durably(path, weights_hash)
        return path.read_bytes()
