"""Checks that a successor went on from where its predecessor really ended."""

from collections.abc import Iterator
from dataclasses import replace

from eth_abi.exceptions import DecodingError

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.deployed import NoContract
from fl_chain.chain.node import Node, address_from
from fl_chain.errors import Reverted
from fl_chain.explorer.history import History, Takeover
from fl_chain.explorer.ledger import ChainReader
from fl_chain.protocol.memory import NO_MEMORY
from fl_chain.protocol.parameters import VERSION_1


class SuccessionAudit:
    """Reads the predecessor from a live chain, and compares its end with the `takeover`.

    `memory` becomes the commitment to the rule's memory that was handed on. It stays None where the
    predecessor only passed on what it had itself taken over.
    """

    def __init__(self, history: History, takeover: Takeover, node: Node) -> None:
        self._roster, self._takeover = address_from(history.ledger.address_of("Roster")), takeover
        self._contract = FederationContract(node, address_from(takeover.predecessor))
        self._rule_code = node.code(address_from(history.rule_address))
        self.memory: bytes | None = None

    def mismatches(self) -> Iterator[str]:
        try:
            yield from self._ending()
            self.memory = self._handed_on()
        except (Reverted, NoContract, DecodingError):
            yield "it does not answer as a federation"

    def _ending(self) -> Iterator[str]:
        last, takeover = self._contract.status(), self._takeover
        if last.model_hash != takeover.model_hash:
            yield f"it ended on the model {last.model_hash.hex()}, not {takeover.model_hash.hex()}"
        if last.phase.running or (last.round, last.commits) != (takeover.round, takeover.commits):
            yield (
                f"it is at round {last.round} with {last.commits} models, and did not end after "
                f"round {takeover.round} with {takeover.commits}"
            )
        # Version 1 could name no successor.
        if self._contract.kind != VERSION_1 and self._contract.successor() != self._roster:
            yield "it did not retire for this federation's roster"

    def _handed_on(self) -> bytes | None:
        """Its edges can still reset its memory afterwards, so only the blocks until then count."""
        if not self._contract.kind.sealed or self._contract.rule_code != self._rule_code:
            return NO_MEMORY
        ledger = ChainReader(self._contract).read()
        before = [sent for sent in ledger.transactions if sent.block <= self._takeover.block]
        then = History(replace(ledger, transactions=before))
        memory = None if then.takeover else NO_MEMORY
        for past in then.periods:
            memory = past.memory_after(memory)
        return memory
