"""The uploads that an edge holds in one round, and how it trades them with its peers."""

import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fl_chain.errors import FinalRefusal, Refusal
from fl_chain.node.relays import Relays
from fl_chain.node.scheduler import Scheduler
from fl_chain.node.storage import Store
from fl_chain.node.transport import GetSeeds, GetUpload, Offer, Transport
from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.identity import Identity, receipt_digest
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.parameters import Address, Seat
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.upload import (
    HeldUpload,
    Invitation,
    VerifiedUpload,
    receive,
    verify,
    verify_head,
)
from fl_chain.sharing.shamir import Coalition

logger = logging.getLogger(__name__)


class Inbox:
    """Holds one verified upload for each seat, and sees that every peer gets it too.

    `edge` is this edge's index, `sealing_key` its key for this round, and `dimension` the length of
    an update. What `store` has of the round is taken up again, so a restart loses nothing. Any
    thread may call it.
    """

    def __init__(
        self,
        invitation: Invitation,
        dimension: int,
        edge: int,
        identity: Identity,
        sealing_key: SealingKey,
        transport: Transport,
        store: Store[Upload],
    ) -> None:
        self.invitation, self.seating = invitation, invitation.seating
        self.dimension, self.edge = dimension, edge
        self.held: dict[Seat, HeldUpload] = {}
        self._identity, self._transport, self._store = identity, transport, store
        self._sealing_key = sealing_key
        self._coalitions = self.seating.coalitions_without(edge)
        self._locks = [threading.Lock() for _ in self.seating.clients]
        # For each peer, the seats whose uploads it has had the chance to take.
        self._offered: dict[int, set[Seat]] = {
            peer: set() for peer in range(len(self.seating.edges)) if peer != edge
        }
        self._relays = Relays(transport, self.seating)
        # Why it refused what a sender sent for a seat. It verifies no more of theirs for that seat.
        self._unsound: dict[tuple[Address | None, Seat], str] = {}
        for key in store.list_keys():
            # What a restart left. Another branch's uploads, and damaged ones, do not verify.
            with suppress(Refusal):
                if key[0] == invitation.round:
                    upload = store.get(key)
                    self.held[upload.seat] = self._receive(upload)

    def check_head(self, upload: Upload, sender: Address | None = None) -> bool:
        """Makes every check that needs no vector. True if it holds this very upload already."""
        if held := self.held.get(upload.seat):
            if held.verified.upload.head() != upload.head():
                raise FinalRefusal(
                    f"the client in seat {upload.seat} already sent another upload this round"
                )
            return True
        verify_head(self.invitation, upload, self.dimension)
        if reason := self._unsound.get((sender, upload.seat)):
            raise FinalRefusal(f"the sender's first upload for this seat was unsound: {reason}")
        return False

    def accept(self, upload: Upload, sender: Address | None = None) -> None:
        """Keeps a client's first sound upload, and refuses any other. A fault in the head is not
        final, as this edge may be on another branch of the chain than the sender."""
        with self._locks[upload.seat % len(self._locks)]:
            if self.check_head(upload, sender):
                return
            try:
                held = self._receive(upload)
            except Refusal as fault:
                self._unsound[sender, upload.seat] = str(fault)
                raise FinalRefusal(str(fault)) from None
            self._keep(held)

    def receipt(self, upload: Upload) -> Receipt:
        signed = receipt_digest(self.seating, upload.round, upload.seat, upload.manifest_hash)
        return Receipt(self.edge, self._identity.sign(signed))

    def upload(self, seat: Seat) -> Upload:
        return self._held_for(seat).verified.upload

    def box_seeds(
        self, seat: Seat, coalitions: tuple[Coalition, ...], to: Address, reply_key: bytes
    ) -> bytes:
        """Boxes seeds for a peer that lacks them, if it is in none of their coalitions."""
        seeds, peer = self._held_for(seat).seeds, self.seating.edge_of(to)
        assert peer is not None
        if any(peer in coalition for coalition in coalitions):
            raise Refusal(f"edge {peer} may not have the seed of a coalition that it is in")
        if len(set(coalitions) & set(self._coalitions)) != len(coalitions):
            raise Refusal("the request repeats a seed, or names one that this edge does not hold")
        return seeds.seal(coalitions, reply_key)

    def holds(self, seat: Seat, manifest_hash: bytes) -> bool:
        return seat in self.held and self.upload(seat).manifest_hash == manifest_hash

    def relay(self, seat: Seat, receipts_wanted: int) -> list[Receipt]:
        """Passes an upload on until enough peers have signed for it; `spread` does the rest."""
        receipts: list[Receipt] = []
        for peer in self._peers():
            if len(receipts) >= receipts_wanted:
                break
            receipts += self._relay_to(peer, seat)
        return receipts

    def spread(self, scheduler: Scheduler) -> bool:
        """Offers each peer the uploads that it may lack, as receipts promise. True if any moved."""
        behind = [peer for peer in self._offered if self._due(peer)]
        moved = [scheduler.exchange(("spread", p), partial(self._spread_to, p)) for p in behind]
        return any(moved)

    def complete(self, manifest_hashes: Mapping[Seat, bytes]) -> list[HeldUpload]:
        """Gives these recorded uploads, after fetching from peers whatever this edge lacks."""
        for seat, manifest_hash in manifest_hashes.items():
            if not self.holds(seat, manifest_hash):
                verified = self._fetch_upload(seat, manifest_hash)
                held = HeldUpload(verified, self._fetch_seeds(verified))
                with self._locks[seat]:
                    self._keep(held)
        return [self.held[seat] for seat in manifest_hashes]

    def _receive(self, upload: Upload) -> HeldUpload:
        return receive(self.invitation, upload, self.dimension, self.edge, self._sealing_key)

    def _keep(self, held: HeldUpload) -> None:
        """Stores an upload. That comes before any receipt, which promises that it will last."""
        upload = held.verified.upload
        kept = self._store.put((upload.round, str(upload.seat)), upload)
        self.held[upload.seat] = HeldUpload(replace(held.verified, upload=kept), held.seeds)

    def _held_for(self, seat: Seat) -> HeldUpload:
        if seat not in self.held:
            raise Refusal(f"this edge holds no upload for seat {seat}")
        return self.held[seat]

    def _peers(self) -> list[int]:
        """The order to ask peers in: from the next edge on, so that no one is always first."""
        return self._transport.quickest_first(sorted(self._offered, key=lambda p: p < self.edge))

    def _due(self, peer: int) -> set[Seat]:
        return self._relays.due(peer, set(self.held) - self._offered[peer])

    def _spread_to(self, peer: int) -> bool:
        offered = self._offered[peer]
        news = {seat: self.upload(seat).manifest_hash for seat in self._due(peer)}
        try:
            wanted = self._transport.send(peer, Offer(self.invitation.round, news))
        except Refusal:
            return False
        offered |= news.keys() - wanted
        for seat in news.keys() & wanted:
            self._relay_to(peer, seat)
        return bool(news.keys() & wanted & offered)

    def _relay_to(self, peer: int, seat: Seat) -> list[Receipt]:
        if (receipts := self._relays.send(peer, self.upload(seat))) is None:
            return []
        self._offered[peer].add(seat)
        return receipts

    def _fetch_upload(self, seat: Seat, manifest_hash: bytes) -> VerifiedUpload:
        for peer in self._peers():
            try:
                upload = self._transport.send(peer, GetUpload(self.invitation.round, seat))
                if (upload.seat, upload.manifest_hash) == (seat, manifest_hash):
                    return verify(self.invitation, upload, self.dimension)
            except Refusal as refusal:
                logger.info("edge %d did not give seat %d: %s", peer, seat, refusal)
        raise Refusal(f"no peer gave the recorded upload for seat {seat}")

    def _fetch_seeds(self, verified: VerifiedUpload) -> Seeds:
        """Collects this edge's seeds from peers. Of t + e + 1 attesters t + 1 are honest, so for
        any coalition one of those is outside it, and holds its seed."""
        seat, reply_key = verified.upload.seat, SealingKey()
        found: dict[Coalition, bytes] = {}
        for peer in self._peers():
            asked = tuple(c for c in self._coalitions if c not in found and peer not in c)
            if not asked:
                continue
            try:
                request = GetSeeds(self.invitation.round, seat, asked, reply_key.public)
                box = self._transport.send(peer, request)
                found |= verified.unseal(box, reply_key, asked).by_coalition
            except Refusal as refusal:
                logger.info("edge %d did not give seat %d's seeds: %s", peer, seat, refusal)
        if len(found) < len(self._coalitions):
            raise Refusal(f"the peers did not give all the seeds for seat {seat}")
        return Seeds(verified.context, found)
