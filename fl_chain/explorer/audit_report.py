"""What an audit found, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from fl_chain.protocol.parameters import Distances

_ALWAYS_UNCHECKED = [
    "that each model is the weighted sum of the updates: the sum is never on the chain, so that "
    "rests on e + 1 edges' votes",
    "the owner's first model, and whether clients trained honestly or edges colluded",
]
_TALLIES_CHECKED = (
    "checked each tally's subject, cohort, validity values, accepted answers, votes and report"
)


class Result(StrEnum):
    """How an audit ended. `audit --json` prints these values."""

    PASSED = "passed"
    PUBLIC_PART_HOLDS = "public part holds"
    INCOMPLETE = "incomplete"
    FAILED = "failed"


@dataclass
class Report:
    """What an audit found. `findings` are misdeeds that the protocol withstood, and `mismatches`
    fail the audit.

    A verdict is counted in one of three: `verdicts` were checked; `sealed_verdicts` could not be,
    as no key was given or theirs has expired; and `unchecked_verdicts` should have been, but the
    rule's code or a viewing key could not be had.
    """

    contract: str
    rule: str
    rounds: int
    distances: Distances
    models: int = 0
    tallies: int = 0
    signatures: int = 0
    verdicts: int = 0
    sealed_verdicts: int = 0
    unchecked_verdicts: int = 0
    unsealed_with: str | None = None
    model_hash: str | None = None
    model_round: int | None = None
    took_over: dict[str, Any] | None = None
    successor_roster: str | None = None
    findings: list[dict[str, Any]] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=_ALWAYS_UNCHECKED.copy)

    @property
    def result(self) -> Result:
        if self.mismatches:
            return Result.FAILED
        if self.unchecked_verdicts:
            return Result.INCOMPLETE
        return Result.PUBLIC_PART_HOLDS if self.sealed_verdicts else Result.PASSED

    @property
    def passed(self) -> bool | None:
        """None where all that was checked holds, but sealed verdicts were not checked."""
        return None if self.result == Result.PUBLIC_PART_HOLDS else self.result == Result.PASSED

    def document(self) -> dict[str, Any]:
        return {"passed": self.passed, "result": self.result, **asdict(self)}

    def lines(self) -> list[str]:
        by_deed: dict[str, list[str]] = {}
        for found in self.findings:
            deed = f"edge {found['edge']} ({found['account']}) {found['deed']}"
            noun = "tally" if "tally" in found else "round"
            by_deed.setdefault(f"{deed} in {noun}", []).append(str(found[noun]))
        return [
            f"contract {self.contract}, rule {self.rule!r}, {self.distances} distances: "
            f"{self.rounds} rounds, {self.models} models"
            + f", {self.tallies} tallies"
            * bool(self.tallies),
            *self._succession(),
            self._checked(),
            *[_TALLIES_CHECKED] * bool(self.tallies),
            *self._model(),
            *(f"found: {deed} {', '.join(numbers)}" for deed, numbers in by_deed.items()),
            *(f"not checked: {what}" for what in self.unchecked),
            *(f"MISMATCH: {mismatch}" for mismatch in self.mismatches),
            self._conclusion(),
        ]

    def _succession(self) -> Iterator[str]:
        if earlier := self.took_over:
            yield (
                f"it took over after round {earlier['round']}, with {earlier['models']} models; "
                f"the earlier rounds are in the contract {earlier['contract']}"
            )
        if self.successor_roster:
            yield f"it has retired, for the federation with the roster {self.successor_roster}"

    def _checked(self) -> str:
        distances = "padded distances" if self.distances == "sealed" else "distances"
        verdicts = f"{self.verdicts} verdicts by the rule's deployed code, "
        if self.unsealed_with:
            verdicts += f"unsealed with {self.unsealed_with}, "
        elif self.distances == "sealed":
            verdicts = "the commitments to the rule's memory, "
        return (
            f"checked the contracts' code, {self.signatures} signatures, each round's cohort, "
            f"{distances} and votes, {verdicts}and the chain of model hashes"
        )

    def _model(self) -> Iterator[str]:
        if self.model_round:
            yield f"the model file was committed in round {self.model_round}"
        elif self.model_round == 0 and self.took_over:
            yield "the model file is the one that this contract began with"
        elif self.model_round == 0:
            yield "the model file was committed as the first model"

    def _conclusion(self) -> str:
        match self.result:
            case Result.FAILED:
                return f"audit FAILED: {len(self.mismatches)} mismatches"
            case Result.INCOMPLETE:
                count = self.unchecked_verdicts + self.sealed_verdicts
                return f"audit INCOMPLETE: {count} verdicts were not checked"
            case Result.PUBLIC_PART_HOLDS:
                return (
                    f"the public part holds; {self.sealed_verdicts} verdicts are sealed, and were "
                    "not checked"
                )
        return "audit passed"
