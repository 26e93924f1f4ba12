"""Runs a sealed federation's rule on this machine, so that its input never leaves it.

The RPC node may be someone else's, and a call to it would hand over the distances.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache

from eth_abi.exceptions import DecodingError

from fl_chain.chain.abi import Artifact
from fl_chain.chain.anvil import run_anvil
from fl_chain.chain.bytecode import outside_reads
from fl_chain.chain.node import Node, to_hex
from fl_chain.chain.releases import is_code_of
from fl_chain.chain.rule import RuleContract
from fl_chain.errors import ChainError, InputError, Refusal
from fl_chain.protocol.parameters import Address
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.verdict import Cohort, Verdict
from fl_chain.protocol.weighing import Judge

# Every edge's EVM starts from this same empty chain, so even code that looks around finds the same.
_EMPTY_CHAIN = ("--hardfork", "shanghai", "--timestamp", "1", "--chain-id", "1")


def private_judge(code: bytes, address: Address, federation: Address) -> Judge:
    """The twin where `code` is a shipped rule's, and otherwise that code in an EVM of its own.
    The rule is deployed at `address`, and `federation` counts as its caller."""
    if name := _shipped(code):
        return RULES[name]
    check_self_contained(code)
    return _Sandboxed(code, address, federation)


def check_self_contained(code: bytes) -> None:
    """Refuses a rule that would judge differently off the chain."""
    if reads := outside_reads(code):
        raise InputError(
            f"the rule's code looks at {' and '.join(reads)}, and in sealed rounds it runs at the "
            "edges, where it has none: make it pure, or set distances=public"
        )


@cache
def _shipped(code: bytes) -> str | None:
    return next((n for n, rule in RULES.items() if is_code_of(Artifact(rule.contract), code)), None)


@dataclass(frozen=True)
class _Sandboxed:
    """Starts a private Anvil for each question, which holds nothing but the rule's code."""

    code: bytes
    address: Address
    federation: Address

    @cache  # noqa: B019
    def min_clients(self, hostile: int) -> int:
        with self._running() as rule:
            return rule.min_clients(hostile)

    def judge(self, cohort: Cohort) -> Verdict:
        with self._running() as rule:
            return rule.judge(cohort)

    @contextmanager
    def _running(self) -> Iterator[RuleContract]:
        with run_anvil(*_EMPTY_CHAIN) as anvil, closing(Node(anvil.url)) as node:
            node.request("anvil_setCode", to_hex(self.address), to_hex(self.code))
            try:
                yield RuleContract(node, self.address, self.federation)
            except (ChainError, DecodingError) as error:
                # An edge then goes on to enforce the deadline. The error may quote sealed values.
                raise Refusal(f"the rule gave no verdict ({type(error).__name__})") from None
