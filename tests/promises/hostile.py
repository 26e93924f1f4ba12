"""Parties that really misbehave. `turn` makes a member of a federation into one."""

from dataclasses import replace

import numpy as np

from fl_chain.chain.development import fund
from fl_chain.errors import Refusal
from fl_chain.node import memories, viewing_keys
from fl_chain.node import transport as requests
from fl_chain.node.client import Client
from fl_chain.node.edge import Edge
from fl_chain.node.handler import RequestHandler
from fl_chain.protocol import codec
from fl_chain.protocol.boxes import seal
from fl_chain.protocol.encoding import encode
from fl_chain.protocol.identity import manifest_digest
from fl_chain.protocol.memory import Memory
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
    hands out; and is the first to vote, for a model of its own. In sealed rounds it votes out of
    turn for a verdict of its own, and hands out well-boxed but wrong memories and viewing keys."""

    def _post(self, status):
        if self.state.index in status.posted:
            return False
        course = self.state.trajectory.course if status.seating.kind.has_course else None
        shares = measure(self.state.index, self._cohort(status), status.seal, course)
        shares.squared_distances[-1, 0] = (int(shares.squared_distances[-1, 0]) + 2**40) % P
        self.contract.post(self.identity, status, shares.pack())
        return True

    def _judge(self, status):
        if self.state.index in self.contract.sealed_status(status).judged:
            return False
        judged = self.sealed_judge.judge(status)
        ballot = self.falsify(judged.verdict)
        self.contract.vote_verdict(self.identity, status, judged.memory_hash, judged.inputs, ballot)
        return True

    def falsify(self, verdict):
        accepted = [seat for seat in verdict.key.cohort if seat not in verdict.weighing.rejected]
        return replace(verdict.ballot, flagged=accepted[:1], weights_hash=b"\x66" * 32)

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
            if isinstance(request, requests.GetMemory):
                wrong = codec.dumps(Memory(b"\x66" * 32, {0: 0x66}))
                return seal(wrong, request.reply_key, memories._purpose(request.commitment))
            if isinstance(request, requests.GetViewingKey):
                key = self.state.viewing_keys.find(request.round, request.seal).key
                seat, view = min(key.clients.items())
                key = replace(key, clients={**key.clients, seat: replace(view, norm=view.norm + 1)})
                purpose = viewing_keys._purpose(request.seal)
                return seal(codec.dumps(key), request.reply_key, purpose)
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
        seeds = Seeds.draw(context, invitation.seating.coalitions)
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
            sealing_keys=self.sealing_keys(invitation),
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
    manifest = Manifest.decode(upload.manifest, client.contract.status().seating)
    return resign(client, upload, manifest=replace(manifest, **changes).encode())


class WrongSeeds(Cheat):
    """Seals other seeds than the committed ones to the edges in `deceived`: those of the coalitions
    in `wrong`, or else all."""

    deceived: list
    wrong = None

    def tamper(self, upload, seeds):
        status = self.contract.status()
        seating = status.seating
        drawn = Seeds.draw(seeds.context, self.wrong or seating.coalitions)
        others = Seeds(seeds.context, seeds.by_coalition | drawn.by_coalition)
        boxes = tuple(
            (others if edge in self.deceived else seeds).seal(seating.coalitions_without(edge), key)
            for edge, key in enumerate(self.sealing_keys(status.invitation))
        )
        return with_manifest(self, upload, boxes=boxes)
