"""Large payloads on their way in. Each grows on disk, so a broken connection loses nothing."""

import asyncio
import shutil
from dataclasses import dataclass
from pathlib import Path

from fl_chain.protocol.parameters import Address
from fl_chain.sharing.prg import digest


@dataclass
class Transfer:
    """One payload on its way in, of which `held` of `size` bytes have arrived.

    `slot` is the seat whose upload it is, or -1 for a model or a base. `writer` is the request
    that is filling it.
    """

    ticket: str
    slot: int
    path: Path
    size: int
    writer: "asyncio.Task[object] | None" = None

    @property
    def held(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, parents=True)
    return folder


class Transfers:
    """An edge's unfinished transfers. A caller has at most one for each slot, and an upload only
    for the current round."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._round = emptied(folder), 0
        self._open: dict[tuple[Address, str], Transfer] = {}

    def expect(self, caller: Address, slot: int, head: bytes, size: int) -> Transfer:
        """Begins or resumes the transfer for this request, and drops the caller's other in the
        slot."""
        ticket = digest("parcel", caller, head).hex()
        for (sender, other), transfer in list(self._open.items()):
            if sender == caller and transfer.slot == slot and other != ticket:
                self.drop(caller, transfer)
        fresh = Transfer(ticket, slot, self._folder / ticket, size)
        return self._open.setdefault((caller, ticket), fresh)

    def find(self, caller: Address, ticket: str) -> Transfer | None:
        return self._open.get((caller, ticket))

    def drop(self, caller: Address, transfer: Transfer) -> None:
        if transfer.writer:
            transfer.writer.cancel()
        self._open.pop((caller, transfer.ticket), None)
        transfer.path.unlink(missing_ok=True)

    def turn_to(self, number: int) -> None:
        """Drops every upload if round `number` is not the one that they belong to. A base stays, as
        it may take several rounds to arrive."""
        if number != self._round:
            self._round = number
            for (caller, _), transfer in list(self._open.items()):
                if transfer.slot >= 0:
                    self.drop(caller, transfer)
