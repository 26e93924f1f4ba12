"""A deployed party's consent to each round, by its own copy of the federation's file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from eth_hash.auto import keccak

from fl_chain.chain.roster import Enrolment
from fl_chain.chain.state import Status
from fl_chain.deployment.differences import (
    Difference,
    describe,
    enrolment_differences,
    settings_differences,
    terms_differences,
)
from fl_chain.deployment.party import Party
from fl_chain.errors import InputError, Refusal
from fl_chain.files import write_durably
from fl_chain.protocol import codec
from fl_chain.protocol.identity import hash_words
from fl_chain.protocol.parameters import Address
from fl_chain.protocol.server_step import PLAIN, ServerStep
from fl_chain.tallies.topics import Topics

# A change of enrolment reaches the draws with the second model that is committed after it.
_COMMITS_OF_GRACE = 2


@dataclass(frozen=True)
class _Approval:
    """The last round that a party approved. `terms` names all that was checked of it, and
    `enrolment` its clients. `enrolled_at` is the count of commits when those last were the file's.
    `model` is the hash of the model that it trained on, after so many `commits`, and `step` is how
    it moves that. `seatings` are the hashes of its members and terms, and of the round's before.
    """

    terms: bytes
    enrolment: bytes
    enrolled_at: int
    auditors: tuple[Address, ...]
    edges: tuple[Address, ...]
    model: bytes
    step: ServerStep = PLAIN
    commits: int = 0
    seatings: tuple[bytes, ...] = ()


class FileConsent:
    """Approves a round only if the terms that it opened with are those of the party's file,
    and its model was committed by edges that the party knows.

    Two things outlive a replaced file, and a restart. A round that was approved stays so, as edges
    must be able to finish it. And the enrolment agreed to before stays acceptable for two commits,
    since the roster's change does not reach a round that is under way, or the next draw.
    """

    def __init__(self, party: Party, folder: Path) -> None:
        self._party, self._path = party, folder / "approved.json"
        self._enrolment: tuple[object, list[Enrolment]] = (None, [])
        try:
            self._last = codec.loads(_Approval, self._path.read_bytes())
        except FileNotFoundError:
            self._last = _Approval(b"", b"", 0, (), (), b"")
        except Refusal as damage:
            raise InputError(f"cannot read {self._path}, so delete it: {damage}") from None

    def approve(self, status: Status) -> Sequence[Address]:
        file, last = self._party.file, self._last
        if (checked := self._check_terms(status, last.terms)) is None:
            return last.auditors
        self.check_model(status)
        edges = tuple(edge.account for edge in status.seating.edges)
        auditors, step = tuple(file.auditors), file.server_step
        seatings = (status.seating_hash, *last.seatings[:1])
        approval = _Approval(
            *checked, auditors, edges, status.model_hash, step, status.commits, seatings
        )
        write_durably(self._path, codec.dumps(approval))
        self._last = approval
        return approval.auditors

    def topics(self) -> Topics:
        return self._party.file.topics

    def approve_tally(self, status: Status) -> Topics:
        """A model's tally has the members of the round that committed it, whose approval lasts."""
        if not status.commits or status.seating_hash not in self._last.seatings:
            self._check_terms(status, b"")
        return self.topics()

    def is_auditor(self, account: Address) -> bool:
        return account in self._party.file.auditors

    def server_step(self, status: Status) -> ServerStep:
        return self._last.step if status.phase.running else self._party.file.server_step

    def check_model(self, status: Status) -> None:
        """The owner could seat edges of its own for one round, and have them commit a trap.

        A commit takes e + 1 votes, so with at most e strangers a known edge voted. That edge made
        this same check of the model before, so the last commit is the only one to look at.
        """
        file = self._party.file
        # Those edges could also commit the same model again, with a last step and a memory of
        # their choice.
        is_known = (status.model_hash, status.commits) == (self._last.model, self._last.commits)
        if is_known or status.model_hash == file.plan.trusted_model:
            return
        if (seating := self._party.contract.committers(status)) is None:
            return
        strangers = self.strangers_among(edge.account for edge in seating.edges)
        if strangers > seating.thresholds.faulty:
            raise Refusal(
                f"the model comes from a round with {strangers} edges that are not in the file. If "
                f'you trust those, add trusted_model = "{status.model_hash.hex()}" at the top of '
                f"{file.path}"
            )

    def strangers_among(self, edges: Iterable[Address]) -> int:
        """How many of these edges are neither in its file nor of the last approved round."""
        known = {*self._last.edges, *(edge.account for edge in self._party.file.edges)}
        return sum(edge not in known for edge in edges)

    def _check_terms(self, status: Status, approved: bytes) -> tuple[bytes, bytes, int] | None:
        """Raises `Refusal` unless the members and the terms are the file's. Gives the first fields
        of an `_Approval`, or None if the terms are those `approved` already."""
        file, last, counts = self._party.file, self._last, status.seating.thresholds
        clients, settings_hash = self._terms_of(status)
        words = (word for client in clients for word in (client.account, client.size))
        enrolment = hash_words(counts.clients, counts.hostile, *words)
        round_ = (status.seating.contract, status.round, status.opened_at, status.seating_hash)
        if (terms := hash_words(*round_, enrolment, settings_hash)) == approved:
            return None

        found = enrolment_differences(file, counts, clients)
        enrolled_at = last.enrolled_at if found else status.commits
        if enrolment == last.enrolment and status.commits <= enrolled_at + _COMMITS_OF_GRACE:
            found = []
        found += terms_differences(file, status.seating)
        if not keccak(file.agreed()).startswith(settings_hash):
            other = Difference("settings", "the round opened under other settings or auditors")
            found += settings_differences(file, self._party.contract.registry.settings()) or [other]
        if found:
            raise Refusal(f"{file.path} differs from the round: {describe(found)}")
        return terms, enrolment, enrolled_at

    def _terms_of(self, status: Status) -> tuple[list[Enrolment], bytes]:
        """The enrolment that a round came from, and the start of its settings' hash. The latest
        would not do: the owner could amend, open a round, and amend back."""
        roster, seating = self._party.contract.registry, status.seating
        seated = list(map(Enrolment, seating.clients, seating.sizes))
        if seating.kind.version == 1:  # it keeps no history, so the latest must do
            latest = list(roster.membership().clients.values())
            is_drawn = len(latest) > len(seated) and set(seated) <= set(latest)
            return latest if is_drawn else seated, keccak(roster.settings())
        origin = roster.origin(status.seating_index)
        if origin["enrolled"] == len(seated):
            return seated, origin["settingsHash"]
        # Thousands of clients take many calls, so they are read again only after an amendment.
        name = (origin["amendment"], origin["enrolled"])
        if self._enrolment[0] != name or not set(seated) <= set(self._enrolment[1]):
            self._enrolment = name, roster.enrolment(status.seating_index)
        if not set(seated) <= set(self._enrolment[1]):
            raise Refusal("the chain changed while its enrolment was read")
        return self._enrolment[1], origin["settingsHash"]
