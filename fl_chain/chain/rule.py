"""Finds a rule's contract, and runs a deployed one."""

from pathlib import Path
from typing import Any

from eth_abi.exceptions import DecodingError

from fl_chain.chain.abi import Artifact, Struct
from fl_chain.chain.deployed import Deployed, NoContract
from fl_chain.chain.node import Node
from fl_chain.errors import ChainError, InputError, Reverted
from fl_chain.protocol.parameters import Address
from fl_chain.protocol.rules import DEFAULT_RULE, RULES
from fl_chain.protocol.verdict import Cohort, Notes, Verdict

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
        # The default rule has every function that a rule can have.
        super().__init__(node, address, Artifact(RULES[DEFAULT_RULE].contract))
        self._caller, self._block = caller, block

    def name(self) -> str:
        return str(self._call("name"))

    def min_clients(self, hostile: int) -> int:
        return max(int(self._call("minClients", hostile)), hostile + 3)

    def judge(self, cohort: Cohort) -> Verdict:
        """Calls the rule as a federation does: with its notes if it remembers, and otherwise again
        with its own state for as long as it pauses."""
        struct = {**vars(cohort), "measurements": cohort.measurements.pack_rows()}
        if self._remembers():
            most, slope = cohort.measurements.momentum
            course = {"headings": cohort.measurements.headings, "most": most, "slope": slope}
            notes = {
                **vars(cohort.notes),
                "clients": cohort.notes.clients or [0] * len(cohort.norms),
            }
            answer = self._ask("judgeWithNotes", struct, course, notes)
            written = Notes(answer["next"]["common"], list(answer["next"]["clients"]))
            return _verdict(answer["verdict"], written)
        state = b""
        for _ in range(_MOST_PAUSES):
            answer = self._ask("judge", struct, state)
            if not (state := answer["nextState"]):
                return _verdict(answer["verdict"])
        raise ChainError(f"the rule paused {_MOST_PAUSES} times, and gave no verdict")

    def _remembers(self) -> bool:
        try:
            return bool(self._ask("remembers"))
        except (Reverted, NoContract, DecodingError):  # it has no such function
            return False

    def _ask(self, function: str, *args: object) -> Any:
        return self._call(function, *args, block=self._block, caller=self._caller)


def _verdict(struct: Struct, notes: Notes | None = None) -> Verdict:
    flags = {flag["position"]: flag["score"] for flag in struct["flags"]}
    return Verdict(list(struct["weights"]), struct["step"], flags, notes)
