"""Says which block of a chain is final, so that no party acts on one that may yet be replaced."""

from dataclasses import dataclass
from typing import Any, Literal

from fl_chain.chain.node import Node, RpcError
from fl_chain.errors import ChainError

# A count of blocks, or the name of the block that the chain itself takes to be final.
Confirmations = int | Literal["finalized"]

# Under IBFT and QBFT, every header has this in place of a mix hash.
_BFT_MIX_HASH = "0x" + b"ctical byzantine fault tolerance".hex()
# Besu's and Erigon's "unknown block", and the "invalid params" of a node older than the tag.
_NO_BLOCK_CODES = (-39001, -32602)
# geth has one code for all its errors, and providers use it for outages, so only the words tell.
_NO_BLOCK_WORDS = ("finalized block not found", "not supported on pre-merge network")

_Header = dict[str, Any]


@dataclass(frozen=True)
class Finality:
    """When a party takes a block to be final: once `confirmations` blocks follow it, or once the
    chain has finalized it."""

    confirmations: Confirmations

    def __str__(self) -> str:
        if self.confirmations == "finalized":
            return "once the chain has finalized it"
        return f"at a depth of {self.confirmations}" if self.confirmations else "at once"

    @property
    def is_immediate(self) -> bool:
        return self.confirmations == 0

    def last_block(self, node: Node, head: int) -> int:
        """The number of the last final block, up to `head`."""
        if self.confirmations != "finalized":
            return max(head - self.confirmations, 0)
        if (header := _finalized(node)) is None:
            raise _not_finalizing()
        return min(int(header["number"], 16), head)

    def lag_seconds(self, node: Node) -> int:
        """How much older the last final block is than the latest one."""
        latest = _header(node, "latest")
        head = int(latest["number"], 16)
        # The time stamp of a genesis block is whatever its author wrote.
        final = min(max(self.last_block(node, head), 1), head)
        return int(latest["timestamp"], 16) - int(_header(node, hex(final))["timestamp"], 16)


def is_bft(node: Node) -> bool:
    """Whether the chain's validators agree on each block before it is added, so that it is final
    at once."""
    return bool(_header(node, "latest").get("mixHash") == _BFT_MIX_HASH)


def has_finalized_block(node: Node) -> bool:
    """Whether the chain has a `finalized` block. Raises `ChainError` if the node cannot tell now,
    as in an outage or under a rate limit."""
    if _finalized(node) is not None:
        return True
    # Proof of stake has no difficulty. Its nodes lack the block until they hear from the consensus.
    if _header(node, "latest").get("difficulty") == "0x0":
        raise _not_finalizing()
    return False


def _finalized(node: Node) -> _Header | None:
    try:
        header: _Header | None = node.request("eth_getBlockByNumber", "finalized", False)
    except RpcError as error:
        if error.code in _NO_BLOCK_CODES or any(words in str(error) for words in _NO_BLOCK_WORDS):
            return None
        raise
    return header


def _header(node: Node, block: str) -> _Header:
    if (header := node.request("eth_getBlockByNumber", block, False)) is None:
        raise ChainError(f"the RPC node lacks the block {block}: is it still syncing?")
    return dict(header)


def _not_finalizing() -> ChainError:
    return ChainError(
        "the RPC node knows no finalized block: see that it is synced and that its consensus "
        "client runs, or set `confirmations` to the depth at which the chain is final"
    )
