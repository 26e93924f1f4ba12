"""A federation's transactions, from a run folder or from a live chain. Decoded on demand."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from eth_abi.exceptions import DecodingError

from fl_chain.chain.abi import Artifact, Event
from fl_chain.chain.archive import entry_of, read_archive
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.node import from_hex, to_hex
from fl_chain.errors import ChainError, InputError

# A follower reads this many blocks again, in case they were reorganised.
_UNSETTLED_BLOCKS = 64


@cache
def artifact(name: str) -> Artifact:
    return Artifact(name)


@dataclass(eq=False)
class Log:
    """`contract` is the name of the one that emitted it."""

    record: "Record"
    contract: str
    fields: Mapping[str, Any]

    @cached_property
    def name(self) -> str:
        return artifact(self.contract).name_of(from_hex(self.fields["topics"][0])) or "unknown"

    @property
    def subject(self) -> int:
        """Its first indexed argument: for `Federation`, the round."""
        return int(self.fields["topics"][1], 16)

    @cached_property
    def event(self) -> Event:
        try:
            log = {**self.fields, "transactionHash": self.record.hash}
            return artifact(self.contract).decode_log(log)
        except (DecodingError, ValueError, LookupError) as error:
            raise InputError(f"an event of {self.record.hash} is malformed: {error}") from None

    @property
    def args(self) -> dict[str, Any]:
        return self.event.args


class Record:
    """One transaction. Addresses are in lower case, and `contracts` names the federation's."""

    def __init__(self, entry: Mapping[str, Any], contracts: Mapping[str, str]) -> None:
        self._entry = entry
        self.hash: str = entry["hash"]
        self.sender: str = entry["from"].lower()
        self.target: str = (entry["to"] or entry["created"] or "").lower()
        self.block: int = entry["block"]
        self.timestamp: int = entry["timestamp"]
        self.gas: int = entry["gas"]
        self.succeeded: bool = entry["succeeded"]
        self.creates = entry["to"] is None
        self.contract = contracts.get(self.target)
        own = (log for log in entry["logs"] if log["address"].lower() in contracts)
        self.logs = [Log(self, contracts[log["address"].lower()], log) for log in own]

    @property
    def raw(self) -> bytes | None:
        """The signed bytes, which only a run folder has."""
        return from_hex(self._entry["raw"]) if "raw" in self._entry else None

    @cached_property
    def calldata(self) -> bytes:
        return from_hex(self._entry["input"]) if self.raw is None else unpack_signed(self.raw)[1]

    @property
    def function(self) -> str:
        if self.creates:
            return "deployment"
        return (self.contract and artifact(self.contract).name_of(self.calldata)) or "other call"

    @cached_property
    def arguments(self) -> dict[str, Any] | None:
        """None unless it calls one of the federation's contracts directly."""
        if self.creates or self.contract is None:
            return None
        try:
            return artifact(self.contract).decode_call(self.calldata)[1]
        except (DecodingError, ValueError, LookupError):
            return None


def unpack_signed(raw: bytes) -> tuple[str, bytes]:
    """A legacy or an EIP-1559 transaction's recipient and calldata."""
    import rlp

    try:
        to, _, data = rlp.decode(raw)[3:6] if raw[0] >= 0xC0 else rlp.decode(raw[1:])[5:8]
        return to_hex(to), bytes(data)
    except (rlp.RLPException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"a transaction is malformed: {error}") from None


@dataclass(frozen=True)
class Ledger:
    chain_id: int
    federation: str
    contracts: Mapping[str, str]
    records: list[Record]

    @classmethod
    def of_folder(cls, folder: Path) -> "Ledger":
        header, entries = read_archive(folder)
        federation = header["contract"].lower()
        serving = to_hex(artifact("Roster").topic("Serving"))
        for log in (log for entry in entries for log in entry["logs"]):
            if log["topics"][0] == serving and log["data"][26:66] == federation[2:]:
                contracts = _names(federation, log["address"], "0x" + log["data"][-40:])
                records = [Record(entry, contracts) for entry in entries]
                return cls(header["chain_id"], federation, contracts, records)
        raise InputError(f"the chain in {folder} has no deployment of {federation}")

    def logs(self) -> Iterator[Log]:
        return (log for record in self.records for log in record.logs)


class Follower:
    """Reads the transactions that made the federation's events, and no others."""

    def __init__(self, contract: FederationContract) -> None:
        self._node, registry = contract.node, contract.registry
        self._addresses = [contract.address, registry.address, registry.watermarks()]
        self._contracts = _names(*map(to_hex, self._addresses))
        self._next = self._first = registry.first_block()
        self._known: dict[tuple[str, str], Record] = {}

    def read(self) -> Ledger:
        head = int(self._node.request("eth_blockNumber"), 16)
        start = max(min(self._next, head) - _UNSETTLED_BLOCKS, self._first)
        known = {key: record for key, record in self._known.items() if record.block < start}
        for log in self._node.logs(self._addresses, [], start, head):
            if (key := (log["blockHash"], log["transactionHash"])) not in known:
                known[key] = self._known.get(key) or self._fetch(*key)
        self._known, self._next = known, head + 1
        federation = to_hex(self._addresses[0])
        return Ledger(self._node.chain_id, federation, self._contracts, list(known.values()))

    def _fetch(self, block_hash: str, hash_: str) -> Record:
        receipt = self._node.request("eth_getTransactionReceipt", hash_)
        transaction = self._node.request("eth_getTransactionByHash", hash_)
        if not receipt or not transaction or receipt["blockHash"] != block_hash:
            raise ChainError(f"the node has lost the transaction {hash_}: try again")
        entry = entry_of(self._node, receipt) | {"input": transaction["input"]}
        return Record(entry, self._contracts)


def _names(*addresses: str) -> dict[str, str]:
    return dict(zip(map(str.lower, addresses), ("Federation", "Roster", "Watermarks"), strict=True))
