"""The seeds of one upload: their commitments, their sealed boxes and their streams."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fl_chain.errors import Refusal
from fl_chain.protocol.boxes import SealingKey, seal
from fl_chain.protocol.messages import NORM_BYTES, SEED_BYTES, cut
from fl_chain.protocol.parameters import VIEW
from fl_chain.sharing.prg import Stream, digest
from fl_chain.sharing.shamir import Coalition


@dataclass(frozen=True)
class Seeds:
    """An upload's seeds, by coalition. Its client has all, and an edge those that it may hold.

    Everything derived from them is bound to `context`, which names the upload.
    """

    context: bytes
    by_coalition: Mapping[Coalition, bytes] = field(repr=False)

    @classmethod
    def draw(cls, context: bytes, coalitions: Sequence[Coalition]) -> "Seeds":
        return cls(context, {coalition: os.urandom(SEED_BYTES) for coalition in coalitions})

    @classmethod
    def unseal(
        cls,
        box: bytes,
        recipient: SealingKey,
        context: bytes,
        commitments: Mapping[Coalition, bytes],
    ) -> "Seeds":
        """Opens a box that must hold the seeds of exactly these `commitments`, in their order."""
        plain = recipient.unseal(box, _purpose(context))
        if len(plain) != SEED_BYTES * len(commitments):
            raise Refusal(f"the box does not hold {len(commitments)} seeds")
        seeds = cls(context, dict(zip(commitments, cut(plain, SEED_BYTES), strict=True)))
        if seeds.commitments() != commitments:
            raise Refusal("a seed does not match its commitment")
        return seeds

    def seal(self, coalitions: Sequence[Coalition], recipient: bytes) -> bytes:
        """Puts these coalitions' seeds into a box for one edge's public key."""
        plain = b"".join(self.by_coalition[coalition] for coalition in coalitions)
        return seal(plain, recipient, _purpose(self.context))

    def commitments(self) -> dict[Coalition, bytes]:
        return self._derive("seed commitment")

    def vector_streams(self) -> dict[Coalition, Stream]:
        return self._streams("vector mask")

    def proof_streams(self) -> dict[Coalition, Stream]:
        return self._streams("proof mask")

    def zero_streams(self, seal_hash: bytes) -> dict[Coalition, Stream]:
        """The randomness for the shares of zero that hide an edge's post. Each seal has its own."""
        return self._streams("zero shares", seal_hash)

    def pad_stream(self, seal_hash: bytes) -> Stream:
        """This client's halves of the pads on a sealed round's measurements."""
        return self._view_stream("pads", seal_hash)

    def hide_norm(self, norm: int) -> bytes:
        """Encrypts the declared norm under the view seed, which encrypts nothing else."""
        return (norm ^ self._norm_mask()).to_bytes(NORM_BYTES, "big")

    def reveal_norm(self, hidden: bytes) -> int:
        return int.from_bytes(hidden, "big") ^ self._norm_mask()

    def _norm_mask(self) -> int:
        return int.from_bytes(self._view_stream("norm").read(NORM_BYTES).tobytes(), "big")

    def _view_stream(self, label: str, *extra: bytes) -> Stream:
        return Stream(digest(label, self.context, self.by_coalition[VIEW], *extra))

    def _streams(self, label: str, *extra: bytes) -> dict[Coalition, Stream]:
        """Never the view seed's: every edge knows it, so it can hide nothing from one."""
        keys = self._derive(label, *extra).items()
        return {coalition: Stream(key) for coalition, key in keys if coalition != VIEW}

    def _derive(self, label: str, *extra: bytes) -> dict[Coalition, bytes]:
        return {
            coalition: digest(label, self.context, bytes(coalition), seed, *extra)
            for coalition, seed in self.by_coalition.items()
        }


def _purpose(context: bytes) -> bytes:
    return digest("sealed seeds", context)
