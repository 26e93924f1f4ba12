"""A ledger's events, sorted into rounds."""

from dataclasses import dataclass, field
from functools import cached_property

from fl_chain.chain.node import address_from
from fl_chain.chain.outcomes import Outcomes
from fl_chain.chain.round_log import RoundLog
from fl_chain.errors import InputError
from fl_chain.explorer.ledger import Ledger, Log, Transaction
from fl_chain.explorer.roster_replay import RosterReplay
from fl_chain.protocol.measurements import packed_size
from fl_chain.protocol.parameters import Seating

_BRIEF_EVENTS = (
    *("RoundSealed", "ClientFlagged", "ClientRejected", "WeightsFixed", "FilteringWeakened"),
    *("EdgeNamed", "RoundAborted", "ModelCommitted"),
)


@dataclass(eq=False)
class Round:
    """One round's events, with its seating and the hash of the model that it trained on."""

    number: int
    start_hash: bytes
    seating: Seating
    logs: list[Log] = field(default_factory=list)

    def find(self, *names: str) -> list[Log]:
        return [log for log in self.logs if log.name in names]

    @cached_property
    def brief(self) -> RoundLog:
        """How the round ended. It decodes only a few small events, so it is quicker than `log`."""
        return RoundLog(log.event for log in self.find(*_BRIEF_EVENTS))

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.seating, self.brief if self.brief.has_cohort else self.log)

    @cached_property
    def log(self) -> RoundLog:
        return RoundLog(log.event for log in self.logs)

    @property
    def transactions(self) -> list[Transaction]:
        return list(dict.fromkeys(log.transaction for log in self.logs))

    @property
    def gas(self) -> int:
        return sum(transaction.gas for transaction in self.transactions)

    @property
    def model_hash(self) -> bytes | None:
        return next((log.args["modelHash"] for log in self.find("ModelCommitted")), None)

    @property
    def is_measured(self) -> bool:
        """Whether the contract has reconstructed all of the cohort's measurements."""
        count = len(self.brief.cohort)
        return count > 0 and len(self.log.packed_measurements) == packed_size(count)


class History:
    """A federation's whole past. `rule` is the name that its rule gave itself."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.rule, self.rule_address = ledger, "", ""
        self.rounds: dict[int, Round] = {}
        self.first_model: bytes | None = None
        self.marks: list[Log] = []
        for log in ledger.logs():
            try:
                self._add(log)
            except InputError:
                raise
            except (LookupError, ValueError, AttributeError) as error:
                raise InputError(
                    f"the event {log.name} in {log.transaction.hash} fits no earlier one: {error!r}"
                ) from None

    def committing(self, model_hash: bytes) -> int | None:
        """The round that committed a model: 0 for the first model, and None if no round did."""
        if model_hash == self.first_model:
            return 0
        return next((n for n, past in self.rounds.items() if past.model_hash == model_hash), None)

    def _add(self, log: Log) -> None:
        if log.contract == "Watermarks":
            self.marks.append(log)
        elif log.name == "Chartered":
            self.rule, self.rule_address = log.args["ruleName"], log.args["charter"]["rule"]
            ledger = self.ledger
            where = (ledger.chain_id, address_from(ledger.federation))
            self._roster = RosterReplay(*where, log.args["charter"])
        elif log.name == "Amended":
            self._roster.amend(log.args["amendment"])
        elif log.contract != "Federation":
            return
        elif log.name == "RoundOpened":
            number, model_hash = log.subject, log.args["modelHash"]
            seating = self._roster.seating(model_hash, number)
            self.rounds[number] = Round(number, model_hash, seating, [log])
        elif log.name == "ModelCommitted" and log.subject == 0:
            self.first_model = log.args["modelHash"]
        # Anyone may send a batch for a round that does not exist; it is skipped.
        elif log.name != "ManifestSkipped" or log.subject in self.rounds:
            self.rounds[log.subject].logs.append(log)
