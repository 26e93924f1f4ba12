"""A ledger's events, sorted into rounds."""

from dataclasses import dataclass, field
from functools import cached_property

from fl_chain.chain.state import RoundLog
from fl_chain.errors import InputError
from fl_chain.explorer.ledger import Ledger, Log, Record
from fl_chain.explorer.seatings import Enrolment, Seating
from fl_chain.protocol.parameters import Roster

_VERDICT = ("RoundSealed", "ClientFlagged", "ClientRejected", "WeightsFixed", "EdgeNamed")
_ENDINGS = ("FilteringWeakened", "RoundAborted", "ModelCommitted")


@dataclass(eq=False)
class Round:
    """Clients and edges are their seats in `roster`."""

    number: int
    start_hash: bytes
    seating: Seating
    logs: list[Log] = field(default_factory=list)

    @property
    def roster(self) -> Roster:
        return self.seating.roster

    def find(self, *names: str) -> list[Log]:
        return [log for log in self.logs if log.name in names]

    @cached_property
    def verdict(self) -> RoundLog:
        """Only the small events, which is much quicker."""
        return RoundLog(log.event for log in self.find(*_VERDICT, *_ENDINGS))

    @cached_property
    def log(self) -> RoundLog:
        return RoundLog(log.event for log in self.logs)

    @property
    def records(self) -> list[Record]:
        return list(dict.fromkeys(log.record for log in self.logs))

    @property
    def gas(self) -> int:
        return sum(record.gas for record in self.records)

    @property
    def model_hash(self) -> bytes | None:
        return next((log.args["modelHash"] for log in self.find("ModelCommitted")), None)

    @property
    def is_measured(self) -> bool:
        count = len(self.verdict.cohort)
        return count > 0 and len(self.log.packed_measurements) == 4 * count * (count + 5)

    def shares(self) -> list[float] | None:
        weights = self.verdict.weights
        total = sum(weights.integers) if weights else 0
        return [weight / total for weight in weights.integers] if weights and total else None


class History:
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
                    f"the event {log.name} in {log.record.hash} fits no earlier one: {error!r}"
                ) from None

    def committing(self, model_hash: bytes) -> int | None:
        """The round that committed a model; 0 for the first."""
        if model_hash == self.first_model:
            return 0
        return next((n for n, past in self.rounds.items() if past.model_hash == model_hash), None)

    def _add(self, log: Log) -> None:
        if log.contract == "Watermarks":
            self.marks.append(log)
        elif log.name == "Chartered":
            self.rule, self.rule_address = log.args["ruleName"], log.args["charter"]["rule"]
            ledger = self.ledger
            self._enrolment = Enrolment(ledger.chain_id, ledger.federation, log.args["charter"])
        elif log.name == "Amended":
            self._enrolment.amend(log.args["amendment"])
        elif log.contract != "Federation":
            return
        elif log.name == "RoundOpened":
            number, model_hash = log.subject, log.args["modelHash"]
            seating = self._enrolment.seat(model_hash, number)
            self.rounds[number] = Round(number, model_hash, seating, [log])
        elif log.name == "ModelCommitted" and log.subject == 0:
            self.first_model = log.args["modelHash"]
        # Anyone may send a batch for a round that does not exist; it is skipped.
        elif log.name != "ManifestSkipped" or log.subject in self.rounds:
            self.rounds[log.subject].logs.append(log)
