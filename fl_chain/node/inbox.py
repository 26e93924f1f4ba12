"""The uploads that an edge holds in one round, and how it trades them with its peers."""

import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from fl_chain.errors import Refusal
from fl_chain.node.schedule import InTurn
from fl_chain.node.shelves import Shelf
from fl_chain.node.transport import GetSeeds, GetUpload, Offer, Relay, Transport
from fl_chain.protocol.identity import Identity, receipt_digest
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.parameters import Address
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.shares import Holding
from fl_chain.protocol.upload import Invitation, Verified, verify, verify_head
from fl_chain.sharing.shamir import Coalition

logger = logging.getLogger(__name__)


class Inbox:
    def __init__(
        self,
        invitation: Invitation,
        dimension: int,
        edge: int,
        identity: Identity,
        transport: Transport,
        shelf: Shelf[Upload],
    ) -> None:
        self.invitation, self.roster = invitation, invitation.roster
        self.dimension, self.edge = dimension, edge
        self.held: dict[int, Holding] = {}
        self._identity, self._transport, self._shelf = identity, transport, shelf
        self._coalitions = self.roster.thresholds.coalitions_without(edge)
        self._locks = [threading.Lock() for _ in self.roster.clients]
        # For each peer, the clients whose uploads it has had the chance to take.
        self._offered: dict[int, set[int]] = {
            peer: set() for peer in range(len(self.roster.edges)) if peer != edge
        }
        for key in shelf.listed():
            # What a restart left. Another branch's uploads, and damaged ones, do not verify.
            with suppress(Refusal):
                if key[0] == invitation.round:
                    upload = shelf.get(key)
                    self.held[upload.client] = self._opened(upload)

    def admit(self, upload: Upload) -> bool:
        """Refuses what it can without the vector. True if it holds this upload already."""
        if held := self.held.get(upload.client):
            if held.verified.upload.head() != upload.head():
                raise Refusal(f"client {upload.client} already sent another upload this round")
            return True
        verify_head(self.invitation, upload, self.dimension)
        return False

    def accept(self, upload: Upload) -> None:
        """Keeps a client's first sound upload, and refuses any other."""
        with self._locks[upload.client % len(self._locks)]:
            if upload.client not in self.held or not self.admit(upload):
                self._keep(self._opened(upload))

    def receipt(self, upload: Upload) -> Receipt:
        signed = receipt_digest(self.roster, upload.round, upload.client, upload.manifest_hash)
        return Receipt(self.edge, self._identity.sign(signed))

    def upload(self, client: int) -> Upload:
        return self._holding(client).verified.upload

    def seal_seeds(self, client: int, coalitions: tuple[Coalition, ...], to: Address) -> bytes:
        seeds, peer = self._holding(client).seeds, self.roster.edge_of(to)
        assert peer is not None
        if any(peer in coalition for coalition in coalitions):
            raise Refusal(f"edge {peer} may not have the seed of a coalition that it is in")
        if len(set(coalitions) & set(self._coalitions)) != len(coalitions):
            raise Refusal("the request repeats a seed, or names one that this edge does not hold")
        return seeds.seal(coalitions, self.roster.edges[peer])

    def holds(self, client: int, manifest_hash: bytes) -> bool:
        return client in self.held and self.upload(client).manifest_hash == manifest_hash

    def relay(self, client: int, receipts_wanted: int) -> list[Receipt]:
        """Passes an upload on until enough peers have signed for it; `spread` does the rest."""
        receipts: list[Receipt] = []
        for peer in self._peers():
            if len(receipts) >= receipts_wanted:
                break
            receipts += self._relay_to(peer, client)[:1]
        return receipts

    def spread(self, schedule: InTurn) -> bool:
        """Keeps the receipts' promise: every peer gets every upload. True if any moved."""
        behind = [peer for peer, offered in self._offered.items() if set(self.held) - offered]
        moved = [schedule.errand(("spread", p), partial(self._spread_to, p)) for p in behind]
        return any(moved)

    def complete(self, manifest_hashes: Mapping[int, bytes]) -> list[Holding]:
        """These recorded uploads, with what this edge lacks of them fetched from peers."""
        for client, manifest_hash in manifest_hashes.items():
            if not self.holds(client, manifest_hash):
                verified = self._fetch_upload(client, manifest_hash)
                holding = Holding(verified, self._fetch_seeds(verified))
                with self._locks[client]:
                    self._keep(holding)
        return [self.held[client] for client in manifest_hashes]

    def _opened(self, upload: Upload) -> Holding:
        verified = verify(self.invitation, upload, self.dimension)
        box = verified.manifest.boxes[self.edge]
        return Holding(verified, verified.unseal(box, self._identity, self._coalitions))

    def _keep(self, holding: Holding) -> None:
        """Before any receipt or attestation: those promise that the upload outlives a restart."""
        upload = holding.verified.upload
        kept = self._shelf.keep((upload.round, str(upload.client)), upload)
        self.held[upload.client] = Holding(replace(holding.verified, upload=kept), holding.seeds)

    def _holding(self, client: int) -> Holding:
        if client not in self.held:
            raise Refusal(f"this edge holds no upload of client {client}")
        return self.held[client]

    def _peers(self) -> list[int]:
        """From the next edge on, so that no one edge takes every first relay."""
        return self._transport.quickest_first(sorted(self._offered, key=lambda p: p < self.edge))

    def _spread_to(self, peer: int) -> bool:
        offered = self._offered[peer]
        news = {client: self.upload(client).manifest_hash for client in set(self.held) - offered}
        try:
            wanted = self._transport.send(peer, Offer(self.invitation.round, news))
        except Refusal:
            return False
        offered |= news.keys() - wanted
        for client in news.keys() & wanted:
            self._relay_to(peer, client)
        return bool(news.keys() & wanted & offered)

    def _relay_to(self, peer: int, client: int) -> list[Receipt]:
        try:
            receipts = self._transport.send(peer, Relay(self.upload(client)))
        except Refusal as refusal:
            logger.debug("edge %d did not take client %d: %s", peer, client, refusal)
            return []
        self._offered[peer].add(client)
        return receipts

    def _fetch_upload(self, client: int, manifest_hash: bytes) -> Verified:
        for peer in self._peers():
            try:
                upload = self._transport.send(peer, GetUpload(self.invitation.round, client))
                if (upload.client, upload.manifest_hash) == (client, manifest_hash):
                    return verify(self.invitation, upload, self.dimension)
            except Refusal as refusal:
                logger.info("edge %d did not give client %d: %s", peer, client, refusal)
        raise Refusal(f"no peer gave the recorded upload of client {client}")

    def _fetch_seeds(self, verified: Verified) -> Seeds:
        """Of t + e + 1 attesters, t + 1 are honest, so one of those is outside any coalition."""
        client = verified.upload.client
        found: dict[Coalition, bytes] = {}
        for peer in self._peers():
            asked = tuple(c for c in self._coalitions if c not in found and peer not in c)
            if not asked:
                continue
            try:
                box = self._transport.send(peer, GetSeeds(self.invitation.round, client, asked))
                found |= verified.unseal(box, self._identity, asked).by_coalition
            except Refusal as refusal:
                logger.info("edge %d did not give client %d's seeds: %s", peer, client, refusal)
        if len(found) < len(self._coalitions):
            raise Refusal(f"the peers did not give all the seeds of client {client}")
        return Seeds(verified.context, found)
