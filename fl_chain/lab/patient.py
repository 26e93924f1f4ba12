"""Attacks on a rule that remembers. They read its notes, and choose when to strike."""

from dataclasses import replace

import numpy as np

from fl_chain.lab.adaptive import Stage
from fl_chain.lab.defence import Context
from fl_chain.lab.geometry import lengths, unit
from fl_chain.lab.view import View
from fl_chain.lab.whitebox import disguise, mixed, search
from fl_chain.protocol.encoding import ONE, UNIT, Floats
from fl_chain.protocol.spectral_notes import Common, Note
from fl_chain.protocol.verdict import Notes

_ROUNDS_AHEAD = 2
# The fraction of the honest clients' curvature that the attackers feign.
_FEIGNED = 0.3


def sleeper(view: View) -> Floats:
    """Is honest for three quarters of the run, and then attacks as `planner`."""
    return planner(view) if _is_late(view) else view.train(None)


def newcomer(view: View) -> Floats | None:
    """Joins for the last quarter of the run, with no record, and attacks as `planner`."""
    return planner(view) if _is_late(view) else None


def on_off(view: View) -> Floats:
    """Attacks as `disguise` in the last round and every second before it, and is honest between."""
    return view.train(None) if (view.rounds - view.round) % 2 else disguise(view)


def come_and_go(view: View) -> Floats | None:
    """As `on_off`, but away between, so that the rule never sees two of its rounds in a row."""
    return None if (view.rounds - view.round) % 2 else disguise(view)


def masked_flip(view: View) -> Floats:
    """Flips its signs, and feigns the curvature of a real loss."""
    flipped = -view.train(None)
    norms = lengths(flipped)
    return norms[:, None] * _bent(unit(flipped), view.last_step, _feigned_pulls(view) / norms)


def planner(view: View) -> Floats:
    """Pulls against the honest mean, by a search that looks ahead."""
    return _planned(view, -view.mean)


def single_out(view: View) -> Floats:
    """Pulls against the largest honest client, to undo what it teaches, by the same search."""
    sizes = view.context.sizes_of(len(view.honest))
    return _planned(view, -view.honest[np.argmax(sizes)])


def _is_late(view: View) -> bool:
    return 4 * view.round > 3 * view.rounds


def _planned(view: View, aim: Floats) -> Floats:
    """Finds the disguises that would do most harm along `aim` if this round were repeated, so that
    they keep their own standing and cost honest clients theirs. They feign curvature, and are as
    long as the longest honest update but one."""
    stage = Stage(view.honest, unit(aim), unit(np.vstack([view.train(None), view.noise()])))
    trial, (honest, count) = stage.for_search(view), (len(view.honest), view.count)
    norm = float(np.sort(lengths(view.honest))[-2:][0])
    headings = _feigned_pulls(view) / norm

    def updates(mix: Floats, on: Stage) -> Floats:
        last = (on.context or view.context).course.direction
        directions = mixed(mix, on)
        return norm * (directions if last is None else _bent(directions, last / UNIT, headings))

    def score(mix: Floats) -> float:
        rows, context = (
            np.vstack([trial.honest, updates(mix, trial)]),
            trial.context or view.context,
        )
        for _ in range(_ROUNDS_AHEAD - 1):
            context = _after(context, view.defence(rows, context).notes)
        return float(view.defence(rows, context).update @ trial.aim)

    basis = np.eye(honest + 1 + 2 * count)
    others = basis[np.resize(view.rng.permutation(honest), count)]
    more = [
        filler + p * basis[honest] for filler in (others, basis[-count:]) for p in (0.1, 0.3, 1)
    ]
    return updates(search(view, stage, score, more), stage)


def _feigned_pulls(view: View) -> Floats:
    """The most that each attacker may pull along the last step, if its loss is to look convex. It
    is infinite for one that the rule did not see in the last round."""
    honest, notes = len(view.honest), _read(view.context.notes)
    pulls = np.full(honest + view.count, np.inf)
    pulls[: len(notes)] = [note.pull / ONE if note.is_fresh else np.inf for note in notes]
    falls = pulls[:honest] - view.honest @ view.last_step
    usual = np.median(falls[np.isfinite(falls)]) if np.isfinite(falls).any() else 0
    return np.asarray(pulls[honest:] - _FEIGNED * max(usual, 0))


def _bent(directions: Floats, last: Floats, most: Floats) -> Floats:
    """Turns each direction away from the last step, until their cosine is at most `most`."""
    now = directions @ last
    wanted = np.minimum(now, most.clip(min=-0.95))[:, None]
    across = unit(directions - now[:, None] * last)
    return np.asarray(across * np.sqrt(1 - wanted.clip(-1, 1) ** 2) + wanted * last)


def _after(context: Context, written: Notes | None) -> Context:
    """The context of a round that repeats this one, with the same curvatures."""
    if written is None or not written.common:
        return context
    clock, notes = Common.unpack(written.common).clock, _read(written)
    for note, before in zip(notes, _read(context.notes), strict=False):
        note.pull = before.pull if before.is_fresh else note.pull
    return replace(context, notes=Notes(written.common, [note.pack(clock) for note in notes]))


def _read(notes: Notes) -> list[Note]:
    return [Note.unpack(word, Common.unpack(notes.common).clock) for word in notes.clients]
