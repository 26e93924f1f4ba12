"""A federation's transactions, from a run folder or from a live chain. Decoded on demand."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from eth_abi.exceptions import DecodingError

from fl_chain.chain.abi import SHIPPED, Artifact, Event, rounds_artifact
from fl_chain.chain.archive import entry_of, read_archive
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.deployed import NoContract
from fl_chain.chain.node import Node, from_hex, to_hex
from fl_chain.chain.roster import ModelSince
from fl_chain.errors import ChainError, InputError, Reverted

# A `ChainReader` reads this many blocks again, in case they were reorganised.
_UNSETTLED_BLOCKS = 64
# The first fields of each kind of transaction.
_LEGACY = ("nonce", "gas_price", "gas", "to", "value", "data")
_EIP_1559 = ("chain_id", "nonce", "tip", "max_fee", "gas", "to", "value", "data")


@cache
def artifact(name: str) -> Artifact:
    """Decodes a contract of any release. "Federation" stands for the sealed kind too."""
    if name == "Federation":
        return rounds_artifact()
    return Artifact(name, also=Artifact(name, SHIPPED / "v1") if name == "Watermarks" else None)


@dataclass(eq=False)
class Log:
    """One event of a transaction, decoded on demand. `contract` names the contract that emitted
    it."""

    transaction: "Transaction"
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
        return _decode(self.contract, self.fields, self.transaction.hash)

    @property
    def args(self) -> dict[str, Any]:
        return self.event.args


class Transaction:
    """One mined transaction, with its events. Addresses are in lower case, and `contracts` maps
    those of the federation's contracts to their names."""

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
        raw = self.raw
        return from_hex(self._entry["input"]) if raw is None else Signed.decode(raw).calldata

    @property
    def function(self) -> str:
        if self.creates:
            return "deployment"
        return (self.contract and artifact(self.contract).name_of(self.calldata)) or "other call"

    @cached_property
    def arguments(self) -> dict[str, Any] | None:
        """The call's arguments by name. None unless it calls a federation's contract directly."""
        if self.creates or self.contract is None:
            return None
        try:
            return artifact(self.contract).decode_call(self.calldata)[1]
        except (DecodingError, ValueError, LookupError):
            return None


@dataclass(frozen=True)
class Signed:
    """What a signed transaction says. `to` is "0x" where it creates a contract."""

    nonce: int
    to: str
    calldata: bytes

    @classmethod
    def decode(cls, raw: bytes) -> "Signed":
        """Reads a legacy or an EIP-1559 transaction."""
        import rlp

        try:
            names, encoded = (_LEGACY, raw) if raw[0] >= 0xC0 else (_EIP_1559, raw[1:])
            fields = dict(zip(names, rlp.decode(encoded), strict=False))
            return cls(int.from_bytes(fields["nonce"]), to_hex(fields["to"]), bytes(fields["data"]))
        except (rlp.RLPException, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"a transaction is malformed: {error!r}") from None


@dataclass(frozen=True)
class Ledger:
    """A federation's transactions, in order. `contracts` maps its contracts' addresses to their
    names. `node` is a live chain's RPC node, and None for a run folder. `inherited` is where a
    live successor's predecessor stood among the draws, which none of its own events says."""

    chain_id: int
    federation: str
    contracts: Mapping[str, str]
    transactions: list[Transaction]
    node: Node | None = None
    inherited: ModelSince | None = None

    @classmethod
    def of_folder(cls, folder: Path) -> "Ledger":
        header, entries = read_archive(folder)
        federation = header["contract"].lower()
        serving = to_hex(artifact("Roster").topic("Serving"))
        for log in (log for entry in entries for log in entry["logs"]):
            if log["topics"][0] != serving:
                continue
            served = _decode("Roster", log, "its deployment").args
            if served["federation"] == federation:
                contracts = _names(federation, log["address"], served["watermarks"])
                transactions = [Transaction(entry, contracts) for entry in entries]
                return cls(header["chain_id"], federation, contracts, transactions)
        raise InputError(f"the chain in {folder} has no deployment of {federation}")

    def address_of(self, contract: str) -> str:
        return next(address for address, name in self.contracts.items() if name == contract)

    def creation_of(self, address: str) -> Transaction | None:
        """The transaction that deployed a contract, if it is among these."""
        return next((t for t in self.transactions if t.creates and t.target == address), None)

    def code_of(self, address: str) -> bytes:
        """A contract's code; for a run folder, with the constructor that deployed it."""
        if self.node:
            return from_hex(self.node.request("eth_getCode", address, "latest"))
        creation = self.creation_of(address)
        return creation.calldata if creation else b""

    def logs(self) -> Iterator[Log]:
        return (log for transaction in self.transactions for log in transaction.logs)


class ChainReader:
    """Reads from a live chain the transactions that made the federation's events, and no others."""

    def __init__(self, contract: FederationContract) -> None:
        self._node, roster = contract.node, contract.registry
        self._addresses = [contract.address, roster.address, roster.watermarks()]
        self._contracts = _names(*map(to_hex, self._addresses))
        self._next = self._first = roster.first_block()
        self._inherited = _inherited(contract)
        self._known: dict[tuple[str, str], Transaction] = {}

    def read(self) -> Ledger:
        """The ledger so far. A later call reads only new blocks, and the last few again."""
        head = int(self._node.request("eth_blockNumber"), 16)
        start = max(min(self._next, head) - _UNSETTLED_BLOCKS, self._first)
        known = {
            key: transaction
            for key, transaction in self._known.items()
            if transaction.block < start
        }
        for log in self._node.logs(self._addresses, [], start, head):
            if (key := (log["blockHash"], log["transactionHash"])) not in known:
                known[key] = self._known.get(key) or self._fetch(*key)
        self._known, self._next = known, head + 1
        federation = to_hex(self._addresses[0])
        transactions, node = list(known.values()), self._node
        return Ledger(
            node.chain_id, federation, self._contracts, transactions, node, self._inherited
        )

    def _fetch(self, block_hash: str, hash_: str) -> Transaction:
        receipt = self._node.request("eth_getTransactionReceipt", hash_)
        transaction = self._node.request("eth_getTransactionByHash", hash_)
        if not receipt or not transaction or receipt["blockHash"] != block_hash:
            raise ChainError(f"the node has lost the transaction {hash_}: try again")
        entry = entry_of(self._node, receipt) | {"input": transaction["input"]}
        return Transaction(entry, self._contracts)


def _inherited(contract: FederationContract) -> ModelSince | None:
    """A retired roster seats no more rounds, so it still says what it told its successor."""
    node = contract.node
    if contract.kind.version == 1 or (earlier := contract.registry.predecessor()) is None:
        return None
    try:
        return FederationContract(node, earlier).registry.model_since()
    except (Reverted, NoContract, DecodingError):  # version 1, or no federation at all
        return None


def _names(*addresses: str) -> dict[str, str]:
    return dict(zip(map(str.lower, addresses), ("Federation", "Roster", "Watermarks"), strict=True))


def _decode(contract: str, log: Mapping[str, Any], transaction: str) -> Event:
    try:
        return artifact(contract).decode_log({**log, "transactionHash": transaction})
    except (DecodingError, ValueError, LookupError) as error:
        raise InputError(f"an event of {transaction} is malformed: {error}") from None
