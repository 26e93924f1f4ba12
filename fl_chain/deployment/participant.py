"""A deployed client in one federation's rounds: it trains, scores and saves the models."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fl_chain.chain.outcomes import OUTCOME_EVENTS, Outcome, Outcomes
from fl_chain.chain.state import Phase, Status
from fl_chain.chain.tallies import Standing
from fl_chain.config.settings import Settings
from fl_chain.deployment.admission import check_first_model, check_version_1
from fl_chain.deployment.client_tallies import ClientTallies
from fl_chain.deployment.consent import FileConsent
from fl_chain.deployment.output import save_output
from fl_chain.deployment.party import Party
from fl_chain.deployment.sizes import weights_by_size
from fl_chain.deployment.training import client_workload, owners_workload
from fl_chain.deployment.watermarks import bound_hash, news_of_mark, own_key
from fl_chain.errors import InputError, Refusal, UnusableUpdate
from fl_chain.files import FileBlob
from fl_chain.learning.randomness import seeded
from fl_chain.learning.sites import BudgetSpent, Site, local_update
from fl_chain.model_files import keep_base, read_tensors
from fl_chain.node.client import Client
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.encoding import Floats
from fl_chain.protocol.model import Model, Pin
from fl_chain.protocol.tensor_file import Tensors, sha256_of
from fl_chain.protocol.upload import Invitation
from fl_chain.tallies.form import Answer
from fl_chain.training.protections import Marking, protect
from fl_chain.training.validation import Best
from fl_chain.training.workload import Workload

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClientOptions:
    """What a client brings: its own settings, and perhaps the file of a watermark key. A
    `reproducible` client trains with a simulation's randomness, which anyone can regenerate."""

    settings: Sequence[Mapping[str, Any]]
    mark: Path | None = None
    reproducible: bool = False

    @property
    def has_data(self) -> bool:
        return any("data.source" in layer for layer in self.settings)


