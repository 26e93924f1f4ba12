"""What an edge asks its operator's settings before it works in a round."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from fl_chain.chain.state import Status
from fl_chain.protocol.parameters import Address
from fl_chain.protocol.server_step import PLAIN, ServerStep
from fl_chain.tallies.topics import Topics


class Consent(Protocol):
    """The owner can amend the roster alone, so the chain's word is not enough."""

    def approve(self, status: Status) -> Sequence[Address]:
        """Gives the round's auditors. Raises `Refusal` unless its members and terms are those that
        this party agreed to."""

    def is_auditor(self, account: Address) -> bool:
        """Whether an account is an auditor now. It must not ask the chain."""

    def server_step(self, status: Status) -> ServerStep:
        """The step of a running round, once that is approved; between rounds, of the next. It must
        not ask the chain."""

    def topics(self) -> Topics:
        """What its operator lets tallies ask. It must not ask the chain."""

    def approve_tally(self, status: Status) -> Topics:
        """Gives the topics of a running tally. Raises `Refusal` unless its members and terms are
        those that this party agreed to."""


@dataclass
class AnyTerms:
    """A simulation's consent: all its parties are one user, and there are no auditors."""

    step: ServerStep = PLAIN
    asked: Topics = field(default_factory=Topics)

    def approve(self, status: Status) -> Sequence[Address]:
        return ()

    def is_auditor(self, account: Address) -> bool:
        return False

    def server_step(self, status: Status) -> ServerStep:
        return self.step

    def topics(self) -> Topics:
        return self.asked

    def approve_tally(self, status: Status) -> Topics:
        return self.asked
