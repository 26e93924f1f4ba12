"""The pads that hide a sealed round's measurements, and the viewing key that takes them off."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.messages import NORM_BYTES, hash_body, hash_sealed_manifest
from fl_chain.protocol.parameters import VIEW, Seat, Seating
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.upload import HeldUpload
from fl_chain.sharing.field import P
from fl_chain.sharing.prg import digest
from fl_chain.sharing.proof import VALIDITY_VALUES


def pads(cohort: Sequence[Seeds], seal: bytes) -> Measurements:
    """What every edge adds to its shares, which moves each reconstructed value by just as much.

    A distance gets a half from each of its two clients' view seeds, so neither can take the pad off
    alone. A squared length and a heading get their own client's, and the validity values get none.
    A public round has no view seeds, and its pads are zero.
    """
    rows = np.zeros((len(cohort), len(cohort) + VALIDITY_VALUES + 1), np.uint64)
    for row, seeds in zip(rows, cohort, strict=True):
        if VIEW in seeds.by_coalition:
            row[np.r_[: len(cohort), -1]] = (seeds.pad_stream(seal).words(len(cohort) + 1) & P) % P
    return Measurements.of_halves(rows)


@dataclass(frozen=True)
class ClientView:
    """One client's part of a viewing key. `body_hash` ties the other two to its manifest."""

    seed: bytes = field(repr=False)
    norm: int = field(repr=False)
    body_hash: bytes


@dataclass(frozen=True)
class ViewingKey:
    """All that it takes to see a sealed round as if it were public. It opens no update.

    `memory` is the rule's, as the round found it.
    """

    round: int
    seal: bytes
    clients: Mapping[Seat, ClientView]
    memory: Memory

    @classmethod
    def of(cls, seal: bytes, cohort: Sequence[HeldUpload], memory: Memory) -> "ViewingKey":
        clients = {
            held.verified.upload.seat: ClientView(
                held.seeds.by_coalition[VIEW], held.norm, hash_body(held.verified.upload.manifest)
            )
            for held in cohort
        }
        return cls(cohort[0].verified.upload.round, seal, clients, memory)

    @property
    def cohort(self) -> list[Seat]:
        return sorted(self.clients)

    @property
    def norms(self) -> dict[Seat, int]:
        return {seat: self.clients[seat].norm for seat in self.cohort}

    def fits(self, seating: Seating, manifest_hashes: Mapping[Seat, bytes]) -> bool:
        """Whether its seeds and norms are those that the cohort's recorded manifests commit to."""
        if self.clients.keys() != manifest_hashes.keys():
            return False
        for seat, view in self.clients.items():
            if not 0 <= view.norm < 256**NORM_BYTES:
                return False
            seeds = self._seeds(seating, seat)
            trailer = seeds.commitments()[VIEW] + seeds.hide_norm(view.norm)
            if hash_sealed_manifest(view.body_hash, trailer) != manifest_hashes[seat]:
                return False
        return True

    def unpad(self, seating: Seating, padded: Measurements) -> Measurements:
        """The true measurements, from those that the contract reconstructed."""
        return padded.plus(pads([self._seeds(seating, s) for s in self.cohort], self.seal), -1)

    def salt(self, purpose: str) -> bytes:
        """A secret for a commitment, which nobody knows who lacks even one of the view seeds."""
        return digest(purpose, self.seal, *(self.clients[seat].seed for seat in self.cohort))

    def _seeds(self, seating: Seating, seat: Seat) -> Seeds:
        return Seeds(seating.context(self.round, seat), {VIEW: self.clients[seat].seed})
