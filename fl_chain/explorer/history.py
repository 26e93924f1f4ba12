"""A ledger's events, sorted into rounds and tallies."""

from dataclasses import dataclass, replace
from functools import cached_property

from fl_chain.chain.abi import Struct
from fl_chain.chain.node import address_from
from fl_chain.chain.outcomes import Outcomes
from fl_chain.chain.round_log import RoundLog, UnsealedLog
from fl_chain.chain.tallies import Standing
from fl_chain.errors import InputError
from fl_chain.explorer.aggregation import Aggregation
from fl_chain.explorer.ledger import NO_TALLIES, Ledger, Log, TalliesState
from fl_chain.explorer.roster_replay import RosterReplay
from fl_chain.explorer.tally import Tally
from fl_chain.protocol.measurements import packed_size
from fl_chain.protocol.memory import NO_MEMORY
from fl_chain.protocol.parameters import PUBLIC, SEALED, VERSION_1, Kind


@dataclass(eq=False)
class Round(Aggregation):
    """One round's events.

    A sealed round is `unsealed` where its viewing key was had. Where that was tried in vain, and
    the key should still exist, `withheld` says why.
    """

    unsealed: UnsealedLog | None = None
    withheld: str | None = None

    def unseal(self, log: UnsealedLog) -> None:
        self.unsealed = log
        vars(self).pop("outcomes", None)

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes(
            self.seating, self.unsealed or (self.brief if self.brief.has_cohort else self.log)
        )

    @property
    def is_hidden(self) -> bool:
        """Whether it is sealed, and there is no key to its norms and distances."""
        return self.seating.kind.sealed and self.unsealed is None

    @property
    def clear(self) -> RoundLog | None:
        """The log with true norms and distances, or None where those are hidden."""
        return self.unsealed if self.seating.kind.sealed else self.log

    @property
    def model_hash(self) -> bytes | None:
        return next((log.args["modelHash"] for log in self.find("ModelCommitted")), None)

    def memory_after(self, before: bytes | None) -> bytes | None:
        """The commitment to a sealed rule's memory that this round leaves to the next."""
        if self.find("MemoryReset"):
            return NO_MEMORY
        fixed = self.find("VerdictFixed")
        return fixed[-1].args["nextMemory"] if fixed and self.model_hash else before

    def _post_size(self, clients: int) -> int:
        return packed_size(clients, self.seating.kind)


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
    keys were tried on its rounds. `tallies` go by the contract's numbers, and `amendment` is the
    roster's latest.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.rule, self.rule_address = ledger, "", ""
        self.rounds: dict[int, Round] = {}
        self.tallies: dict[int, Tally] = {}
        self.amendment: Struct = {}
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
        """The name in Solidity of each of the ledger's contracts, by address."""
        sealed = {self.ledger.federation: "SealedFederation"} if self.kind.sealed else {}
        return {**self.ledger.contracts, **sealed}

    @property
    def periods(self) -> list[Round]:
        """The prelude, where there is one, and then every round."""
        return [*filter(None, [self.prelude]), *self.rounds.values()]

    @property
    def latest(self) -> Round | None:
        return next(reversed(self.rounds.values()), None)

    @property
    def commits(self) -> int:
        """How many models the edges have committed, a predecessor's included."""
        return self._commits + bool(self.latest and self.latest.model_hash)

    @property
    def tallies_start(self) -> TalliesState | None:
        """None where the tallies go on from a predecessor's, which cannot be asked."""
        return self.ledger.tallies_start if self.takeover else NO_TALLIES

    @property
    def standing(self) -> Standing:
        """The best model and the panel, after all tallies so far."""
        state = self.tallies_start or NO_TALLIES
        for tally in self.tallies.values():
            state = tally.state_after(state)
        return state.standing

    @property
    def scorings(self) -> dict[int, Tally]:
        """The tally of each round's model, by the round's number."""
        return {tally.round: tally for tally in self.tallies.values() if tally.round}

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
        elif log.contract == "Tallies":
            self._add_of_tallies(log)
        elif log.name == "Founded":
            self._found(Kind(log.args["version"], log.args["isSealed"]))
        elif log.name == "TookOver":
            self._take_over(log)
        elif log.name == "RoundOpened":
            number, model_hash = log.subject, log.args["modelHash"]
            self._commits = self.commits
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
            self.amendment = log.args["amendment"]
            self._roster.amend(self.amendment)
        elif log.name == "Retired":
            self.successor = log.args["successor"]
        elif log.name == "KeysAnnounced":
            _add_announcement(self.latest, log)

    def _add_of_tallies(self, log: Log) -> None:
        if log.name == "RoundOpened":
            self._open_tally(log)
        elif log.name == "KeysAnnounced":
            _add_announcement(next(reversed(self.tallies.values()), None), log)
        elif log.name != "Founded" and (
            log.name != "ManifestSkipped" or log.subject in self.tallies
        ):
            self.tallies[log.subject].logs.append(log)

    def _open_tally(self, log: Log) -> None:
        """A model's tally has the seats of the round that committed it."""
        scored = next((past for past in reversed(self.rounds.values()) if past.model_hash), None)
        seating = scored.seating if scored else self._roster.everyone(PUBLIC)
        contract = address_from(self.ledger.address_of("Tallies"))
        self.tallies[log.subject] = Tally(
            log.subject,
            log.args["modelHash"],
            replace(seating, contract=contract, kind=PUBLIC),
            [log],
            commits=self.commits,
            round=scored.number if scored else None,
        )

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


def _add_announcement(past: Aggregation | None, log: Log) -> None:
    """Anyone may announce keys. An edge's are part of what the last round or tally costs."""
    if past and past.seating.edge_of(address_from(log.args["edge"])) is not None:
        past.logs.append(log)
