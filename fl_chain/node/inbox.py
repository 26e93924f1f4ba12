"""The uploads that an edge holds in one round, and how it trades them with its peers."""

import logging
from collections.abc import Mapping

from fl_chain.errors import Refusal
from fl_chain.node.transport import GetSeeds, GetUpload, Offer, Relay, Transport
from fl_chain.protocol.identity import Identity, receipt_digest
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.shares import Holding
from fl_chain.protocol.upload import Invitation, Verified, verify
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
    ) -> None:
        self.invitation = invitation
        self.held: dict[int, Holding] = {}
        self._dimension = dimension
        self._edge, self._identity, self._transport = edge, identity, transport
        self._roster = invitation.roster
        self._coalitions = self._roster.thresholds.coalitions_without(edge)
        # For each peer, the clients whose uploads it has had the chance to take.
        self._offered: dict[int, set[int]] = {
            peer: set() for peer in range(len(self._roster.edges)) if peer != edge
        }

    def accept(self, upload: Upload) -> None:
        """Keeps a client's first sound upload, and refuses any other."""
        if held := self.held.get(upload.client):
            if held.verified.upload != upload:
                raise Refusal(f"client {upload.client} already sent another upload this round")
            return
        verified = verify(self.invitation, upload, self._dimension)
        box = verified.manifest.boxes[self._edge]
        seeds = verified.unseal(box, self._identity, self._coalitions)
        self.held[upload.client] = Holding(verified, seeds)

    def receipt(self, upload: Upload) -> Receipt:
        signed = receipt_digest(self._roster, upload.round, upload.client, upload.manifest_hash)
        return Receipt(self._edge, self._identity.sign(signed))

    def upload(self, client: int) -> Upload:
        return self._holding(client).verified.upload

    def seal_seeds(self, client: int, coalitions: tuple[Coalition, ...], peer: int) -> bytes:
        seeds = self._holding(client).seeds
        if any(peer in coalition for coalition in coalitions):
            raise Refusal(f"edge {peer} may not have the seed of a coalition that it is in")
        if len(set(coalitions) & set(self._coalitions)) != len(coalitions):
            raise Refusal("the request repeats a seed, or names one that this edge does not hold")
        return seeds.seal(coalitions, self._roster.edges[peer])

    def holds(self, client: int, manifest_hash: bytes) -> bool:
        return client in self.held and self.upload(client).manifest_hash == manifest_hash

    def relay(self, upload: Upload, receipts_wanted: int) -> list[Receipt]:
        """Passes an upload on until enough peers have signed for it; `spread` does the rest."""
        receipts: list[Receipt] = []
        for peer in self._offered:
            if len(receipts) >= receipts_wanted:
                break
            receipts += self._relay_to(peer, upload)[:1]
        return receipts

    def spread(self) -> bool:
        """Keeps the receipts' promise: every peer gets every upload. True if any moved."""
        moved = False
        for peer, offered in self._offered.items():
            news = {c: self.upload(c).manifest_hash for c in self.held.keys() - offered}
            if not news:
                continue
            try:
                wanted = self._transport.send(peer, Offer(self.invitation.round, news))
            except Refusal:
                continue
            offered |= news.keys() - wanted
            for client in news.keys() & wanted:
                self._relay_to(peer, self.upload(client))
                moved |= client in offered
        return moved

    def complete(self, manifest_hashes: Mapping[int, bytes]) -> list[Holding]:
        """These recorded uploads, with what this edge lacks of them fetched from peers."""
        for client, manifest_hash in manifest_hashes.items():
            if not self.holds(client, manifest_hash):
                verified = self._fetch_upload(client, manifest_hash)
                self.held[client] = Holding(verified, self._fetch_seeds(verified))
        return [self.held[client] for client in manifest_hashes]

    def _holding(self, client: int) -> Holding:
        if client not in self.held:
            raise Refusal(f"this edge holds no upload of client {client}")
        return self.held[client]

    def _relay_to(self, peer: int, upload: Upload) -> list[Receipt]:
        try:
            receipts = self._transport.send(peer, Relay(upload))
        except Refusal as refusal:
            logger.info("edge %d did not take client %d: %s", peer, upload.client, refusal)
            return []
        self._offered[peer].add(upload.client)
        return receipts

    def _fetch_upload(self, client: int, manifest_hash: bytes) -> Verified:
        for peer in self._offered:
            try:
                upload = self._transport.send(peer, GetUpload(self.invitation.round, client))
                if (upload.client, upload.manifest_hash) == (client, manifest_hash):
                    return verify(self.invitation, upload, self._dimension)
            except Refusal as refusal:
                logger.info("edge %d did not give client %d: %s", peer, client, refusal)
        raise Refusal(f"no peer gave the recorded upload of client {client}")

    def _fetch_seeds(self, verified: Verified) -> Seeds:
        """Of t + e + 1 attesters, t + 1 are honest, so one of those is outside any coalition."""
        client = verified.upload.client
        found: dict[Coalition, bytes] = {}
        for peer in self._offered:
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
