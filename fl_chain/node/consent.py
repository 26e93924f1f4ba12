"""What an edge asks its operator's settings before it works in a round."""

from collections.abc import Sequence
from typing import Protocol

from fl_chain.chain.state import Status
from fl_chain.protocol.parameters import Address


class Consent(Protocol):
    """The owner can amend the roster alone, so the chain's word is not enough."""

    def approve(self, status: Status) -> Sequence[Address]:
        """Gives the round's auditors. Raises `Refusal` unless its members and terms are those that
        this party agreed to."""

    def is_auditor(self, account: Address) -> bool:
        """Whether an account is an auditor now. It must not ask the chain."""


class AnyTerms:
    """A simulation's consent: all its parties are one user, and there are no auditors."""

    def approve(self, status: Status) -> Sequence[Address]:
        return ()

    def is_auditor(self, account: Address) -> bool:
        return False
