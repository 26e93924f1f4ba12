"""`fl-chain audit`: checks a federation from its calldata and events, and any viewing keys."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from eth_abi.exceptions import DecodingError
from eth_utils.address import to_checksum_address

from fl_chain.deployment.federation_file import FederationFile
from fl_chain.errors import FlChainError, InputError
from fl_chain.explorer.aggregation import Aggregation
from fl_chain.explorer.audit_report import Report
from fl_chain.explorer.ballot_audit import BallotAudit
from fl_chain.explorer.calls import Calls
from fl_chain.explorer.code_audit import code_mismatches
from fl_chain.explorer.folder_audit import folder_mismatches
from fl_chain.explorer.history import History, Round, Takeover
from fl_chain.explorer.round_audit import RoundAudit
from fl_chain.explorer.rule_check import RuleCheck, rule_check
from fl_chain.explorer.succession_audit import SuccessionAudit
from fl_chain.explorer.tally_audit import TallyAudit
from fl_chain.explorer.verdict_audit import (
    memories,
    rejection_mismatches,
    silent_calls,
    verdict_block,
    verdict_mismatches,
)
from fl_chain.model_files import committed_hash
from fl_chain.protocol.memory import NO_MEMORY, Memory
from fl_chain.runs import committed_path


def audit(
    history: History,
    folder: Path | None = None,
    model: Path | None = None,
    file: FederationFile | None = None,
) -> Report:
    """Checks the contracts' code, every round and every tally; a sealed verdict only if unsealed.

    With a run `folder`, its summary and its models must be the chain's too; with a `model` file,
    some round must have committed it; and with a federation's `file`, the contracts' code must have
    the hashes in it.
    """
    address = to_checksum_address(history.ledger.federation)
    report = Report(address, history.rule, len(history.rounds), history.kind.distances)
    report.unsealed_with = history.unsealed_with
    report.successor_roster = history.successor and to_checksum_address(history.successor)
    report.mismatches += code_mismatches(history, file)
    memory = _audit_takeover(report, history, history.takeover) if history.takeover else NO_MEMORY
    _audit_models(report, history)
    _audit_rounds(report, history, memory)
    _audit_verdicts(report, history)
    _audit_tallies(report, history)
    if folder is None:
        report.unchecked.append("the senders of transactions, and the blocks: the node's word")
    else:
        report.unchecked.append(
            "test scores and timings; and a run folder's chain is its maker's own"
        )
        report.signatures += len(history.ledger.transactions)
        report.mismatches += folder_mismatches(history, folder)
    if path := model or (folder and committed_path(folder)):
        report.model_round = history.committing(committed_hash(path))
        if report.model_round is None:
            report.mismatches.append(f"no round committed the model {path}")
    return report


@contextmanager
def _reading(report: Report, past: Aggregation) -> Iterator[None]:
    """Reports an error in the block as a mismatch, since altered events can make any step fail."""
    try:
        yield
    except (ValueError, LookupError, ArithmeticError) as error:
        report.mismatches.append(f"{past.name}: its events do not fit together: {error!r}")


def _audit_takeover(report: Report, history: History, takeover: Takeover) -> bytes | None:
    """Checks a successor's start. Returns the commitment to the memory that it took over, or None
    if that cannot be told."""
    predecessor = to_checksum_address(takeover.predecessor)
    report.took_over = {
        "contract": predecessor,
        "round": takeover.round,
        "models": takeover.commits,
        "model_hash": takeover.model_hash.hex(),
    }
    if history.ledger.node is None:
        report.unchecked.append("how the predecessor ended, which takes a live chain")
        return None
    check = SuccessionAudit(history, takeover, history.ledger.node)
    report.mismatches += (f"the predecessor {predecessor}: {m}" for m in check.mismatches())
    return check.memory


def _audit_models(report: Report, history: History) -> None:
    """Follows the rounds' numbers, and the chain of model hashes."""
    current, first = history.first_model, history.takeover.round + 1 if history.takeover else 1
    for expected, (number, past) in enumerate(history.rounds.items(), first):
        if number != expected or past.start_hash != current:
            report.mismatches.append(f"round {number} did not start from the model before it")
        current, report.models = past.model_hash or current, report.models + bool(past.model_hash)
    report.model_hash = current.hex() if current else None


def _audit_rounds(report: Report, history: History, memory: bytes | None) -> None:
    """Checks all of each round that needs neither the rule nor a key. `memory` is the commitment
    to a sealed rule's memory before the first."""
    indirect = 0
    for past in history.periods:
        calls = Calls(past)
        with _reading(report, past):
            _audit_round(report, past, calls, memory)
        indirect, memory = indirect + calls.indirect, past.memory_after(memory)
    if indirect:
        report.unchecked.append(f"{indirect} events whose calls went through another contract")


