"""A deployed client's part in tallies: it answers what its own file lists, and logs the scores."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fl_chain.chain.state import Phase, Status
from fl_chain.chain.tallies import Standing, TalliesContract
from fl_chain.deployment.consent import FileConsent
from fl_chain.deployment.party import Party
from fl_chain.errors import Refusal
from fl_chain.node.storage import TALLIES, uploads_on_disk
from fl_chain.node.tally_client import TallyClient
from fl_chain.node.transport import TallyTransport, Transport
from fl_chain.protocol.upload import Invitation
from fl_chain.tallies import validation
from fl_chain.tallies.form import Answer, Form
from fl_chain.tallies.scales import Statistics
from fl_chain.tallies.validation import Validation

logger = logging.getLogger(__name__)

# Gives a site's answer on the model that a tally is about, or None to decline.
Score = Callable[[Status, Standing], Answer | None]


class ClientTallies:
    """Follows a federation's tallies for one client."""

    def __init__(
        self,
        party: Party,
        contract: TalliesContract,
        link: Transport,
        consent: FileConsent,
        folder: Path,
    ) -> None:
        self._party, self._contract, self._consent = party, contract, consent
        transport = TallyTransport(link, party.contract.address)
        store = uploads_on_disk(folder / TALLIES)
        self._client = TallyClient(party.identity, contract, transport, store)
        self._done: Invitation | None = None
        self._status = contract.status()
        self._unlogged_block = self._status.block
        self._unasked_since: tuple[int, float] | None = None
        self.standing = contract.standing(self._status)

    def answer_survey(self, statistics: Statistics | None) -> None:
        """Answers the schema's question, if one is open. Without `statistics` it declines."""
        if self._is_due(status := self._refresh()) and not status.commits:
            question = self._client.question(self._consent.approve_tally(status).survey, status)
            self._submit(
                question.form, lambda: question.answer(statistics) if statistics else None, status
            )

    def answer_scores(self, score: Score) -> None:
        """Scores the committed model, if its tally is open."""
        if self._is_due(status := self._refresh()) and status.commits:
            if not self._consent.approve_tally(status).scores:
                raise Refusal("not scoring the model, as its file asks for no validation")
            self._submit(validation.FORM, partial(score, status, self.standing), status)

    def trusted_validations(self) -> dict[int, Validation]:
        """Each model's scores; none if the last came from edges that may have been the owner's.
        The contract has dropped any earlier best model of such edges."""
        found = self._party.contract.validations()
        strangers = self._consent.strangers_among(self._contract.judges(self._status))
        if strangers <= self._status.seating.thresholds.faulty:
            return found
        logger.warning("saving no best model or threshold: %d unknown edges chose them", strangers)
        return {}

    def has_stopped(self, federation: Status) -> bool:
        """Whether the run has ended for want of a better model."""
        patience = self._consent.topics().patience
        return self.standing.has_stopped(self._status, federation, patience)

    def may_stop(self) -> bool:
        """Whether one more model that is no better would end the run. A client then waits for its
        scores, even if an edge opens the next round at once."""
        return self.standing.is_out_of_patience(self._consent.topics().patience, more=1)

    def is_pending(self, federation: Status) -> bool:
        """Whether the last model's scores are still to come, or to become final. It gives up on a
        tally that no edge starts."""
        status = self._status
        if status.phase.running or self.standing.asked >= federation.commits:
            return not status.has_ended(self._contract.confirmed(status, self._party.finality))
        if self._unasked_since is None or self._unasked_since[0] != federation.commits:
            self._unasked_since = federation.commits, time.monotonic()
        return time.monotonic() < self._unasked_since[1] + federation.seating.deadlines.relay

    def _refresh(self) -> Status:
        """Reads the chain, and logs any new scores."""
        earlier, status = self._status, self._contract.status()
        if (status.invitation, status.phase) != (earlier.invitation, earlier.phase):
            self.standing = self._contract.standing(status)
            # A reorganisation may shorten the chain.
            first = min(self._unlogged_block, status.block)
            for commits, found in self._contract.validations(status, first).items():
                logger.info("model %d: validation: %s", commits, found)
            self._unlogged_block = status.block + 1
        self._status = status
        return status

    def _is_due(self, status: Status) -> bool:
        if status.phase != Phase.RECORDING or status.invitation == self._done:
            return False
        is_invited = self._party.identity.address in status.seating.clients
        if not is_invited or status.now > status.invitation.upload_by:
            return False
        final = self._contract.confirmed(status, self._party.finality)
        return final is not None and final.invitation == status.invitation

    def _submit(self, form: Form, answer: Callable[[], Answer | None], status: Status) -> None:
        self._client.submit(form, answer, status)
        self._done = status.invitation
        logger.info("%s: uploaded", status.name)
