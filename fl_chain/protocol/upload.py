"""Steps 1 and 2: a client deals its update into an upload, and an edge verifies that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from fl_chain.errors import Refusal
from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.encoding import encode
from fl_chain.protocol.identity import Identity, manifest_digest, signed_by
from fl_chain.protocol.messages import (
    Manifest,
    Upload,
    box_bytes,
    check_words,
    hash_manifest,
    write_words,
)
from fl_chain.protocol.parameters import Seat, Seating
from fl_chain.protocol.seeds import Seeds
from fl_chain.sharing import proof
from fl_chain.sharing.field import Words, embed
from fl_chain.sharing.prg import Stream, digest
from fl_chain.sharing.shamir import Coalition, mask


@dataclass(frozen=True)
class Invitation:
    """What the chain says of an open round."""

    seating: Seating
    round: int
    model_hash: bytes
    opened_at: int

    @property
    def upload_by(self) -> int:
        return self.opened_at + self.seating.deadlines.upload

    @property
    def record_by(self) -> int:
        return self.upload_by + self.seating.deadlines.relay

    @property
    def attest_by(self) -> int:
        return self.record_by + self.seating.deadlines.relay


@dataclass(frozen=True)
class VerifiedUpload:
    """An upload whose public parts are sound. Its seeds are checked as they are unsealed."""

    upload: Upload
    context: bytes
    manifest: Manifest = field(repr=False)
    commitments: dict[Coalition, bytes] = field(repr=False)

    @property
    def dimension(self) -> int:
        return len(self.upload.masked_vector) // 8

    def unseal(self, box: bytes, key: SealingKey, coalitions: Sequence[Coalition]) -> Seeds:
        return Seeds.unseal(box, key, self.context, {c: self.commitments[c] for c in coalitions})


@dataclass(frozen=True)
class HeldUpload:
    """A verified upload, with every seed of it that one edge may hold."""

    verified: VerifiedUpload
    seeds: Seeds

    @property
    def norm(self) -> int:
        """The declared norm, whether it travels openly or hidden."""
        hidden = self.verified.manifest.hidden_norm
        return self.seeds.reveal_norm(hidden) if hidden else self.verified.upload.norm


def challenge(context: bytes, vector_hash: bytes, commitments: Sequence[bytes]) -> Stream:
    """The randomness of the proof's projections. These inputs fix the direction, so the client
    cannot fit that to it."""
    return Stream(digest("projections", context, vector_hash, *commitments))


def deal_update(
    invitation: Invitation,
    seat: Seat,
    identity: Identity,
    update: NDArray[Any],
    seeds: Seeds,
    timestamp: int,
    sealing_keys: Sequence[bytes | None],
) -> Upload:
    """Splits an update into its norm and its direction, and deals those."""
    encoded = encode(update, invitation.seating.max_norm)
    norm, direction = encoded.norm, embed(encoded.direction)
    return deal(
        invitation,
        seat,
        identity,
        norm=norm,
        direction=direction,
        seeds=seeds,
        timestamp=timestamp,
        sealing_keys=sealing_keys,
    )


def deal(
    invitation: Invitation,
    seat: Seat,
    identity: Identity,
    *,
    norm: int,
    direction: Words,
    seeds: Seeds,
    timestamp: int,
    sealing_keys: Sequence[bytes | None],
) -> Upload:
    """Masks a direction and its proof, boxes each edge's seeds, and signs the manifest.

    `sealing_keys` go by edge. An edge without one gets an empty box, and its seeds from its peers.
    """
    seating = invitation.seating
    commitments = tuple(seeds.commitments().values())

    masked_vector = write_words(mask(direction, seeds.vector_streams().values()))
    vector_hash = digest("masked vector", masked_vector)

    bits = proof.prove(direction, challenge(seeds.context, vector_hash, commitments))
    masked_proof = bytes(write_words(mask(bits, seeds.proof_streams().values())))
    proof_hash = digest("masked proof", masked_proof)

    boxes = tuple(
        seeds.seal(seating.coalitions_without(edge), key) if key else bytes(box_bytes(seating))
        for edge, key in enumerate(sealing_keys)
    )
    norm, hidden_norm = (0, seeds.hide_norm(norm)) if seating.kind.sealed else (norm, b"")
    manifest = Manifest(
        invitation.model_hash, timestamp, vector_hash, proof_hash, commitments, boxes, hidden_norm
    ).encode()
    signed = manifest_digest(seating, invitation.round, seat, norm, hash_manifest(manifest))
    return Upload(
        invitation.round, seat, norm, manifest, identity.sign(signed), masked_vector, masked_proof
    )


def verify_head(invitation: Invitation, upload: Upload, dimension: int) -> Manifest:
    """Checks all of an upload but its masked vector, which need not have arrived yet.

    Raises `Refusal` unless it is well formed, and its client signed it for this round and model.
    """
    seating, seat = invitation.seating, upload.seat
    if upload.round != invitation.round:
        raise Refusal(f"the upload is for round {upload.round}, not {invitation.round}")
    if not 0 <= seat < len(seating.clients):
        raise Refusal(f"the round has no seat {seat}")
    if not seating.kind.sealed:
        _check_norm(upload.norm, seating)
    elif upload.norm:
        raise Refusal("the upload shows its norm, though the round is sealed")
    manifest = Manifest.decode(upload.manifest, seating)
    signed = manifest_digest(seating, upload.round, seat, upload.norm, upload.manifest_hash)
    if not signed_by(seating.account_of(seat), signed, upload.signature):
        raise Refusal(f"the manifest is not signed by the client in seat {seat} for this round")
    if manifest.model_hash != invitation.model_hash:
        raise Refusal("the update was trained on another model than the committed one")
    if not invitation.opened_at <= manifest.timestamp <= invitation.upload_by:
        raise Refusal("the manifest's time stamp is outside the round")
    check_words(upload.masked_proof, proof.proof_words(dimension), "the masked proof")
    if digest("masked proof", upload.masked_proof) != manifest.proof_hash:
        raise Refusal("the masked proof does not match the manifest")
    return manifest


def verify(invitation: Invitation, upload: Upload, dimension: int) -> VerifiedUpload:
    """Checks all of an upload that needs no secret key. Raises `Refusal` if any of it fails."""
    manifest, seating = verify_head(invitation, upload, dimension), invitation.seating
    check_words(upload.masked_vector, dimension, "the masked vector")
    if digest("masked vector", upload.masked_vector) != manifest.vector_hash:
        raise Refusal("the masked vector does not match the manifest")
    commitments = dict(zip(seating.coalitions, manifest.commitments, strict=True))
    return VerifiedUpload(upload, seating.context(upload.round, upload.seat), manifest, commitments)


def receive(
    invitation: Invitation, upload: Upload, dimension: int, edge: int, key: SealingKey
) -> HeldUpload:
    """An edge verifies an upload, and takes its own seeds from their box. Raises `Refusal`."""
    verified = verify(invitation, upload, dimension)
    coalitions = invitation.seating.coalitions_without(edge)
    held = HeldUpload(verified, verified.unseal(verified.manifest.boxes[edge], key, coalitions))
    _check_norm(held.norm, invitation.seating)
    return held


def _check_norm(norm: int, seating: Seating) -> None:
    if not 0 < norm < seating.max_norm:
        raise Refusal("the declared norm is out of range")
