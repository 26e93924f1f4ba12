"""Steps 1 and 3: a client deals its update, and an edge verifies the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fl_chain.errors import Refusal
from fl_chain.protocol.identity import Identity, manifest_digest, signed_by
from fl_chain.protocol.messages import Manifest, Upload, check_words, hash_manifest, write_words
from fl_chain.protocol.parameters import Roster
from fl_chain.protocol.seeds import Seeds
from fl_chain.sharing import proof
from fl_chain.sharing.field import Words
from fl_chain.sharing.prg import Stream, digest
from fl_chain.sharing.shamir import Coalition, mask


@dataclass(frozen=True)
class Invitation:
    """What the chain says of an open round."""

    roster: Roster
    round: int
    model_hash: bytes
    opened_at: int

    @property
    def upload_by(self) -> int:
        return self.opened_at + self.roster.deadlines.upload

    @property
    def record_by(self) -> int:
        return self.upload_by + self.roster.deadlines.relay

    @property
    def attest_by(self) -> int:
        return self.record_by + self.roster.deadlines.relay


@dataclass(frozen=True)
class Verified:
    """An upload whose public parts are sound. Its seeds are checked as they are unsealed."""

    upload: Upload
    context: bytes
    manifest: Manifest = field(repr=False)
    commitments: dict[Coalition, bytes] = field(repr=False)

    @property
    def dimension(self) -> int:
        return len(self.upload.masked_vector) // 8

    def unseal(self, box: bytes, edge: Identity, coalitions: Sequence[Coalition]) -> Seeds:
        return Seeds.unseal(box, edge, self.context, {c: self.commitments[c] for c in coalitions})


def challenge(context: bytes, vector_hash: bytes, commitments: Sequence[bytes]) -> Stream:
    """The projections' randomness. These inputs fix x, so the client cannot fit x to it."""
    return Stream(digest("projections", context, vector_hash, *commitments))


def deal(
    invitation: Invitation,
    client: int,
    identity: Identity,
    *,
    norm: int,
    direction: Words,
    seeds: Seeds,
    timestamp: int,
) -> Upload:
    roster = invitation.roster
    commitments = tuple(seeds.commitments().values())

    masked_vector = write_words(mask(direction, seeds.vector_streams().values()))
    vector_hash = digest("masked vector", masked_vector)

    bits = proof.prove(direction, challenge(seeds.context, vector_hash, commitments))
    masked_proof = bytes(write_words(mask(bits, seeds.proof_streams().values())))
    proof_hash = digest("masked proof", masked_proof)

    boxes = tuple(
        seeds.seal(roster.thresholds.coalitions_without(edge), keys)
        for edge, keys in enumerate(roster.edges)
    )
    manifest = Manifest(
        invitation.model_hash, timestamp, vector_hash, proof_hash, commitments, boxes
    ).encode()
    signed = manifest_digest(roster, invitation.round, client, norm, hash_manifest(manifest))
    return Upload(
        invitation.round, client, norm, manifest, identity.sign(signed), masked_vector, masked_proof
    )


def verify_head(invitation: Invitation, upload: Upload, dimension: int) -> Manifest:
    """Refuses an upload that its client did not sign for this round and model. Needs no vector."""
    roster, client = invitation.roster, upload.client
    if upload.round != invitation.round:
        raise Refusal(f"the upload is for round {upload.round}, not {invitation.round}")
    if not 0 <= client < len(roster.clients):
        raise Refusal(f"client {client} is not enrolled")
    if not 0 < upload.norm < roster.max_norm:
        raise Refusal("the declared norm is out of range")
    manifest = Manifest.decode(upload.manifest, roster.thresholds)
    signed = manifest_digest(roster, upload.round, client, upload.norm, upload.manifest_hash)
    if not signed_by(roster.clients[client], signed, upload.signature):
        raise Refusal(f"the manifest is not signed by client {client} for this round")
    if manifest.model_hash != invitation.model_hash:
        raise Refusal("the update was trained on another model than the committed one")
    if not invitation.opened_at <= manifest.timestamp <= invitation.upload_by:
        raise Refusal("the manifest's time stamp is outside the round")
    check_words(upload.masked_proof, proof.proof_words(dimension), "the masked proof")
    if digest("masked proof", upload.masked_proof) != manifest.proof_hash:
        raise Refusal("the masked proof does not match the manifest")
    return manifest


def verify(invitation: Invitation, upload: Upload, dimension: int) -> Verified:
    manifest, roster = verify_head(invitation, upload, dimension), invitation.roster
    check_words(upload.masked_vector, dimension, "the masked vector")
    if digest("masked vector", upload.masked_vector) != manifest.vector_hash:
        raise Refusal("the masked vector does not match the manifest")
    commitments = dict(zip(roster.thresholds.coalitions, manifest.commitments, strict=True))
    return Verified(upload, roster.context(upload.round, upload.client), manifest, commitments)
