"""`fl-chain audit`: checks a federation from its calldata and events alone."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from eth_abi.exceptions import DecodingError
from eth_hash.auto import keccak
from eth_utils.address import to_checksum_address

from fl_chain.chain.node import to_hex
from fl_chain.chain.outcomes import Outcome
from fl_chain.errors import FlChainError, InputError
from fl_chain.explorer.history import History, Round
from fl_chain.explorer.ledger import Signed, Transaction
from fl_chain.explorer.round_audit import RoundAudit
from fl_chain.explorer.rule_check import rule_check
from fl_chain.explorer.verdict_audit import (
    rejection_mismatches,
    silent_filters,
    verdict_block,
    verdict_mismatches,
)
from fl_chain.runs import MODEL, SUMMARY, read_summary

_ALWAYS_UNCHECKED = [
    "that each model is the weighted sum of the updates: the sum is never on the chain, so that "
    "rests on e + 1 edges' votes",
    "the owner's first model, and whether clients trained honestly or edges colluded",
]


@dataclass
class Report:
    """What an audit found. `findings` are misdeeds that the protocol withstood. `mismatches` fail
    the audit, and so does any verdict that the rule's code could not be run on."""

    contract: str
    rule: str
    rounds: int
    models: int = 0
    signatures: int = 0
    verdicts: int = 0
    unchecked_verdicts: int = 0
    model_hash: str | None = None
    model_round: int | None = None
    findings: list[dict[str, Any]] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=_ALWAYS_UNCHECKED.copy)

    @property
    def passed(self) -> bool:
        return not self.mismatches and not self.unchecked_verdicts

    def lines(self) -> list[str]:
        when = f"in round {self.model_round}" if self.model_round else "as the first model"
        by_deed: dict[str, list[str]] = {}
        for found in self.findings:
            deed = f"edge {found['edge']} ({found['account']}) {found['deed']}"
            by_deed.setdefault(deed, []).append(str(found["round"]))
        return [
            f"contract {self.contract}, rule {self.rule!r}: "
            f"{self.rounds} rounds, {self.models} models",
            f"checked {self.signatures} signatures, each round's cohort, distances and votes, "
            f"{self.verdicts} verdicts by the rule's deployed code, and the chain of model hashes",
            *([f"the model file was committed {when}"] * (self.model_round is not None)),
            *(f"found: {deed} in round {', '.join(rounds)}" for deed, rounds in by_deed.items()),
            *(f"not checked: {what}" for what in self.unchecked),
            *(f"MISMATCH: {mismatch}" for mismatch in self.mismatches),
            self._conclusion(),
        ]

    def _conclusion(self) -> str:
        if self.mismatches:
            return f"audit FAILED: {len(self.mismatches)} mismatches"
        if self.unchecked_verdicts:
            return f"audit INCOMPLETE: {self.unchecked_verdicts} verdicts were not checked"
        return "audit passed"


def audit(history: History, folder: Path | None = None, model: Path | None = None) -> Report:
    """Checks every round. With a run `folder`, its summary and its model must be the chain's too;
    with a `model` file, some round must have committed it."""
    report = Report(
        to_checksum_address(history.ledger.federation), history.rule, len(history.rounds)
    )
    current, indirect = history.first_model, 0
    for expected, (number, past) in enumerate(history.rounds.items(), 1):
        if number != expected or past.start_hash != current:
            report.mismatches.append(f"round {number} did not start from the model before it")
        current, report.models = past.model_hash or current, report.models + bool(past.model_hash)
        indirect += _audit_round(report, past)
    report.model_hash = current.hex() if current else None
    _audit_verdicts(report, history)
    if indirect:
        report.unchecked.append(f"{indirect} events whose calls went through another contract")
    if folder is None:
        report.unchecked.append("the senders of transactions, and the blocks: the node's word")
    else:
        report.unchecked.append("accuracy and timings; and a run folder's chain is its maker's own")
        report.signatures += len(history.ledger.transactions)
        report.mismatches += filter(None, map(_forged, history.ledger.transactions))
        report.mismatches += _summary_mismatches(history, folder)
    if path := model or (folder and folder / MODEL):
        report.model_round = history.committing(_hash_of(path))
        if report.model_round is None:
            report.mismatches.append(f"no round committed the model {path}")
    return report


@contextmanager
def _reading(report: Report, past: Round) -> Iterator[None]:
    """Reports an error in the block as a mismatch, since altered events can make any step fail."""
    try:
        yield
    except (ValueError, LookupError, ArithmeticError) as error:
        report.mismatches.append(f"round {past.number}: its events do not fit together: {error!r}")


