"""What the pages show of a history's tallies. No key is needed for any of it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fl_chain.chain.node import to_hex
from fl_chain.explorer.history import History
from fl_chain.explorer.tally import Tally
from fl_chain.protocol.parameters import Seat
from fl_chain.scores import Scores


@dataclass(frozen=True)
class Stopping:
    """When a run ends: once it has so many `models`, or `patience` have followed the best."""

    patience: int
    models: int

    @classmethod
    def of(cls, patience: object, models: object) -> "Stopping | None":
        """None unless both are whole numbers: they come from what an owner wrote."""
        if isinstance(patience, int) and isinstance(models, int):
            return cls(patience, models)
        return None

    @classmethod
    def on_chain(cls, history: History) -> "Stopping | None":
        """From the roster's settings, which a simulation leaves empty."""
        try:
            patience = json.loads(history.amendment["settings"])["stop.patience"]
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        return cls.of(patience, history.amendment["terms"]["models"])

    def has_stopped_early(self, history: History) -> bool:
        standing, last = history.standing, next(reversed(history.tallies.values()), None)
        is_running = last and not (last.committed or last.brief.abort_reason)
        is_scored = not is_running and standing.asked >= history.commits
        is_early = history.commits < self.models
        return is_scored and is_early and standing.is_out_of_patience(self.patience)


@dataclass(frozen=True)
class Column:
    """One kind of score. A user's own may have a built-in one's `name`, but never its `form`."""

    name: str
    form: str

    def value(self, tally: Tally) -> float | None:
        figures = tally.validation.scores.figures() if tally.validation else []
        return next((v for name, form, v in figures if Column(name, form) == self), None)

    def points(self, tallies: Sequence[Tally]) -> list[tuple[int, float]]:
        """Its value by round, for a chart."""
        return [(t.round, v) for t in tallies if t.round and (v := self.value(t)) is not None]


def columns(tallies: Sequence[Tally]) -> list[Column]:
    """The scores that any of these tallies has. Those for a rare class lead."""
    scores = [tally.validation.scores for tally in tallies if tally.validation]
    known = [Column(n, form) for own in scores for n, form, v in own.figures() if v is not None]
    built_in = [Column(name, form) for name, form, _ in Scores().figures()]
    return list(dict.fromkeys([*filter(set(known).__contains__, built_in), *known]))


def sites(tally: Tally) -> dict[str, list[str]]:
    """The accounts of the invited sites, by what became of their answers."""
    found: dict[str, list[str]] = {}
    for seat in sorted(tally.seating.seats, key=tally.seating.id_of):
        found.setdefault(_state(tally, seat), []).append(to_hex(tally.seating.account_of(seat)))
    return dict(sorted(found.items(), key=lambda item: item[0] != "answered"))


def _state(tally: Tally, seat: Seat) -> str:
    if not tally.brief.has_cohort:
        return "recorded" if seat in tally.log.manifest_hashes else "not recorded yet"
    if seat not in tally.brief.cohort:
        return "absent"
    if not tally.is_measured:
        return "uploaded"
    return "answered" if seat in tally.valid else "declined, or broke the form"


def edge_rows(tally: Tally) -> Iterator[dict[str, Any]]:
    """The edges that were named in a tally, or voted against its result."""
    named, votes = (
        {log.args["edge"]: log for log in tally.find(name)} for name in ("EdgeNamed", "ResultVoted")
    )
    for edge, keys in enumerate(tally.seating.edges):
        vote = votes.get(edge)
        dissents = vote and tally.result_hash not in (None, vote.args["resultHash"])
        if dissents or edge in named:
            yield {
                "account": to_hex(keys.account),
                "named": named.get(edge),
                "vote": dissents and vote,
            }
