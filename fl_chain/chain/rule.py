"""Finds a rule's contract, and runs a deployed one."""

from pathlib import Path

from fl_chain.chain.abi import Artifact
from fl_chain.chain.deployed import Deployed
from fl_chain.chain.node import Node
from fl_chain.errors import ChainError, InputError
from fl_chain.protocol.parameters import Address
from fl_chain.protocol.rules import DEFAULT_RULE, RULES
from fl_chain.protocol.verdict import Cohort, Verdict

_MOST_PAUSES = 1000


def rule_contract(rule: str, artifacts: Path) -> str:
    """The name of a built-in rule's contract, or of the user's own among `artifacts`."""
    if rule in RULES:
        return RULES[rule].contract
    if (artifacts / f"{rule}.json").is_file() and Artifact(rule, artifacts).has("judge"):
        return rule
    raise InputError(f"unknown rule {rule!r}: choose {', '.join(RULES)}")


class RuleContract(Deployed):
    """Any deployed `IRule`. It is a `Judge` too, so it can stand wherever a twin does.

    It judges as if called by `caller`, in the state of `block`; by default, the latest.
    """

    def __init__(
        self, node: Node, address: Address, caller: Address | None = None, block: int | None = None
    ) -> None:
        # Every rule has the same functions, so any one's ABI serves.
        super().__init__(node, address, Artifact(RULES[DEFAULT_RULE].contract))
        self._caller, self._block = caller, block

    def name(self) -> str:
        return str(self._call("name"))

    def min_clients(self, hostile: int) -> int:
        return max(int(self._call("minClients", hostile)), hostile + 3)

    def judge(self, cohort: Cohort) -> Verdict:
        """Calls the rule, and again with its own state for as long as it pauses."""
        struct = {**vars(cohort), "measurements": cohort.measurements.pack()}
        state = b""
        for _ in range(_MOST_PAUSES):
            answer = self._call("judge", struct, state, block=self._block, caller=self._caller)
            if not (state := answer["nextState"]):
                verdict = answer["verdict"]
                flags = {flag["position"]: flag["score"] for flag in verdict["flags"]}
                return Verdict(list(verdict["weights"]), verdict["step"], flags)
        raise ChainError(f"the rule paused {_MOST_PAUSES} times, and gave no verdict")
