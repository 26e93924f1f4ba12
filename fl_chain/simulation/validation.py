"""Validates a simulation's models across its sites, and keeps the best."""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from fl_chain.errors import InputError
from fl_chain.lab.false_reports import voting_against
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import ClientId
from fl_chain.simulation.records import RoundRecord, best_of
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.tallies import TallyScores
from fl_chain.tallies.form import Answer, fewest_sites
from fl_chain.training.validation import Best, Validator, check_metric


def check_validation(
    settings: SimulationSettings, validators: Sequence[Validator | None], first: Model
) -> None:
    """Refuses settings of `stop` that these sites could never act on."""
    able, needed = list(filter(None, validators)), fewest_sites(settings.thresholds)
    if settings.stop.is_set and len(able) < needed:
        raise InputError(
            f"stop.* needs {needed} sites that keep rows back, but only {len(able)} have enough: "
            f"raise validation, which is {settings.validation}"
        )
    if settings.stop.is_set:
        check_metric(able, first, settings.stop)


def is_out_of_patience(records: Sequence[RoundRecord], patience: int | None) -> bool:
    """Whether so many scored models have followed the best."""
    best = best_of(records)
    later = [r for r in records if best and r.validation and r.round > best.round]
    return patience is not None and len(later) >= patience


class Validating:
    """Has the sites score each model. `best` is the best so far, and `attackers` vote against what
    their own rows say."""

    def __init__(
        self,
        validators: Sequence[Validator | None],
        tally: TallyScores,
        attackers: Collection[ClientId],
        best: Model | None,
    ) -> None:
        self._validators, self._tally, self._attackers = validators, tally, set(attackers)
        self.best = best

    def score(
        self, model: Model, record: RoundRecord, earlier: Sequence[RoundRecord]
    ) -> RoundRecord:
        """Adds the validation of `model` to its round's record."""
        start, chosen, kept = time.perf_counter(), best_of(earlier), self.best
        best = Best(earlier.index(chosen) + 1, lambda: kept) if chosen and kept else None
        answers = {id_: self._answer(id_, model, len(earlier) + 1, best) for id_ in record.invited}
        if (validation := self._tally(answers)) and validation.is_best:
            self.best = model
        seconds = {**record.seconds, "validation": time.perf_counter() - start}
        return replace(record, validation=validation, seconds=seconds)

    def _answer(
        self, id_: ClientId, model: Model, commits: int, best: Best | None
    ) -> Answer | None:
        if (validator := self._validators[id_]) is None:
            return None
        answer = validator.answer_or_decline(model, commits, best, f"client {id_}")
        return voting_against(answer) if answer and id_ in self._attackers else answer
