"""Checks what only a run folder has: its signed transactions, its summary and its models."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from eth_hash.auto import keccak

from fl_chain.chain.node import created_address, from_hex, to_hex
from fl_chain.chain.outcomes import Outcome
from fl_chain.explorer.history import History, Round
from fl_chain.explorer.ledger import Signed, Transaction
from fl_chain.explorer.tally import Tally
from fl_chain.model_files import committed_hash
from fl_chain.runs import BEST, BEST_TRAINED, MODEL, SUMMARY, committed_path, read_summary


def folder_mismatches(history: History, folder: Path) -> Iterator[str]:
    yield from filter(None, map(_forged, history.ledger.transactions))
    yield from _summary_mismatches(history, folder)


def _forged(transaction: Transaction) -> str | None:
    """Describes how a run folder's entry departs from its signed bytes; None if it does not."""
    from eth_account import Account  # slow to import

    raw, hash_ = transaction.raw, transaction.hash
    assert raw is not None
    try:
        sender, signed = Account.recover_transaction(raw).lower(), Signed.decode(raw)
    except Exception:  # of many kinds, from three libraries
        return f"the transaction {hash_} is malformed"
    creates, target = signed.to == "0x", signed.to
    if creates:  # or one deployment's code could pass for another's
        target = to_hex(created_address(from_hex(sender), signed.nonce))
    claimed = (hash_, transaction.sender, transaction.creates, transaction.target)
    if (to_hex(keccak(raw)), sender, creates, target) != claimed:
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
        if [entry["round"] for entry in summary["rounds"]] not in (committed, committed[:-1]):
            yield f"{SUMMARY} has other rounds than the chain committed"
        for number, entry in reported.items():
            for key, value in _as_summarised(history.rounds[number]).items():
                if entry[key] != value:
                    yield f"round {number}: {SUMMARY} has {key} {entry[key]}, but the chain {value}"
        last = history.rounds[max(reported)].model_hash if reported else history.first_model
        for path in sorted({committed_path(folder), *folder.glob(MODEL)}):
            if summary["model_hash"] != (last or b"").hex() or committed_hash(path) != last:
                yield (
                    f"{path.name}, or its hash in {SUMMARY}, is not the last model that the run "
                    "committed"
                )
        yield from _validation_mismatches(history.scorings, summary, folder)
    except (LookupError, TypeError, ValueError) as error:
        yield f"{SUMMARY} does not fit the chain: {error}"


def _validation_mismatches(
    scorings: Mapping[int, Tally], summary: Mapping[str, Any], folder: Path
) -> Iterator[str]:
    """Holds the scores, the thresholds and the best model to the tallies of the summary's rounds.
    A summary of version 1 has none of these keys."""
    best = threshold = None
    for entry in summary["rounds"]:
        number = entry["round"]
        found = scorings[number].validation if number in scorings else None
        if entry.get("validation") != (found and asdict(found)):
            yield f"round {number}: {SUMMARY} has another validation than the chain's: {found}"
        threshold = found.threshold if found else None
        if found and found.is_best:
            model_hash = scorings[number].start_hash.hex()
            best = {"round": number, "model_hash": model_hash, "threshold": threshold}
    for key, value in (("best", best), ("threshold", threshold)):
        if summary.get(key) != value:
            yield f"{SUMMARY} has {key} {summary.get(key)}, but the chain {value}"
    paths = [path for name in (BEST, BEST_TRAINED) if (path := folder / name).exists()]
    if best and not paths:
        yield f"{folder} has no {BEST}"
    for path in paths:
        if best is None or committed_hash(path).hex() != best["model_hash"]:
            yield f"{path.name} is not the model that validation chose"


def _as_summarised(past: Round) -> Mapping[str, Any]:
    """What the summary's entry for a round must say. Sealed weights are left out, and so is whom
    the crowd floor capped in version 1, whose chain does not say."""
    log, outcomes = past.brief, past.outcomes
    shows_capped = not past.is_hidden and past.seating.kind.version > 1
    return {
        "invited": list(past.seating.ids),
        "flagged": outcomes.ids(Outcome.FLAGGED),
        "rejected": outcomes.ids(Outcome.REJECTED),
        "absent": outcomes.ids(Outcome.ABSENT),
        "named": sorted(log.named),
        **({} if past.is_hidden else {"shares": outcomes.weight_fractions}),
        **({"capped": outcomes.capped} if shows_capped else {}),
        "filtering": log.filtering,
        "model_hash": (past.model_hash or b"").hex(),
    }
