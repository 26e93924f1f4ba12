"""Parties that really misbehave. `turn` makes a member of a federation into one."""

from dataclasses import replace

import numpy as np

from fl_chain.chain.development import fund
from fl_chain.errors import Refusal
from fl_chain.node import transport as requests
from fl_chain.node.client import Client
from fl_chain.node.edge import Edge
from fl_chain.node.handler import RequestHandler
from fl_chain.protocol.encoding import encode
from fl_chain.protocol.identity import manifest_digest
from fl_chain.protocol.messages import Manifest, Receipt
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.shares import measure
from fl_chain.protocol.upload import deal
from fl_chain.sharing.field import embed
from tests.plain import P


def turn(party, kind, **attributes):
    """An edge's handler turns with it, into the kind's `Handler`."""
    party.__class__ = kind
    vars(party).update(attributes)
    if isinstance(party, Edge):
        party.handler.__class__ = getattr(kind, "Handler", RequestHandler)
        vars(party.handler).update(attributes)
    return party


class DeadEdge(Edge):
    def step(self):
        return False

    class Handler(RequestHandler):
        def handle(self, caller, request):
            raise Refusal("connection refused")


class LyingEdge(Edge):
    """Shifts one distance share, its share of the sum, and every model, upload and box that it
    hands out; and is the first to vote, for a model of its own."""

    def _post(self, status):
        if self.state.index in status.posted:
            return False
        shares = measure(self.state.index, self._cohort(status), status.seal)
        shares.squared_distances[-1, 0] = (int(shares.squared_distances[-1, 0]) + 2**40) % P
        self.contract.post(self.identity, status, shares.pack())
        return True

    def _open(self, status):
        opened = super()._open(status)
        if opened and self.state.index not in status.voted:
            self.contract.vote(self.identity, status, b"\x66" * 32)
        return opened

    class Handler(RequestHandler):
        def handle(self, caller, request):
            answer = super().handle(caller, request)
            if isinstance(request, requests.GetUpload):
                return replace(answer, masked_vector=bytes(answer.masked_vector[:])[::-1])
            if isinstance(request, requests.GetModel | requests.GetSeeds | requests.GetShareOfSum):
                answer = bytes(answer[:])
                return answer[:-8] + bytes([answer[-8] ^ 1]) + answer[-7:]
            return answer


class CensoringEdge(Edge):
    """Signs for its victim's upload, forges its peers' receipts, and drops the upload. It records
    everyone else at once, and attests without the victim."""

    class Handler(RequestHandler):
        def handle(self, caller, request):
            if isinstance(request, requests.Submit | requests.Relay):
                upload = request.upload
                if upload.seat == self.victim:
                    own = self.state.inbox_of(upload.round).receipt(upload)
                    return [own, own, *(Receipt(edge, own.signature) for edge in range(-1, 7))]
            return super().handle(caller, request)

    def _record(self, status):
        return super()._record(replace(status, now=2**40))

    def _attest(self, status):
        return super()._attest(replace(status, now=2**40))


def resign(client, upload, **changes):
    """The upload with these changes, properly signed by `client`."""
    seating = client.contract.status().seating
    upload = replace(upload, seat=seating.seat_of(client.identity.address), **changes)
    signed = manifest_digest(seating, upload.round, upload.seat, upload.norm, upload.manifest_hash)
    return replace(upload, signature=client.identity.sign(signed))


class Cheat(Client):
    """Deals any `direction` and `norm`, passes the upload through `tamper`, records it with its
    own transaction, and pushes it at every edge in `targets`. Keeps what they said."""

    direction = norm = targets = None

    def tamper(self, upload, seeds):
        return upload

    def deal(self, invitation, index, update, now):
        encoded = encode(update)
        context = invitation.seating.context(invitation.round, index)
        seeds = Seeds.draw(context, invitation.seating.thresholds.coalitions)
        upload = deal(
            invitation,
            index,
            self.identity,
            norm=encoded.norm if self.norm is None else self.norm,
            direction=embed(
                encoded.direction if self.direction is None else np.array(self.direction)
            ),
            seeds=seeds,
            timestamp=now,
        )
        return self.tamper(upload, seeds)

    def resend(self, status):
        """Even an upload of another round, which an honest client would keep back."""
        self._deliver(status.seating, self.upload)
        return self.upload

    def _deliver(self, seating, upload):
        fund(self.contract.node, self.identity.address)
        self.contract.record(self.identity, upload.round, [upload])
        self.refusals = {}
        for edge in self.targets or range(len(seating.edges)):
            try:
                self.transport.send(edge, requests.Submit(upload))
            except Refusal as refusal:
                self.refusals[edge] = str(refusal)


def with_manifest(client, upload, **changes):
    manifest = Manifest.decode(upload.manifest, client.contract.status().seating.thresholds)
    return resign(client, upload, manifest=replace(manifest, **changes).encode())


class WrongSeeds(Cheat):
    """Seals other seeds than the committed ones to the edges in `deceived`."""

    deceived: list

    def tamper(self, upload, seeds):
        seating = self.contract.status().seating
        thresholds = seating.thresholds
        others = Seeds.draw(seeds.context, thresholds.coalitions)
        boxes = tuple(
            (others if edge in self.deceived else seeds).seal(
                thresholds.coalitions_without(edge), keys
            )
            for edge, keys in enumerate(seating.edges)
        )
        return with_manifest(self, upload, boxes=boxes)
