"""A ledger's events, sorted into rounds."""

from dataclasses import dataclass, field
from functools import cached_property

from fl_chain.chain.node import address_from
from fl_chain.chain.outcomes import Outcomes
from fl_chain.chain.round_log import RoundLog, UnsealedLog
from fl_chain.errors import InputError
from fl_chain.explorer.ledger import Ledger, Log, Transaction
from fl_chain.explorer.roster_replay import RosterReplay
from fl_chain.protocol.measurements import packed_size
from fl_chain.protocol.memory import NO_MEMORY
from fl_chain.protocol.parameters import SEALED, VERSION_1, Kind, Seating

_BRIEF_EVENTS = (
    *("RoundSealed", "ClientFlagged", "ClientRejected", "WeightsFixed", "FilteringWeakened"),
    *("EdgeNamed", "RoundAborted", "ModelCommitted", "VerdictFixed", "WeightsCapped"),
    "NotesWritten",
)


@dataclass(eq=False)
class Round:
    """One round's events, with its seating and the hash of the model that it trained on.

    A sealed round is `unsealed` where its viewing key was had. Where that was tried in vain, and
    the key should still exist, `withheld` says why.
    """

    number: int
    start_hash: bytes
    seating: Seating
    logs: list[Log] = field(default_factory=list)
    unsealed: UnsealedLog | None = None
    withheld: str | None = None

    def unseal(self, log: UnsealedLog) -> None:
        self.unsealed = log
        vars(self).pop("outcomes", None)

    def find(self, *names: str) -> list[Log]:
        return [log for log in self.logs if log.name in names]

    @cached_property
    def brief(self) -> RoundLog:
        """How the round ended. It decodes only a few small events, so it is quicker than `log`."""
        return RoundLog(log.event for log in self.find(*_BRIEF_EVENTS))

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes(
            self.seating, self.unsealed or (self.brief if self.brief.has_cohort else self.log)
        )

    @cached_property
    def log(self) -> RoundLog:
        """The events as they are on the chain: in a sealed round, with padded measurements."""
        return RoundLog(log.event for log in self.logs)

    @property
    def is_hidden(self) -> bool:
        """Whether it is sealed, and there is no key to its norms and distances."""
        return self.seating.kind.sealed and self.unsealed is None

    @property
    def clear(self) -> RoundLog | None:
        """The log with true norms and distances, or None where those are hidden."""
        return self.unsealed if self.seating.kind.sealed else self.log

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
        count, packed = len(self.brief.cohort), self.log.packed_measurements
        return count > 0 and len(packed) == packed_size(count, self.seating.kind)

    def memory_after(self, before: bytes | None) -> bytes | None:
        """The commitment to a sealed rule's memory that this round leaves to the next."""
        if self.find("MemoryReset"):
            return NO_MEMORY
        fixed = self.find("VerdictFixed")
        return fixed[-1].args["nextMemory"] if fixed and self.model_hash else before


@dataclass(frozen=True)
class Takeover:
    """Where a successor began: its `predecessor`'s last round, count of models and last model."""

    predecessor: str
    round: int
    commits: int
    model_hash: bytes
    block: int


class History:
    """A federation's whole past. `rule` is the name that its rule gave itself.

    `successor` is the roster that it has retired for. `prelude` stands for the time before its
    first round, in which edges can vote to reset a sealed rule's memory. `unsealed_with` says whose
    keys were tried on its rounds.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.rule, self.rule_address = ledger, "", ""
        self.rounds: dict[int, Round] = {}
        self.first_model: bytes | None = None
        self.marks: list[Log] = []
        self.kind = VERSION_1  # which had no event to say so
        self.takeover: Takeover | None = None
        self.successor: str | None = None
        self.prelude: Round | None = None
        self.unsealed_with: str | None = None
        self._commits = 0  # before the latest round
        for log in ledger.logs():
            try:
                self._add(log)
            except InputError:
                raise
            except (LookupError, ValueError, AttributeError) as error:
                raise InputError(
                    f"the event {log.name} in {log.transaction.hash} fits no earlier one: {error!r}"
                ) from None

    @property
    def deployed(self) -> dict[str, str]:
        """The name in Solidity of the federation, its roster and its watermarks, by address."""
        sealed = {self.ledger.federation: "SealedFederation"} if self.kind.sealed else {}
        return {**self.ledger.contracts, **sealed}

    @property
    def periods(self) -> list[Round]:
        """The prelude, where there is one, and then every round."""
        return [*filter(None, [self.prelude]), *self.rounds.values()]

    @property
    def latest(self) -> Round | None:
        return next(reversed(self.rounds.values()), None)

    def committing(self, model_hash: bytes) -> int | None:
        """The round that committed a model: 0 for the first model, and None if no round did."""
        if model_hash == self.first_model:
            return 0
        return next((n for n, past in self.rounds.items() if past.model_hash == model_hash), None)

    def _add(self, log: Log) -> None:
        if log.contract == "Watermarks":
            self.marks.append(log)
        elif log.contract == "Roster":
            self._add_of_roster(log)
        elif log.name == "Founded":
            self._found(Kind(log.args["version"], log.args["isSealed"]))
        elif log.name == "TookOver":
            self._take_over(log)
        elif log.name == "RoundOpened":
            number, model_hash = log.subject, log.args["modelHash"]
            self._commits += bool(self.latest and self.latest.model_hash)
            seating = self._roster.seat(self.kind, model_hash, number, self._commits)
            self.rounds[number] = Round(number, model_hash, seating, [log])
        elif log.name == "ModelCommitted" and log.subject == 0:
            self.first_model = self.first_model or log.args["modelHash"]
        elif log.name in ("MemoryResetVoted", "MemoryReset") and self.prelude and not self.rounds:
            self.prelude.logs.append(log)
        # Anyone may send a batch for a round that does not exist; it is skipped.
        elif log.name != "ManifestSkipped" or log.subject in self.rounds:
            self.rounds[log.subject].logs.append(log)

    def _add_of_roster(self, log: Log) -> None:
        if log.name == "Chartered":
            self.rule, self.rule_address = log.args["ruleName"], log.args["charter"]["rule"]
            ledger = self.ledger
            where = (ledger.chain_id, address_from(ledger.federation))
            self._roster = RosterReplay(*where, log.args["charter"], ledger.inherited)
        elif log.name == "Amended":
            self._roster.amend(log.args["amendment"])
        elif log.name == "Retired":
            self.successor = log.args["successor"]
        elif log.name == "KeysAnnounced":
            # Anyone may announce keys. An edge's announcement is part of what the round costs.
            past, account = self.latest, address_from(log.args["edge"])
            if past and past.seating.edge_of(account) is not None:
                past.logs.append(log)

    def _found(self, kind: Kind) -> None:
        if kind.version > SEALED.version:
            raise InputError(f"the contracts are of version {kind.version}: upgrade fl-chain")
        self.kind, self.prelude = kind, Round(0, b"", self._roster.founding(kind))

    def _take_over(self, log: Log) -> None:
        args, block = log.args, log.transaction.block
        model_hash = args["modelHash"]
        self.takeover = Takeover(
            args["predecessor"], log.subject, args["commits"], model_hash, block
        )
        self._commits = args["commits"]
        self.first_model = model_hash if any(model_hash) else None
        if self.prelude:
            self.prelude.number = log.subject
