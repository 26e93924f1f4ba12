"""Opens a sealed federation's rounds with their viewing keys, for the pages and the audit."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from eth_abi.exceptions import DecodingError

from fl_chain.chain.round_log import RoundLog, UnsealedLog
from fl_chain.deployment.viewing import KeySource, unseal
from fl_chain.errors import FlChainError, Refusal
from fl_chain.explorer.history import History, Round
from fl_chain.explorer.rule_check import rule_check
from fl_chain.node.storage import VIEWING, DiskStore
from fl_chain.node.viewing_keys import ViewingKeys
from fl_chain.protocol.ballot import SealedVerdict
from fl_chain.protocol.parameters import Seating
from fl_chain.protocol.viewing import ViewingKey
from fl_chain.protocol.weighing import Judge
from fl_chain.runs import SECRETS
from fl_chain.sharing.blobs import Blob

_RETRY_SECONDS = 30


class _ReadOnlyStore(DiskStore[Blob]):
    def __post_init__(self) -> None:
        """Neither makes the folder nor clears its drafts: a run may be writing to it."""


class KeysInFolder:
    """The viewing keys that a sealed simulation left in its run folder. They never expire."""

    name = f"the keys in the run's {SECRETS}/{VIEWING}"

    def __init__(self, keys: Path) -> None:
        self._keys = ViewingKeys(_ReadOnlyStore(keys, lambda blob: [blob], lambda blob: blob))

    @classmethod
    def find(cls, run: Path) -> "KeysInFolder | None":
        """None if the folder has no keys, or only another user may read them."""
        keys = run / SECRETS / VIEWING
        return cls(keys) if os.access(keys, os.R_OK) and keys.is_dir() else None

    def fetch(self, number: int, seating: Seating, log: RoundLog) -> ViewingKey:
        try:
            kept = self._keys.find(number, log.seal)
        except OSError as error:
            raise Refusal(f"cannot read the key of round {number}: {error.strerror}") from None
        if kept is None:
            raise Refusal(f"{SECRETS}/{VIEWING} has no key of round {number}")
        if kept.key.round != number or not log.is_opened_by(kept.key, seating):
            raise Refusal(f"the stored key of round {number} does not fit the chain")
        return kept.key

    def has_expired(self, sealed_at: int) -> bool:
        return False


@dataclass(frozen=True)
class _Attempt:
    """What came of trying to open a round. With neither of the first two, its key has expired."""

    verdict: SealedVerdict | None = None
    failure: str | None = None
    at: float = 0

    @property
    def is_stale(self) -> bool:
        return self.failure is not None and time.monotonic() > self.at + _RETRY_SECONDS


class Unsealer:
    """Unseals each round that has a verdict, with the `keys`; without any, it does nothing.

    It remembers what it has opened, so a history that has grown costs only its new rounds.
    """

    def __init__(self, keys: KeySource | None) -> None:
        self._keys = keys
        self._rule: Judge | None = None
        self._attempts: dict[tuple[bytes, bytes], _Attempt] = {}

    @property
    def wants_to_retry(self) -> bool:
        """Whether it is time to ask again for a key that was withheld."""
        return any(attempt.is_stale for attempt in self._attempts.values())

    def unseal(self, history: History) -> History:
        """Changes the history in place, and returns it."""
        if self._keys is None or not history.kind.sealed:
            return history
        history.unsealed_with, earlier, self._attempts = self._keys.name, self._attempts, {}
        for past in history.rounds.values():
            if past.brief.ballot_hash is None:
                continue
            # A reorganisation may give a round's number to another cohort, or another verdict.
            name = (past.brief.seal, past.brief.ballot_hash)
            if (attempt := earlier.get(name)) is None or attempt.is_stale:
                attempt = self._try(self._keys, history, past)
            self._attempts[name], past.withheld = attempt, attempt.failure
            if attempt.verdict:
                past.unseal(UnsealedLog(past.log, attempt.verdict))
        return history

    def _try(self, keys: KeySource, history: History, past: Round) -> _Attempt:
        try:
            if self._rule is None:
                with rule_check(history) as check:
                    self._rule = check.private()
            sealed_at = past.find("RoundSealed")[0].transaction.timestamp
            log = unseal(keys, self._rule, past.number, past.seating, past.log, sealed_at)
        except (FlChainError, DecodingError) as error:
            return _Attempt(failure=str(error), at=time.monotonic())
        except (ValueError, LookupError, ArithmeticError):  # whose text might quote a secret
            return _Attempt(failure="its events do not fit together", at=time.monotonic())
        return _Attempt(log.verdict if log else None)
