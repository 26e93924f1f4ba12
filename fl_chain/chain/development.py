"""What only a development chain, such as Anvil or Ganache, can do: give ether and skip time."""

from fl_chain.chain.node import Node, RpcError, to_hex
from fl_chain.errors import ChainError
from fl_chain.protocol.parameters import Address

_BALANCE = hex(10**27)


def fund(node: Node, account: Address) -> None:
    for method in ("anvil_setBalance", "evm_setAccountBalance"):
        try:
            node.request(method, to_hex(account), _BALANCE)
        except RpcError:
            continue
        return
    raise ChainError("this chain cannot fund a simulation's accounts: use Anvil or Ganache")


def mine(node: Node, blocks: int = 1) -> None:
    for _ in range(blocks):
        node.request("evm_mine")


def skip_time(node: Node, seconds: int) -> None:
    node.request("evm_increaseTime", hex(seconds))
    mine(node)
