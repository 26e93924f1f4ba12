"""An edge's own work on sealed rounds: it runs the rule, and looks after the rule's memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fl_chain.chain.state import Status
from fl_chain.errors import Refusal
from fl_chain.node.edge_state import EdgeState
from fl_chain.node.memories import MemoryMissing
from fl_chain.protocol.ballot import SealedVerdict, hash_inputs, judge_sealed
from fl_chain.protocol.measurements import packed_size
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.upload import HeldUpload
from fl_chain.protocol.viewing import ViewingKey
from fl_chain.protocol.weighing import Weights
from fl_chain.sharing.prg import digest

# Gives the cohort's uploads, in the order of their seats.
FindCohort = Callable[[Status], Sequence[HeldUpload]]


@dataclass(frozen=True)
class Judgement:
    """A verdict, and the hashes of what it was worked out from, which the contract checks."""

    seal: bytes
    memory_hash: bytes
    inputs: bytes
    verdict: SealedVerdict


class SealedJudge:
    """Works out each round's verdict once. `last` is the latest that it has."""

    def __init__(self, state: EdgeState, find_cohort: FindCohort) -> None:
        self._state, self._find_cohort = state, find_cohort
        self.last: Judgement | None = None

    def judge(self, status: Status) -> Judgement:
        """Takes the pads off a reconstructed round, and runs the rule. Raises `Refusal` while it
        lacks the rule's memory: with an empty one, two empty disks could outvote the rest.

        The viewing key and the next memory are on the disk when this returns.
        """
        state, contract = self._state, self._state.contract
        memory_hash = contract.sealed_status(status).memory_hash
        log = contract.log(status, "RoundSealed", "DistancesReconstructed")
        seals, padded = [args["seal"] for args in log.args("RoundSealed")], log.packed_measurements
        if seals != [status.seal] or len(padded) != packed_size(len(status.cohort)):
            raise Refusal("the chain changed while its measurements were read")
        inputs = hash_inputs(
            status.seating_hash, [part for _, part in sorted(log.resolved.items())]
        )
        basis = (status.seal, memory_hash, inputs)
        if (last := self.last) and (last.seal, last.memory_hash, last.inputs) == basis:
            return last

        memory = self._memory(status, memory_hash)
        key = ViewingKey.of(status.seal, self._find_cohort(status), memory)
        # A seal fixes its measurements. An RPC node that could shift them again and again would
        # find any true value from the ballots.
        measured = digest("judged measurements", padded)
        if state.journal.pin(status.round, measured, of=status.seal.hex()) != measured:
            raise Refusal("this edge has judged other measurements under this seal")
        viewers = [*(edge.account for edge in status.seating.edges), *state.auditors]
        state.viewing_keys.keep(key, viewers, status.sealed_at + contract.viewing_seconds)
        verdict = judge_sealed(contract.private_judge, status.seating, key, log.measurements)
        state.memories.keep(status.round, verdict.next_memory)
        self.last = Judgement(*basis, verdict)
        return self.last

    def weights(self, status: Status) -> Weights:
        """The weights that this edge worked out itself, if they are the ones that were fixed."""
        verdict = self.judge(status).verdict
        if verdict.weighing.weights is None or verdict.ballot.weights_hash != status.weights_hash:
            raise Refusal("the fixed verdict is not this edge's own, so its sum stays closed")
        return verdict.weighing.weights

    def has_memory(self, status: Status) -> bool:
        memory_hash = self._state.contract.sealed_status(status).memory_hash
        return self._state.memories.find(memory_hash) is not None

    def recover_memory(self, status: Status) -> bool:
        """Between rounds, fetches the memory if this edge lacks it. True if it did anything.

        It votes to reset the memory only when all but e edges say that they lack it too. t + 1 + e
        edges stored it, so some of their disks must then really be lost.
        """
        state, thresholds = self._state, status.seating.thresholds
        sealed = state.contract.sealed_status(status)
        if state.memories.find(sealed.memory_hash):
            return False
        try:
            self._memory(status, sealed.memory_hash)
        except MemoryMissing as missing:
            is_lost = 1 + missing.lacking >= thresholds.edges - thresholds.faulty
            if not is_lost or state.index is None or state.index in sealed.reset_votes:
                raise
            state.contract.vote_reset(state.identity, status.round, sealed.memory_hash)
        return True

    def _memory(self, status: Status, commitment: bytes) -> Memory:
        state = self._state
        peers = [edge for edge in range(len(status.seating.edges)) if edge != state.index]
        transport = state.transport.among(status.seating)
        return state.memories.obtain(commitment, status.round, transport, peers)