def _audit_round(report: Report, past: Round, calls: Calls, memory: bytes | None) -> None:
    check, ballots = RoundAudit(past, calls), BallotAudit(past, calls, memory)
    verdict = ballots.mismatches() if past.seating.kind.sealed else rejection_mismatches(past)
    for mismatch in chain(check.mismatches(), verdict):
        report.mismatches.append(f"round {past.number}: {mismatch}")
    report.signatures += check.signatures
    _note_misdeed(report, past, "posted wrong distance shares", check.liars)
    _note_misdeed(report, past, "voted for another verdict", ballots.dissenters)
    _note_misdeed(report, past, "voted for another model", check.dissenters)


def _note_misdeed(report: Report, past: Aggregation, deed: str, edges: set[int]) -> None:
    for edge in sorted(edges):
        account = to_checksum_address(past.seating.edges[edge].account)
        where = {"round": None, past.noun: past.ordinal}
        finding = {"edge": edge, "account": account, "deed": deed, "named": edge in past.log.named}
        report.findings.append(where | finding)


def _audit_tallies(report: Report, history: History) -> None:
    if not history.tallies:
        return
    before, indirect = history.tallies_start, 0
    first = before.number + 1 if before else min(history.tallies)
    for expected, past in enumerate(history.tallies.values(), first):
        if past.number != expected:
            report.mismatches.append(f"{past.name} does not follow the tally before it")
        model = history.rounds[past.round].model_hash if past.round else None
        check = TallyAudit(past, Calls(past), model=model, before=before)
        with _reading(report, past):
            report.mismatches += (f"{past.name}: {text}" for text in check.mismatches())
            _note_misdeed(report, past, "posted wrong validity shares", check.liars)
            _note_misdeed(report, past, "voted for another result", check.dissenters)
            before = before and past.state_after(before)
        report.signatures += check.signatures
        indirect += check.calls.indirect
    report.tallies = len(history.tallies)
    report.unchecked.append(
        "that each tally's scores and choice of the best follow from its sum, which is never on "
        "the chain either; and whether sites answered truly"
    )
    if history.tallies_start is None:
        report.unchecked.append("the panel and the best model that the tallies took over")
    if indirect:
        report.unchecked.append(f"{indirect} tallies' events whose calls went through a contract")


def _audit_verdicts(report: Report, history: History) -> None:
    """Runs the deployed rule on every round that has a verdict, and is not hidden."""
    due = {}
    with suppress(InputError):  # a malformed transaction is reported as forged
        report.mismatches += silent_calls(history.ledger)
    for past in history.rounds.values():
        with _reading(report, past):
            if past.is_measured and (block := verdict_block(past)) is not None:
                due[past] = block
    _note_hidden(report, [past for past in due if past.is_hidden])
    try:
        with rule_check(history) as rule:
            if rule.twin:
                report.unchecked.append(
                    f"that the rule is fl-chain's {history.rule}: its code is no release's, so any "
                    "verdict that was checked was compared with that rule's twin as well"
                )
            for past, memory in memories(history.rounds.values()):
                if past in due and not past.is_hidden:
                    with _reading(report, past):
                        _audit_verdict(report, past, rule, due[past], memory)
    except (FlChainError, DecodingError) as error:
        report.unchecked.append(f"verdicts, as the rule's code could not be run: {error}")
    report.unchecked_verdicts = len(due) - report.verdicts - report.sealed_verdicts


def _audit_verdict(
    report: Report, past: Round, rule: RuleCheck, block: int, memory: Memory
) -> None:
    judges = rule.judges(block).items()
    found = [
        text for name, judge in judges for text in verdict_mismatches(past, name, judge, memory)
    ]
    if found and not rule.twin and rule.lacks_state(block):
        report.unchecked.append(
            f"the verdict of round {past.number}: the rule gives another now, but it reads the "
            "chain's state, and only an archive node has that of the time"
        )
        return
    report.mismatches += [f"round {past.number}: {text}" for text in found]
    report.verdicts += 1


def _note_hidden(report: Report, hidden: list[Round]) -> None:
    """Counts the verdicts that are rightly sealed, and says why any could not be unsealed."""
    withheld = [past for past in hidden if past.withheld]
    report.sealed_verdicts = len(hidden) - len(withheld)
    if report.sealed_verdicts:
        why = (
            "the chartered time to view them is over"
            if report.unsealed_with
            else "that takes an edge's or an auditor's --key, or a run's secrets"
        )
        report.unchecked.append(
            f"the norms, distances, weights and flags of {report.sealed_verdicts} sealed verdicts, "
            f"which rest on e + 1 edges' votes: {why}"
        )
    if withheld:
        numbers = ", ".join(str(past.number) for past in withheld)
        report.unchecked.append(
            f"the verdict of round {numbers}, which could not be unsealed: {withheld[-1].withheld}"
        )
