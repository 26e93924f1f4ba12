"""What a federation's rule remembers from one round to the next."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from fl_chain.protocol.parameters import ClientId
from fl_chain.protocol.verdict import Notes
from fl_chain.sharing.prg import digest

# The commitment that stands for an empty memory: before the first commit, and after a reset.
NO_MEMORY = bytes(32)


@dataclass(frozen=True)
class Memory:
    """The rule's latest notes on every client, by id.

    A public federation's contract holds them. In a sealed one the edges do, and the contract has
    only their commitment, which `salt` keeps anyone else from testing guesses against.
    """

    salt: bytes = field(default=b"", repr=False)
    by_client: Mapping[ClientId, int] = field(default_factory=dict, repr=False)
    common: int = field(default=0, repr=False)

    @property
    def commitment(self) -> bytes:
        if self == Memory():
            return NO_MEMORY
        entries = (f"{id_}:{note}".encode() for id_, note in sorted(self.by_client.items()))
        return digest("memory", self.salt, str(self.common).encode(), *entries)

    def notes_on(self, clients: Iterable[ClientId]) -> Notes:
        return Notes(self.common, [self.by_client.get(client, 0) for client in clients])

    def after(self, clients: Iterable[ClientId], notes: Notes | None) -> "Memory":
        """The memory once a rule has written these notes on these clients."""
        if notes is None:
            return self
        written = dict(zip(clients, notes.clients, strict=True))
        return replace(self, by_client={**self.by_client, **written}, common=notes.common)
