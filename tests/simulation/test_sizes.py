"""Clients of unequal size: their weights, and what users are told of the crowd floor."""

import json

import numpy as np
import pytest
from torch import nn

from fl_chain import InputError, LocalFederation, simulate
from fl_chain.protocol.parameters import Thresholds

SIZES = [400, 400, 400, 400, 400, 200, 200, 100]


@pytest.fixture
def sites(rng):
    def site(rows):
        inputs = rng.standard_normal((rows, 6)).astype(np.float32)
        return inputs, (inputs[:, 0] > 0).astype(np.int64)

    return list(map(site, SIZES))


def first_round(sites, **settings):
    settings = {"rounds": 1, "private": False, "progress": False, "rule": "fedavg"} | settings
    return simulate(lambda: nn.Linear(6, 2), sites, **settings).rounds[0]


def test_a_simulation_counts_each_clients_examples_unless_sizes_are_given(sites):
    assert first_round(sites).shares == pytest.approx(np.array(SIZES) / sum(SIZES))
    assert first_round(sites, sizes="equal").shares == [1 / 8] * 8
    assert first_round(sites, sizes=np.arange(1, 9)).shares == pytest.approx(np.arange(1, 9) / 36)


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [([1, 2], "2 entries for 8"), ([0] * 8, "from 1 to"), ([1.5] * 8, "a whole number for each")],
)
def test_bad_sizes_are_refused(sites, sizes, cause):
    with pytest.raises(InputError, match=cause):
        first_round(sites, sizes=sizes)


@pytest.mark.parametrize("distances", ["public", "sealed"])
def test_the_result_names_whom_the_floor_capped(rng, distances):
    updates = rng.standard_normal((4, 50))
    updates /= np.linalg.norm(updates, axis=1, keepdims=True)
    sizes = [10, 830, 170, 10]
    with LocalFederation(4, rule="mean", sizes=sizes, distances=distances) as federation:
        result = federation.aggregate(list(updates))
    assert (result.capped, result.shares) == (
        [1, 2],
        pytest.approx([0.207, 0.293, 0.293, 0.207], abs=1e-3),
    )


def test_the_rounds_line_and_the_summary_name_them_in_private_as_in_plaintext(
    sites, tmp_path, capsys
):
    settings = {"rule": "spectral", "rounds": 4, "sizes": [400] * 3 + [20] * 5}
    for private in (False, True):
        out = tmp_path / str(private)
        first_round(sites, **settings, private=private, progress=True, out=out)
        assert "(by the crowd floor)" in capsys.readouterr().out
    plain, private = (
        json.loads((tmp_path / n / "summary.json").read_text()) for n in ("False", "True")
    )
    assert plain["model_hash"] == private["model_hash"]
    assert plain["rounds"][0]["capped"] == private["rounds"][0]["capped"] != []


def test_five_sites_carry_one_hostile_client():
    assert [Thresholds.of(clients).hostile for clients in range(3, 9)] == [0, 0, 1, 1, 1, 2]
