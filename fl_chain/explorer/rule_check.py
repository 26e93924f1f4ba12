"""Runs a federation's rule for the audit: the code that it deployed, whoever wrote that."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from fl_chain.chain import development
from fl_chain.chain.abi import SHIPPED, Artifact
from fl_chain.chain.anvil import run_anvil
from fl_chain.chain.bytecode import outside_reads
from fl_chain.chain.node import Node, RpcError, address_from, to_hex
from fl_chain.chain.private_rule import private_judge
from fl_chain.chain.releases import is_released, runtime_codes
from fl_chain.chain.rule import RuleContract
from fl_chain.errors import ChainError
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import Signed
from fl_chain.protocol.parameters import VERSION_1
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.weighing import Judge


class RuleCheck:
    """Gives the judges that a round's verdict must agree with.

    One is the deployed code. Any code can call itself by a built-in rule's name, so code that does
    and is no release's must also agree with that rule's `twin`.
    """

    def __init__(self, history: History, node: Node) -> None:
        self._node, self._is_live = node, history.ledger.node is not None
        self._address = address_from(history.rule_address)
        self._federation = address_from(history.ledger.federation)
        self._is_sealed, self._code = history.kind.sealed, node.code(self._address)
        named = RULES.get(history.rule)
        is_known = named and is_released(named.contract, self._code)
        self.twin: Judge | None = None if is_known else named
        if named and self.twin and history.kind == VERSION_1:  # whose rules have no twins here
            code, *_ = runtime_codes(Artifact(named.contract, SHIPPED / "v1"))
            self.twin = private_judge(code, self._address, self._federation)

    def judges(self, block: int) -> dict[str, Judge]:
        """The judges of a verdict given in this block, under the names that a report uses."""
        deployed = self.private() if self._is_sealed else self._at_the_node(block)
        return {"the rule": deployed, **({"the rule's twin": self.twin} if self.twin else {})}

    def lacks_state(self, block: int) -> bool:
        """Whether the rule looks beyond its input, at a state that the RPC node has dropped."""
        return self._is_live and bool(outside_reads(self._code)) and not self._has_state(block)

    def private(self) -> Judge:
        """The deployed code, run on this machine: sealed distances must never go to an RPC node."""
        return private_judge(self._code, self._address, self._federation)

    def _at_the_node(self, block: int) -> Judge:
        then = block if self._is_live and self._has_state(block) else None
        return RuleContract(self._node, self._address, self._federation, then)

    def _has_state(self, block: int) -> bool:
        """Whether the RPC node still has this block's state. Most keep only recent state, which
        matters only to a rule that has storage."""
        try:
            self._node.request("eth_getCode", to_hex(self._address), hex(block))
        except RpcError:
            return False
        return True


@contextmanager
def rule_check(history: History) -> Iterator[RuleCheck]:
    """Yields a `RuleCheck` with a chain to run the rule on.

    A live rule's chain is its own. A run folder's is deployed again on a private Anvil, by the very
    transaction that the folder records. Raises `FlChainError` where that fails.
    """
    ledger = history.ledger
    if ledger.node:
        yield RuleCheck(history, ledger.node)
        return
    creation = ledger.creation_of(history.rule_address)
    if creation is None or creation.raw is None:
        raise ChainError("the run's chain does not hold the rule's deployment")
    nonce = Signed.decode(creation.raw).nonce
    with (
        run_anvil("--chain-id", str(ledger.chain_id), "--base-fee", "0") as anvil,
        closing(Node(anvil.url)) as node,
    ):
        development.fund(node, address_from(creation.sender))
        node.request("anvil_setNonce", creation.sender, hex(nonce))
        node.send_raw(creation.raw)
        yield RuleCheck(history, node)
