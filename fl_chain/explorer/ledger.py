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
from fl_chain.chain.node import Node, address_from, from_hex, to_hex
from fl_chain.chain.roster import ModelSince
from fl_chain.chain.tallies import Standing
from fl_chain.errors import ChainError, InputError, Reverted
from fl_chain.protocol.parameters import BEFORE_TALLIES, Address

# A `ChainReader` reads this many blocks again, in case they were reorganised.
_UNSETTLED_BLOCKS = 64
_CONTRACTS = ("Federation", "Roster", "Watermarks", "Tallies")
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
        """Its first indexed argument: the round's number, or the tally's."""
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
class TalliesState:
    """What one tally leaves to the next: its number, the standing, and the edges that committed
    the last scores."""

    number: int
    standing: Standing
    judges: tuple[Address, ...]


NO_TALLIES = TalliesState(BEFORE_TALLIES, Standing(0, 0, 0, bytes(32), ()), ())


@dataclass(frozen=True)
class Ledger:
    """A federation's transactions, in order. `contracts` maps its contracts' addresses to their
    names. `node` is a live chain's RPC node, and None for a run folder. `inherited` is where a
    live successor's predecessor stood among the draws, and `tallies_start` where its tallies
    did. None of the successor's own events says either."""

    chain_id: int
    federation: str
    contracts: Mapping[str, str]
    transactions: list[Transaction]
    node: Node | None = None
    inherited: ModelSince | None = None
    tallies_start: TalliesState | None = None

    @classmethod
    def of_folder(cls, folder: Path) -> "Ledger":
        header, entries = read_archive(folder)
        federation = header["contract"].lower()
        for roster, served in _rosters_events(entries, "Serving"):
            if served["federation"] == federation:
                named = _rosters_events(entries, "ServingTallies")
                tallies = next((args["tallies"] for by, args in named if by == roster), None)
                contracts = _names(federation, roster, served["watermarks"], tallies)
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
        self._contract, self._node, roster = contract, contract.node, contract.registry
        self._fixed = [to_hex(a) for a in (contract.address, roster.address, roster.watermarks())]
        self._contracts: dict[str, str] = {}
        self._tallies_start: TalliesState | None = None
        self._next = self._first = roster.first_block()
        self._inherited = _inherited(contract)
        self._known: dict[tuple[str, str], Transaction] = {}

    def read(self) -> Ledger:
        """The ledger so far. A later call reads only new blocks, and the last few again."""
        head = int(self._node.request("eth_blockNumber"), 16)
        self._find_contracts()
        addresses = list(map(address_from, self._contracts))
        start = max(min(self._next, head) - _UNSETTLED_BLOCKS, self._first)
        known = {
            key: transaction
            for key, transaction in self._known.items()
            if transaction.block < start
        }
        for log in self._node.logs(addresses, [], start, head):
            if (key := (log["blockHash"], log["transactionHash"])) not in known:
                known[key] = self._known.get(key) or self._fetch(*key)
        self._known, self._next = known, head + 1
        node, earlier = self._node, (self._inherited, self._tallies_start)
        return Ledger(
            node.chain_id, self._fixed[0], self._contracts, list(known.values()), node, *earlier
        )

    def _find_contracts(self) -> None:
        """The roster may name its tallies at any time, and the reading then starts over."""
        contract = self._contract
        tallies = contract.registry.tallies() if contract.kind.version > 1 else None
        found = _names(*self._fixed, to_hex(tallies) if tallies else None)
        if found != self._contracts:
            self._tallies_start = _tallies_start(contract) if tallies else None
            self._contracts, self._known, self._next = found, {}, self._first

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


def _tallies_start(contract: FederationContract) -> TalliesState | None:
    """Asks the last predecessor that had tallies. It is retired, so they have not changed since."""
    try:
        for earlier in reversed(contract.lineage[:-1]):
            if tallies := earlier.tallies:
                status = tallies.status()
                return TalliesState(status.round, tallies.standing(status), tallies.judges(status))
    except (Reverted, NoContract, DecodingError):  # which the audit of the code reports
        return None
    return NO_TALLIES


def _rosters_events(
    entries: list[dict[str, Any]], name: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The address and the arguments of each such event, whichever roster emitted it."""
    topic = to_hex(artifact("Roster").topic(name))
    for log in (log for entry in entries for log in entry["logs"] if log["topics"][0] == topic):
        yield log["address"].lower(), _decode("Roster", log, "its deployment").args


def _names(*addresses: str | None) -> dict[str, str]:
    """An address that is given twice keeps its first name."""
    found: dict[str, str] = {}
    for address, name in zip(addresses, _CONTRACTS, strict=True):
        if address:
            found.setdefault(address.lower(), name)
    return found


def _decode(contract: str, log: Mapping[str, Any], transaction: str) -> Event:
    try:
        return artifact(contract).decode_log({**log, "transactionHash": transaction})
    except (DecodingError, ValueError, LookupError) as error:
        raise InputError(f"an event of {transaction} is malformed: {error}") from None