def _audit_round(report: Report, past: Round) -> int:
    """Adds a round's checks to the report. Returns how many events it could not trace to
    calldata."""
    check = RoundAudit(past)
    with _reading(report, past):
        for mismatch in chain(check.mismatches(), rejection_mismatches(past)):
            report.mismatches.append(f"round {past.number}: {mismatch}")
        deeds = [(edge, "posted wrong distance shares") for edge in sorted(check.liars)]
        deeds += [(edge, "voted for another model") for edge in sorted(check.dissenters)]
        for edge, deed in deeds:
            account = to_checksum_address(past.seating.edges[edge].account)
            finding = {"round": past.number, "edge": edge, "account": account, "deed": deed}
            report.findings.append(finding | {"named": edge in past.log.named})
    report.signatures += check.signatures
    return check.indirect


def _audit_verdicts(report: Report, history: History) -> None:
    """Runs the deployed rule on every round that has a verdict."""
    due = {}
    with suppress(InputError):  # a malformed transaction is reported as forged
        report.mismatches += silent_filters(history.ledger)
    for past in history.rounds.values():
        with _reading(report, past):
            if past.is_measured and (block := verdict_block(past)) is not None:
                due[past] = block
    try:
        with rule_check(history) as rule:
            if rule.twin:
                report.unchecked.append(
                    f"that the rule is fl-chain's {history.rule}: its code is no release's, so its "
                    "verdicts were compared with that rule's twin as well"
                )
            for past, block in due.items():
                with _reading(report, past):
                    for name, judge in rule.judges(block).items():
                        for mismatch in verdict_mismatches(past, name, judge):
                            report.mismatches.append(f"round {past.number}: {mismatch}")
                    report.verdicts += 1
    except (FlChainError, DecodingError) as error:
        report.unchecked.append(f"verdicts, as the rule's code could not be run: {error}")
    report.unchecked_verdicts = len(due) - report.verdicts


def _forged(transaction: Transaction) -> str | None:
    """Describes how a run folder's entry departs from its signed bytes; None if it does not."""
    from eth_account import Account  # slow to import

    raw, hash_ = transaction.raw, transaction.hash
    assert raw is not None
    try:
        sender, target = Account.recover_transaction(raw).lower(), Signed.decode(raw).to
    except Exception:  # of many kinds, from three libraries
        return f"the transaction {hash_} is malformed"
    claimed = (hash_, transaction.sender, "0x" if transaction.creates else transaction.target)
    if (to_hex(keccak(raw)), sender, target) != claimed:
        return f"the transaction {hash_} is not the one that its sender signed"
    return None


def _summary_mismatches(history: History, folder: Path) -> Iterator[str]:
    summary = read_summary(folder)
    if summary is None:
        yield f"{folder} has no {SUMMARY}"
        return
    try:
        # A run that was killed may have committed one model more than it got to report.
        reported = {entry["round"]: entry for entry in summary["rounds"]}
        committed = [n for n, past in history.rounds.items() if past.model_hash]
        if list(reported) not in (committed, committed[:-1]):
            yield f"{SUMMARY} has other rounds than the chain committed"
        for number, entry in reported.items():
            for key, value in _as_summarised(history.rounds[number]).items():
                if entry[key] != value:
                    yield f"round {number}: {SUMMARY} has {key} {entry[key]}, but the chain {value}"
        last = history.rounds[max(reported)].model_hash if reported else history.first_model
        if summary["model_hash"] != (last or b"").hex() or _hash_of(folder / MODEL) != last:
            yield f"{MODEL}, or its hash in {SUMMARY}, is not the last model that the run committed"
    except (LookupError, TypeError, ValueError) as error:
        yield f"{SUMMARY} does not fit the chain: {error}"


def _as_summarised(past: Round) -> Mapping[str, Any]:
    """What the summary's entry for a round must say."""
    log, outcomes = past.brief, past.outcomes
    return {
        "invited": list(past.seating.ids),
        "flagged": outcomes.ids(Outcome.FLAGGED),
        "rejected": outcomes.ids(Outcome.REJECTED),
        "absent": outcomes.ids(Outcome.ABSENT),
        "named": sorted(log.named),
        "shares": outcomes.weight_fractions,
        "filtering": log.filtering,
        "model_hash": (past.model_hash or b"").hex(),
    }


def _hash_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
