"""What a sealed simulation's edges must not forget when it ends, kept in its run folder."""

from pathlib import Path

from fl_chain.node.edge_state import EdgeState
from fl_chain.node.memories import Memories
from fl_chain.node.storage import MEMORY, VIEWING, blobs_on_disk
from fl_chain.node.viewing_keys import ViewingKeys
from fl_chain.protocol.ballot import SealedVerdict


class SealedSecrets:
    """Each round's viewing key, for `explore` and `audit`, and the rule's memory, for resuming.
    They lie in the run's secrets just as they do in a deployed edge's state."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._viewing_keys = ViewingKeys(blobs_on_disk(folder / VIEWING))
        self._memories = Memories(blobs_on_disk(folder / MEMORY))

    def keep(self, verdict: SealedVerdict) -> None:
        key = verdict.key
        self._viewing_keys.keep(key, viewers=(), until=0)  # nothing here erases or serves them
        self._memories.keep(key.round, verdict.next_memory)
        # A run that is killed now resumes before this round, and so with the memory that it found.
        self._memories.forget_before(key.round, {key.memory.commitment})

    def restore(self, edge: EdgeState) -> None:
        """Gives an edge of a resumed run the memory that the chain has committed to."""
        if memory := self._memories.find(edge.contract.sealed_status(edge.status).memory_hash):
            edge.memories.keep(edge.status.round, memory)
