"""Calls and transactions of any one contract, with the reason for a refusal."""

from typing import Any

from fl_chain.chain.abi import Artifact
from fl_chain.chain.node import Node, RpcError, Transaction, from_hex, to_hex
from fl_chain.errors import ChainError, Reverted
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Address


class NoContract(ChainError):
    """The chain has no contract at the address, or had none yet at the block that was asked for."""


class Deployed:
    """The base of each contract's bindings. Reading needs no key, a transaction takes the identity
    that sends it, and a revert raises `Reverted` with its decoded reason."""

    def __init__(self, node: Node, address: Address, artifact: Artifact) -> None:
        self.node, self.address, self.artifact = node, address, artifact

    def _call(
        self, function: str, *args: object, block: int | None = None, caller: Address | None = None
    ) -> Any:
        data = self.artifact.encode_call(function, *args)
        call = {"to": to_hex(self.address), "data": to_hex(data)}
        call |= {"from": to_hex(caller)} if caller else {}
        try:
            result = self.node.request("eth_call", call, "latest" if block is None else hex(block))
        except RpcError as error:
            if not error.reverted:
                raise
            reason = self.artifact.describe_revert(error.data)
            raise Reverted(f"the contract refused {function}: {reason}") from None
        if result == "0x":
            raise NoContract(f"there is no contract at {to_hex(self.address)} on this chain")
        return self.artifact.decode_result(function, from_hex(result))

    def _transact(self, sender: Identity, function: str, *args: object) -> None:
        data = self.artifact.encode_call(function, *args)
        _send(self.node, self.artifact, sender, self.address, data, function)


def create(node: Node, sender: Identity, artifact: Artifact, *args: object) -> Address:
    """Deploys a contract with these constructor arguments, and returns its address."""
    data = artifact.encode_deployment(*args)
    receipt = _send(node, artifact, sender, None, data, "its deployment").receipt
    return Address(from_hex(receipt["contractAddress"]))


def _send(
    node: Node, artifact: Artifact, sender: Identity, to: Address | None, data: bytes, what: str
) -> Transaction:
    try:
        if (transaction := node.send(sender, to, data)).succeeded:
            return transaction
        # A receipt holds no reason, so repeat the call.
        call = {"from": to_hex(sender.address), "data": to_hex(data), "gas": hex(node.gas_limit)}
        node.request("eth_call", call | ({"to": to_hex(to)} if to else {}), "latest")
        reason = "the state has changed since"
    except RpcError as error:
        if not error.reverted:
            raise
        reason = artifact.describe_revert(error.data)
    raise Reverted(f"the contract refused {what}: {reason}")
