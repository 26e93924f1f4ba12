"""Finds a rule's contract, and runs a deployed one."""

from pathlib import Path

from fl_chain.chain.abi import Artifact
from fl_chain.errors import InputError
from fl_chain.protocol.rules import RULES


def rule_contract(rule: str, artifacts: Path) -> str:
    """The name of a built-in rule's contract, or of the user's own among `artifacts`."""
    if rule in RULES:
        return RULES[rule].contract
    if (artifacts / f"{rule}.json").is_file() and Artifact(rule, artifacts).has("judge"):
        return rule
    raise InputError(f"unknown rule {rule!r}: choose {', '.join(RULES)}")
