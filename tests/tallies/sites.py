"""Made-up sites, and the schema's questions answered in the open."""

import numpy as np

from fl_chain.curves import auc, by_level
from fl_chain.protocol.parameters import Thresholds
from fl_chain.scores import Evaluation, Scores
from fl_chain.tallies.form import BINS, LARGEST, SEGMENTS, Answer, Totals
from fl_chain.tallies.scales import Column, Question, Statistics


def random_answer(rng, form):
    def numbers(count):
        sizes = 2.0 ** rng.integers(0, 53, count)
        return np.clip(rng.uniform(-1, 1, count) * sizes, 1 - LARGEST, LARGEST - 1).astype(int)

    curves = rng.integers(0, 2 ** rng.integers(1, 16), (2, SEGMENTS, BINS))
    return Answer(
        [int(rng.integers(options)) for options in form.choices],
        numbers(form.counts).tolist(),
        curves if form.has_curves else None,
    )


def binary(log_odds, labels):
    """A site's evaluation of a model that gives these log odds for the second class."""
    labels = np.asarray(labels, np.int64)
    loss = np.logaddexp(0, np.where(labels == 1, -log_odds, log_odds)).mean()
    accuracy = ((log_odds > 0) == labels).mean()
    scores = Scores(loss=loss, accuracy=accuracy, auc=auc(*by_level(log_odds, labels == 1)))
    return Evaluation(scores, len(labels), np.stack([-log_odds, log_odds], 1), labels)


def hospital(rng, rows, base):
    """Log odds around `base`, and labels that follow them."""
    log_odds = rng.normal(base, 1.5, rows)
    return log_odds, rng.random(rows) < 1 / (1 + np.exp(-log_odds))


def statistics(*columns, class_counts=()):
    def column(values):
        known = values[~np.isnan(values)]
        if not len(known):
            return Column(None, 0, True)
        return Column(known.mean(), known.std() * (np.ptp(known) > 0), len(known) < len(values))

    return Statistics(class_counts, list(map(column, columns)))


def survey(sites, liars=(), hostile=None):
    """Plays every question. Each of `liars` makes its answer from the question. Gives the outcome,
    and all that was opened on the way."""
    thresholds = Thresholds.of(len(sites) + len(liars), hostile=hostile)
    step, opened = Question(bytes(32), len(sites[0].columns), len(sites[0].class_counts)), []
    while isinstance(step, Question):
        answers = [*map(step.answer, sites), *(liar(step) for liar in liars)]
        for answer in answers:
            step.form.vector(answer)  # or the edges would leave it out
        opened.append(Totals.plain(step.form, answers, answers if step.has_counts else []))
        step = step.after(opened[-1], thresholds)
    return step, opened
