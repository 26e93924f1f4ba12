"""What a sealed federation's rule remembers from one committed round to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fl_chain.protocol.parameters import ClientId
from fl_chain.sharing.prg import digest

# The commitment that stands for an empty memory: before the first commit, and after a reset.
NO_MEMORY = bytes(32)


@dataclass(frozen=True)
class Memory:
    """The rule's own bytes about each client. The edges hold them, and the contract only their
    commitment, which `salt` keeps anyone else from testing guesses against."""

    salt: bytes = field(default=b"", repr=False)
    by_client: Mapping[ClientId, bytes] = field(default_factory=dict, repr=False)

    @property
    def commitment(self) -> bytes:
        if not self.salt and not self.by_client:
            return NO_MEMORY
        entries = (f"{id_}:".encode() + data for id_, data in sorted(self.by_client.items()))
        return digest("memory", self.salt, *entries)
