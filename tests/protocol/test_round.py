"""`play_round`, which does no I/O, against real clients, edges and contracts."""

import numpy as np
import pytest

from fl_chain import LocalFederation, RoundFailed
from fl_chain.chain.round_log import RoundLog
from fl_chain.protocol import upload
from fl_chain.protocol.encoding import Encoded, encode
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.round import Contribution, play_round
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.sealing import hash_records, hash_seal
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.server_step import PLAIN, Trajectory


@pytest.fixture
def drawn(monkeypatch):
    """The seeds that clients draw, by the context of their upload. Their boxes repeat too, as the
    seal, and with it every pad and share of zero, depends on those."""
    seeds, boxes, draw, seal = {}, {}, Seeds.draw, Seeds.seal
    monkeypatch.setattr(
        Seeds, "seal", lambda s, c, key: boxes.setdefault((s.context, key), seal(s, c, key))
    )
    monkeypatch.setattr(Seeds, "draw", lambda *a: seeds.setdefault(a[0], draw(*a)))
    return seeds


def begin(federation, updates, drawn):
    """Starts a real round, and gives the arguments that play the same one without I/O."""
    federation.begin(updates)
    status = federation.contract.status()
    clients = {
        seat: Contribution(
            federation.clients[id_].identity,
            updates[id_],
            drawn[status.seating.context(status.round, seat)],
        )
        for seat, id_ in enumerate(status.seating.ids)
        if updates[id_] is not None
    }
    state = federation.edges[0].state
    start = Trajectory(
        federation.clients[0].fetch_model(), PLAIN, status.commits, state.previous_model(status)
    )
    keys = [edge.state.sealing_keys.of_round(status.round) for edge in federation.edges]
    return status.invitation, start, clients, keys


@pytest.mark.parametrize(
    ("rule", "terms"),
    [
        ("spectral", {"clients": 10}),
        (
            "multi-krum",
            {"clients": 14, "invited": 9, "edges": 7, "colluding_edges": 2, "faulty_edges": 1},
        ),
        ("mean", {"clients": 7, "sizes": [900, 1, 2, 3, 4, 5, 6]}),
    ],
)
@pytest.mark.parametrize("distances", ["public", "sealed"])
def test_it_equals_a_local_federation_bit_for_bit(rng, drawn, monkeypatch, rule, terms, distances):
    def overlong(update, max_norm):
        """An update that starts with a zero is dealt at twice the length, and so rejected."""
        honest = encode(update, max_norm)
        return Encoded(honest.norm, honest.direction * (1 + (update[0] == 0)))

    monkeypatch.setattr(upload, "encode", overlong)
    with LocalFederation(rule=rule, distances=distances, **terms) as federation:
        federation.aggregate(list(rng.normal(1, 1, (terms["clients"], 60))))
        outlier, absent, cheat = federation.invited(federation.contract.status())[1:4]
        updates = list(rng.normal(1, 0.3, (terms["clients"], 60)))
        updates[outlier] *= -20
        updates[absent], updates[cheat][0] = None, 0
        ids = range(terms["clients"])
        memory = Memory().after(ids, federation.notes_on(ids))
        arguments = begin(federation, updates, drawn)
        result, status = federation.finish(), federation.contract.status()

    played, log = play_round(*arguments, RULES[rule], memory), result.log
    assert (result.absent, result.rejected) == ([absent], [cheat])
    assert (outlier in result.flagged) == (rule != "mean")
    assert played.cohort == log.cohort
    assert hash_seal(hash_records(arguments[0], log.records), played.cohort) == status.seal
    assert log.posts.items() <= played.posts.items()
    assert played.measurements.pack() == RoundLog(log.events).packed_measurements
    assert played.weighing.rejected == list(log.rejected)
    assert played.weighing.flags == log.flags
    assert played.weighing.weights == log.weights
    assert played.weighing.filtering == log.filtering
    assert np.array_equal(played.opened.total, result.integer_sum)
    assert played.opened.model.hash.hex() == result.model_hash


def test_it_fails_where_the_contract_aborts(rng, drawn):
    with LocalFederation(clients=8) as federation:
        arguments = begin(federation, [*rng.normal(size=(4, 9)), *[None] * 4], drawn)
        with pytest.raises(RoundFailed, match="too few clients took part"):
            federation.finish()
    with pytest.raises(RoundFailed, match="too few clients took part"):
        play_round(*arguments, RULES["spectral"])