class Participant:
    """Follows the chain for one client, and trains and uploads once in each round."""

    def __init__(
        self,
        party: Party,
        client: Client,
        own: ClientOptions,
        folder: Path,
        consent: FileConsent,
        tallies: ClientTallies | None,
    ) -> None:
        self._party, self._client, self._own, self._folder = party, client, own, folder
        self.id, self._consent, self._tallies = party.client_id(), consent, tallies
        # One that has uploaded before has made these checks, or joined under version 1.
        self._is_admitted = client.upload is not None
        if not self._is_admitted:
            check_version_1(party)
        self._trained: tuple[Invitation, Floats] | None = None
        self._key = own_key(party, own.mark) if own.mark else None
        self._load(party.file.settings(own.settings))
        self._done: Invitation | None = None
        self._unreported: int | None = None
        self._model: Model | None = None

    def follow(self, status: Status) -> WholeModel | None:
        """Acts on the chain's latest status: logs how the last round went, and takes part in a new
        one. Returns the final model once that is confirmed, and None until then."""
        if self._unreported and (self._unreported < status.round or not status.phase.running):
            self._report(self._unreported)
            self._unreported = None
        invited = self._party.identity.address in status.seating.clients
        due = status.phase == Phase.RECORDING and invited and status.invitation != self._done
        stopped_early = False
        if (tallies := self._tallies) and self._party.file.topics.scores:
            try:
                tallies.answer_scores(self._score)
            except Refusal as trouble:  # which must not keep it from training
                logger.warning("%s", trouble)
            stopped_early = tallies.has_stopped(status)
            if (status.finished or tallies.may_stop()) and tallies.is_pending(status):
                return None
        if not (due or status.finished or stopped_early) or not any(status.model_hash):
            return None
        confirmed = self._party.contract.confirmed(status, self._party.finality)
        if confirmed is None or confirmed.invitation != status.invitation:
            return None
        if status.finished or stopped_early:
            # The contract does not know of an early stop, so one edge could still open rounds.
            if confirmed.phase.running and not stopped_early:
                return None
            if (final := self._committed(status)).layout.base:
                self._consent.check_model(status)  # or strangers could have it fetch any file
            return self._workload.whole(final)
        try:
            self._take_part(status)
        except BudgetSpent:
            raise
        except InputError as reason:
            logger.error("round %d: sitting it out, as %s", status.round, reason)
        self._done = status.invitation
        return None

    def save(self, out: Path, final: WholeModel) -> None:
        """Saves the final model, with the best, the schema and every model's scores."""
        status = self._party.contract.status()
        found = self._tallies.trusted_validations() if self._tallies else {}
        last, best = found.get(status.commits), None
        summary: dict[str, Any] = {
            "threshold": last.threshold if last else None,
            "validation": [{"round": number, **asdict(own)} for number, own in found.items()],
        }
        if self._tallies and (standing := self._tallies.standing).best in found:
            summary["best"] = {"round": standing.best, "threshold": found[standing.best].threshold}
            best = self._workload.whole(self._earlier(standing.best_model, status))
            logger.info("the best model is number %d: %s", standing.best, found[standing.best])
        schema, settings = self._workload.schema, self._settings
        save_output(out, final=final, best=best, schema=schema, settings=settings, summary=summary)

    def _score(self, tally: Status, standing: Standing) -> Answer | None:
        """Scores a committed model on the rows that it keeps back, if it would train on that."""
        status = self._party.contract.status()
        try:
            self._follow_settings()
            if (validator := next(iter(self._workload.validators), None)) is None:
                return None
            self._admit(status)
            self._take_up(model := self._earlier(tally.model_hash, status))
        except InputError as reason:
            logger.error("model %d: not scoring it, as %s", tally.commits, reason)
            return None
        best = Best(standing.best, partial(self._earlier, standing.best_model, status))
        return validator.answer_or_decline(
            model, tally.commits, best if best.commits else None, "it"
        )

    def _take_part(self, status: Status) -> None:
        """Trains and uploads, or resends the upload that it has signed for this round."""
        party, client = self._party, self._client
        if status.now > status.invitation.upload_by:
            raise UnusableUpdate("the deadline for uploads has passed")
        # A refusal is tried again until the deadline: its operator may bring a new file by then.
        try:
            self._consent.approve(status)
        except Refusal as objection:
            raise Refusal(f"not training, as {objection}") from None
        self._admit(status)
        if client.has_signed(status.round):
            client.resend(status)
        else:
            update = self._update(status)
            if (later := party.contract.status()).invitation != status.invitation:
                raise UnusableUpdate("the round ended while it trained: ask for a later deadline")
            client.submit(update, later)
        self._unreported = status.round
        logger.info("round %d: uploaded", status.round)

    def _committed(self, status: Status) -> Model:
        """The committed model, which it downloads only once."""
        if self._model is None or self._model.hash != status.model_hash:
            self._model = self._client.fetch_model(status)
        return self._model

    def _earlier(self, model_hash: bytes, status: Status) -> Model:
        """Any model that the edges have committed."""
        if model_hash == status.model_hash:
            return self._committed(status)
        return self._client.fetch_earlier(model_hash, status)

    def _admit(self, status: Status) -> None:
        if not self._is_admitted:
            current = partial(self._committed, status)
            firsts = self._first_models(current)
            check_first_model(self._party, firsts, lambda: self._differs(current()))
            self._is_admitted = True

    def _follow_settings(self) -> Settings:
        """The settings that the file has now, under which its data and its model are loaded."""
        if (settings := self._party.file.settings(self._own.settings)) != self._settings:
            self._load(settings)
        return settings

    def _take_up(self, model: Model) -> None:
        if learner := self._workload.learner:  # under version 1, each site guessed for itself
            began_as = self._party.contract.lineage[0].kind.version
            learner.adopt_objective(model, may_guess=began_as == 1)
            learner.load(model)  # here, a base that no edge gives is asked for again

    def _first_models(self, current: Callable[[], Model]) -> Iterator[Model]:
        """What the seed gives: with this client's data, and as an owner without any makes it."""
        yield from self._workload.first_models(current)
        file = self._party.file
        with suppress(InputError):
            owners = owners_workload(file.settings(), file.plan.declared_schema, False)
            yield from owners.first_models(current)

    def _differs(self, current: Model) -> str:
        """Says so if the federation's frozen base is not this client's own."""
        pin, own = current.layout.base, self._workload.first.layout.base
        if pin is None or own is None or pin == own:
            return ""
        return (
            f": it pins the frozen base {pin.hash}, but this client's is {own.hash}, so check that "
            "it loads the same pretrained weights, in the same revision and type"
        )

    def _fetched_base(self, pin: Pin) -> Tensors:
        """Gets a base that the client's own code does not give, from an edge and only once."""
        path = self._folder / "base.safetensors"
        if path.exists() and sha256_of([FileBlob(path)]).hex() == pin.hash:
            return read_tensors(path)[0]
        logger.info("fetching the frozen base, of %d bytes, which is not its own", pin.size)
        return keep_base(path, self._client.fetch_base(pin))

    def _update(self, status: Status) -> Floats:
        """Returns this round's update, trained under the settings that the file has now."""
        settings = self._follow_settings()
        # Kept for another try in this round only. After an abort the model is the same, but the
        # same update again would let others measure it in new directions.
        if self._trained is None or self._trained[0] != status.invitation:
            model, workload = self._committed(status), self._workload
            self._take_up(model)
            if workload.test is not None:
                with seeded(settings.seed):
                    logger.info(
                        "model %d: %s",
                        status.commits,
                        ", ".join(workload.scores(model, status.commits).shown()),
                    )
            elif workload.flower and status.commits:
                with seeded(settings.seed):  # a ServerApp's test data is not a client's to read
                    whole = workload.whole(model)
                    scores = workload.flower.scores(whole, status.commits, centrally=False)
                logger.info(
                    "model %d: %s", status.commits, ", ".join(scores.shown()) or "no scores"
                )
            if self._private:
                # The file's count may be out of date, and the chain's is 0 while the owner pauses.
                self._private.rounds = max(settings.rounds, status.models)
            update = local_update(self._site, model, settings.seed, self.id, status.commits)
            self._trained = status.invitation, update
            if self._key and (learner := workload.learner):
                logger.info("%s", news_of_mark(self._party, self._key, learner, model, status))
            if self._accountant:
                logger.info("%g nats of each example are let out so far", self._accountant.spent)
            if account := self._private and self._private.account:
                logger.info(
                    "trained with a noise multiplier of %g; epsilon %.2f of %g is spent",
                    account.history[-1].noise_multiplier,
                    account.spent,
                    account.epsilon,
                )
        return self._trained[1]

    def _load(self, settings: Settings) -> None:
        """Loads the client's data and model, and builds its site with its protections."""
        schema = self._party.file.plan.declared_schema
        workload = client_workload(settings, schema, self.id, self._own.has_data)
        if workload.learner:
            workload.learner.base.fetch = self._fetched_base
        for note in workload.notes:
            logger.info("%s", note)
        for warning in workload.warnings:
            logger.warning("%s", warning)
        if self._party.file.topics.scores and not any(workload.validators):
            why = "it has too few examples" if settings.answers("scores") else "of its own settings"
            logger.warning(
                "this client scores no model, because %s: see `validation` and `tallies`", why
            )
        mark = Marking(self._key, bound_hash(self._party, self._key)) if self._key else None
        kept = self._folder
        if workload.flower:
            workload.flower.keep_state(kept)
        protected = protect(
            workload.sites[0], workload, settings, kept / "leakage", mark, kept / "privacy.json"
        )
        if protected.private:
            remedy = "enrol as a new client, which spends a second budget on the same data"
            protected.private.account.check_covers(self._rounds_taken_part(), remedy)
        file = self._party.file
        if (
            protected.private
            and file.settings().privacy.epsilon is None
            and settings.rule != "mean"
        ):
            logger.warning(
                "this client sets privacy.epsilon, and the federation's file does not: unless more "
                "than f clients add noise, the rule %s will flag it for the length of its updates",
                settings.rule,
            )
        if weight := weights_by_size(file).get(self._party.identity.address):
            logger.info("by its registered size, this client has %s", weight)
        self._accountant, self._private = protected.accountant, protected.private
        self._settings: Settings = settings
        self._workload: Workload = workload
        self._site: Site = protected.site
        self._trained = None

    def _rounds_taken_part(self) -> int:
        """Counts the rounds that recorded an upload of this client, under any of its keys. The
        chain knows them even if the client's state is lost."""
        rounds = (past for contract in self._party.contract.lineage for past in contract.rounds())
        return sum(self.id in map(past.seating.id_of, past.recorded) for past in rounds)

    def _report(self, number: int) -> None:
        """Logs what became of this client's update in a round that is over."""
        contract = self._party.contract
        past = contract.past(number)
        log = contract.log(past, *OUTCOME_EVENTS, "RoundAborted")
        own = Outcomes(past.seating, log).of(self._party.identity.address)
        if log.abort_reason:
            text = f"aborted, as {log.abort_reason}"
        elif own is None or own.outcome == Outcome.ABSENT:
            text = "its upload came too late to count"
        elif own.outcome == Outcome.REJECTED:
            text = f"its update was rejected: {own.rejection}"
        elif own.outcome == Outcome.FLAGGED:
            text = "its update was flagged as an outlier"
            text += "" if own.score is None else f", with a score of {own.score:.1f}"
        elif own.weight_fraction is None:
            text = "its update was accepted; its weight is sealed"
        else:
            text = f"its update had {own.weight_fraction:.1%} of the weight"
            text += "; the crowd floor capped it, to hide it among the others" * own.is_capped
        logger.info("round %d: %s", number, text)
