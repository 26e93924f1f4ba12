import json
from pathlib import Path

import numpy as np
import pytest

from fl_chain import InputError
from fl_chain.lab.catalogue import DEFENCES
from fl_chain.lab.defence import Context
from fl_chain.lab.geometry import coordinates
from fl_chain.lab.plaintext import mix_neighbours

# Written by tools/record_peer_rules.py.
CASES = json.loads(Path(__file__).with_name("peer_rules.json").read_text())


@pytest.mark.parametrize("name", CASES[0]["outputs"])
def test_a_rule_gives_what_flowers_or_byzfls_gave(name):
    rule = name.split()[1]
    for case in CASES:
        updates, hostile = np.array(case["updates"]), case["hostile"]
        if rule == "mixing":
            ours = mix_neighbours(updates, hostile)
        else:
            ours = DEFENCES[rule](updates, Context(hostile)).update
        assert ours == pytest.approx(np.array(case["outputs"][name]), abs=1e-9)


def test_krum_by_plain_distances_can_pick_another_update():
    updates = np.array([[0.0], [0.1], [3], [10], [12], [14]])
    picks = [DEFENCES[name](updates, Context(2)).update[0] for name in ("krum", "krum-plain")]
    assert picks == [12, 0.1]


@pytest.mark.parametrize("base", ["", "-krum", "-median"])
def test_err_lfr_and_union_remove_what_hurts_validation(rng, base):
    updates = rng.standard_normal((9, 2))
    rule = {name: DEFENCES[name + base] for name in ("err", "lfr", "union")}

    def removed(name):
        # The error grows with the first coordinate, and the loss with the second.
        return set(rule[name](updates, Context(1, np.random.default_rng(0), tuple)).flagged)

    assert (len(removed("err")), len(removed("lfr"))) == (1, 1)
    assert removed("union") == removed("err") | removed("lfr")
    if base != "-krum":
        assert updates[removed("err").pop(), 0] > np.median(updates[:, 0])
        assert updates[removed("lfr").pop(), 1] > np.median(updates[:, 1])


def test_ties_in_validation_are_not_broken_by_client_order(rng):
    updates = rng.standard_normal((9, 2))
    context = Context(1, rng, lambda update: (0.0, 0.0))
    assert len({DEFENCES["err"](updates, context).flagged[0] for _ in range(30)}) > 5


@pytest.mark.parametrize("name", [name for name, rule in DEFENCES.items() if rule.geometric])
def test_a_geometric_rule_acts_alike_on_short_coordinates(rng, name):
    updates = 1 + rng.standard_normal((10, 500)) * rng.uniform(0.5, 2, (10, 1))
    short = coordinates(updates)
    long_way = updates @ DEFENCES[name](updates, Context(3)).update
    assert short @ DEFENCES[name](short, Context(3)).update == pytest.approx(long_way, rel=0.01)


@pytest.mark.parametrize(("name", "cause"), [("bulyan", "4f\\+3 = 11"), ("err", "test set")])
def test_a_rule_says_what_it_lacks(name, cause):
    with pytest.raises(InputError, match=cause):
        DEFENCES[name](np.eye(10), Context(2))
