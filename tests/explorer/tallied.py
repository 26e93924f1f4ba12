"""Runs and live federations that have tallies."""

from contextlib import contextmanager

import numpy as np
import pytest
from torch import nn

import fl_chain
from fl_chain.simulation.tallies import LocalTallies
from fl_chain.tallies.topics import Topics
from fl_chain.tallies.validation import answer
from tests.promises.test_tallies import SURVEY, make_a_liar
from tests.tallies.sites import binary, hospital
from tests.tallies.tables import write_sites


def record_hospitals(folder):
    """A sealed run on a rare illness, which stops early. Edge 0 lies in its tallies."""
    data = fl_chain.load_data(write_sites(folder), label="outcome")
    start = LocalTallies.__init__

    def with_a_liar(tallies, federation):
        start(tallies, federation)
        make_a_liar(federation.edges[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalTallies, "__init__", with_a_liar)
        return fl_chain.simulate(
            lambda: nn.Linear(*data.schema.input_shape, data.schema.outputs),
            data,
            rounds=30,
            train={"rate": 1.0, "epochs": 3},
            distances="sealed",
            stop={"patience": 1, "metric": "auc"},
            out=folder / "run",
            progress=False,
        )


@contextmanager
def consortium(clients=7, own_score=None, **options):
    """Yields a federation that allows every kind of tally, and those tallies."""
    topics = Topics(SURVEY, scores=True, own_score=own_score)
    with fl_chain.LocalFederation(clients, topics=topics, **options) as federation:
        yield federation, LocalTallies(federation)


def train(federation):
    """Plays a round with the clients that are still enrolled."""
    enrolled = federation.contract.registry.membership().clients
    updates = np.random.default_rng(0).normal(1, 0.1, (len(federation.clients), 5))
    return federation.aggregate([u if id_ in enrolled else None for id_, u in enumerate(updates)])


def answers(sites, is_better=True):
    """These sites' answers on a rare illness. Their own score is 0.25."""
    rows = {site: hospital(np.random.default_rng(site), 300, -3.5) for site in sites}
    return {site: answer(binary(*own), is_better, 0.25) for site, own in rows.items()}
