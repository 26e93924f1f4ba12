"""Typed bindings of `Federation.sol`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.node import Node, RpcError, from_hex, to_hex
from fl_chain.chain.state import RoundLog, Standing, Status, bitmap
from fl_chain.errors import ChainError, Reverted
from fl_chain.protocol.encoding import DEFAULT_MAX_NORM
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.messages import Upload
from fl_chain.protocol.parameters import Address, Deadlines, EdgeKeys, Roster, Thresholds


@dataclass(frozen=True)
class Agreement:
    """One chunk of 2t + 1 edges' posts, and e more edges whose posts agree with them."""

    chunk: int
    edges: Sequence[int]
    shares: Sequence[bytes]
    witnesses: Sequence[int]

    def encode(self) -> tuple[object, ...]:
        return self.chunk, self.edges, self.shares, self.witnesses


def _create(node: Node, sender: Identity, artifact: Artifact, *args: object) -> Address:
    data = artifact.encode_deployment(*args)
    transaction = node.send(sender, None, data)
    if not transaction.succeeded:
        raise Reverted(f"deployment failed: {_why(node, artifact, sender, None, data)}")
    return Address(from_hex(transaction.receipt["contractAddress"]))


def _why(node: Node, artifact: Artifact, sender: Identity, to: Address | None, data: bytes) -> str:
    """A receipt holds no reason, so repeat the call."""
    call = {"from": to_hex(sender.address), "data": to_hex(data), "gas": hex(node.gas_limit)}
    try:
        node.request("eth_call", call | ({"to": to_hex(to)} if to else {}), "latest")
    except RpcError as error:
        return artifact.describe_revert(
            from_hex(error.data) if isinstance(error.data, str) else b""
        )
    return "the state has changed since"


class FederationContract:
    """Anyone reads; a transaction takes the identity that sends it."""

    def __init__(self, node: Node, address: Address, artifacts: Path = SHIPPED) -> None:
        self.node, self.address = node, address
        self.artifact = Artifact("Federation", artifacts)

    @classmethod
    def deploy(
        cls,
        node: Node,
        owner: Identity,
        *,
        thresholds: Thresholds,
        edges: Sequence[EdgeKeys],
        clients: Sequence[tuple[Address, int]],
        rule: str,
        deadlines: Deadlines,
        max_norm: int = DEFAULT_MAX_NORM,
        artifacts: Path = SHIPPED,
    ) -> "FederationContract":
        """`rule` names a compiled `IRule`; `clients` pairs each account with its size."""
        terms = (
            *(thresholds.colluding, thresholds.faulty, thresholds.hostile),
            *(deadlines.upload, deadlines.relay, deadlines.resolve),
            max_norm,
            _create(node, owner, Artifact(rule, artifacts)),
        )
        keys = [(edge.account, edge.sealing_key) for edge in edges]
        address = _create(node, owner, Artifact("Federation", artifacts), terms, keys, clients)
        return cls(node, address, artifacts)

    @cached_property
    def roster(self) -> Roster:
        terms, edges, clients = self._call("roster")
        colluding, faulty, hostile, upload, relay, resolve, max_norm, _ = terms
        return Roster(
            self.node.chain_id,
            self.address,
            Thresholds(len(clients), hostile, len(edges), colluding, faulty),
            Deadlines(upload, relay, resolve),
            max_norm,
            tuple(EdgeKeys(Address(from_hex(account)), key) for account, key in edges),
            tuple(Address(from_hex(account)) for account, *_ in clients),
        )

    @cached_property
    def chunk_bytes(self) -> int:
        return int(self._call("CHUNK_BYTES")[0])

    def standings(self) -> list[Standing]:
        """Each client's record."""
        return [Standing(*record) for _, _, *record in self._call("roster")[2]]

    def status(self, block: int | None = None) -> Status:
        return Status.decode(self._call("status", block=block)[0])

    def log(self, status: Status, *events: str) -> RoundLog:
        """The named events, or all, of the round that `status` describes, up to its block."""
        return self._log(status.round, status.opened_block, hex(status.block), events)

    def round_log(self, number: int) -> RoundLog:
        """All events of any round so far."""
        _, _, opened_block, *_ = self._call("getRound", number)[0]
        return self._log(number, opened_block, "latest", ())

    def publish_model(self, owner: Identity, model_hash: bytes) -> None:
        self._transact(owner, "publishModel", model_hash)

    def open_round(self, sender: Identity) -> None:
        self._transact(sender, "openRound")

    def record(self, sender: Identity, number: int, uploads: Sequence[Upload]) -> None:
        batch = [
            (u.client, u.norm, u.manifest_hash, u.signature[:32], u.signature[32:]) for u in uploads
        ]
        self._transact(sender, "record", number, batch)

    def attest(self, edge: Identity, status: Status, clients: Sequence[int]) -> None:
        self._transact(edge, "attest", status.round, status.records, bitmap(clients))

    def post(self, edge: Identity, status: Status, shares: bytes) -> None:
        self._transact(edge, "post", status.round, status.seal, shares)

    def resolve(self, sender: Identity, number: int, agreement: Agreement) -> None:
        self._transact(sender, "resolve", number, agreement.encode())

    def challenge(self, sender: Identity, number: int, agreement: Agreement, edge: int) -> None:
        self._transact(sender, "challenge", number, agreement.encode(), edge)

    def filter(self, sender: Identity, number: int, measurements: bytes, state: bytes) -> None:
        self._transact(sender, "filter", number, measurements, state)

    def vote(self, edge: Identity, status: Status, model_hash: bytes) -> None:
        self._transact(edge, "vote", status.round, status.weights_hash, model_hash)

    def report_stale_opening(self, edge: Identity, number: int, weights_hash: bytes) -> None:
        self._transact(edge, "reportStaleOpening", number, weights_hash)

    def advance(self, sender: Identity, number: int) -> None:
        self._transact(sender, "advance", number)

    def _call(self, function: str, *args: object, block: int | None = None) -> tuple[Any, ...]:
        data = self.artifact.encode_call(function, *args)
        call = {"to": to_hex(self.address), "data": to_hex(data)}
        result = self.node.request("eth_call", call, "latest" if block is None else hex(block))
        if result == "0x":
            raise ChainError(f"there is no contract at {to_hex(self.address)} on this chain")
        return self.artifact.decode_result(function, from_hex(result))

    def _transact(self, sender: Identity, function: str, *args: object) -> None:
        data = self.artifact.encode_call(function, *args)
        if not self.node.send(sender, self.address, data).succeeded:
            reason = _why(self.node, self.artifact, sender, self.address, data)
            raise Reverted(f"the contract refused {function}: {reason}")

    def _log(self, number: int, first: int, last: str, events: Sequence[str]) -> RoundLog:
        names = [to_hex(self.artifact.topic(event)) for event in events] or None
        query = {
            "address": to_hex(self.address),
            "fromBlock": hex(first),
            "toBlock": last,
            "topics": [names, to_hex(number.to_bytes(32, "big"))],
        }
        return RoundLog(map(self.artifact.decode_log, self.node.request("eth_getLogs", query)))
