"""Signs one upload for each round or tally, and sees that it reaches the edges."""

from collections.abc import Callable

from fl_chain.chain.aggregation import AggregationContract
from fl_chain.chain.state import Status
from fl_chain.errors import Refusal
from fl_chain.node.storage import Store
from fl_chain.node.transport import Submit, Transport
from fl_chain.protocol.identity import Identity, receipt_digest, signed_by
from fl_chain.protocol.messages import Receipt, Upload
from fl_chain.protocol.parameters import Seat, Seating
from fl_chain.protocol.upload import Invitation


class Uploader:
    """Uploads for one key. `upload` is the last that it signed, which `store` keeps across
    restarts."""

    def __init__(
        self,
        identity: Identity,
        contract: AggregationContract,
        transport: Transport,
        store: Store[Upload] | None = None,
    ) -> None:
        self.identity, self.contract, self.transport = identity, contract, transport
        self._store = store
        self.upload = next(map(store.get, reversed(store.list_keys())), None) if store else None

    def has_signed(self, number: int) -> bool:
        return self.upload is not None and self.upload.round >= number

    def resend(self, status: Status) -> Upload:
        """Delivers the last signed upload again. Refuses if a reorganisation has brought back an
        earlier round, for which the client must not sign a second one."""
        if self.upload is None or self.upload.round < status.round:
            raise Refusal(f"this client has signed no upload for round {status.round}")
        if self.upload.round > status.round:
            raise Refusal(f"a reorganisation brought round {status.round} back: it signs no second")
        self._deliver(status.seating, self.upload)
        return self.upload

    def sealing_keys(self, invitation: Invitation) -> list[bytes | None]:
        """The edges' keys for a round. Refuses while more than e are missing: it signs only one
        upload a round, which too few edges could then open."""
        seating = invitation.seating
        keys = self.contract.announced_keys.of_round(seating, invitation.round)
        if (missing := keys.count(None)) > seating.thresholds.faulty:
            raise Refusal(f"{missing} edges have no sealing key for round {invitation.round} yet")
        return keys

    def _submit(self, status: Status, deal: Callable[[Seat], Upload]) -> Upload:
        """Delivers the round's upload, which it deals and stores unless it has signed one."""
        seat = status.seating.seat_of(self.identity.address)
        if seat is None:
            raise Refusal(f"this client is not invited to {status.name}")
        if not self.has_signed(status.round):
            upload = deal(seat)
            if store := self._store:
                upload = store.put((status.round, "signed"), upload)
                for key in store.list_keys()[:-1]:
                    store.delete(key)
            self.upload = upload
        return self.resend(status)

    def _deliver(self, seating: Seating, upload: Upload) -> None:
        """Sends an upload to one edge after another, until it has e + 1 receipts. One of those is
        an honest edge's, which sees the upload through."""
        needed, link = seating.thresholds.faulty + 1, self.transport.among(seating)
        signed = receipt_digest(seating, upload.round, upload.seat, upload.manifest_hash)
        promised: set[int] = set()
        failures = []
        for edge in link.quickest_first(self._edges(seating)):
            try:
                receipts = link.send(edge, Submit(upload))
            except Refusal as refusal:
                failures.append(f"; edge {edge}: {refusal}")
                continue
            promised.update(r.edge for r in receipts if _is_genuine(seating, r, signed))
            if len(promised) >= needed:
                return
        raise Refusal(f"the upload got {len(promised)} of {needed} receipts{''.join(failures)}")

    def _edges(self, seating: Seating) -> list[int]:
        """The order in which to try the edges. It starts at the client's seat, to spread the
        load."""
        first, count = seating.seat_of(self.identity.address) or 0, len(seating.edges)
        return [(first + offset) % count for offset in range(count)]


def _is_genuine(seating: Seating, receipt: Receipt, signed: bytes) -> bool:
    if receipt.edge not in range(len(seating.edges)):
        return False
    return signed_by(seating.edges[receipt.edge].account, signed, receipt.signature)
