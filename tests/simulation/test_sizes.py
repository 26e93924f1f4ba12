"""Clients of unequal size: their weights, and what users are told of the crowd floor."""

import json
from pathlib import Path

import numpy as np
import pytest
from torch import nn

from fl_chain import InputError, LocalFederation, simulate
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.deployment.members import card_of
from fl_chain.deployment.sizes import describe_sizes
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import Ledger
from fl_chain.explorer.views import client_rows
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Thresholds
from fl_chain.simulation.settings import SimulationSettings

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


def test_a_run_of_version_1_keeps_its_equal_sizes_and_its_f():
    kept = SimulationSettings.of({"clients": 5}).continuing({"clients": 5, "hostile_clients": None})
    assert (kept.sizes_given([9, 8, 7, 6, 5]), kept.thresholds.hostile) == ([1] * 5, 0)
    now = SimulationSettings.of({"clients": 5})
    assert now.continuing(now.flat()).flat() == now.flat()


def file_with(sizes, rule):
    cards = [card_of(Identity(), f"site{n}", None, size=size) for n, size in enumerate(sizes)]
    edges = [card_of(Identity(), f"edge{n}", f"http://127.0.0.1:{9000 + n}") for n in range(5)]
    members = {"client": [c["client"][0] for c in cards], "edge": [e["edge"][0] for e in edges]}
    table = {"rule": rule, "chain": {"rpc": "http://127.0.0.1:1"}, **members}
    return FederationFile.of(Path("federation.toml"), table)


def test_an_owner_is_told_beforehand_what_weights_the_sizes_give():
    assert list(describe_sizes(file_with([830, 160, 10], "mean")))[1:] == [
        "  site0 has 83.0% of the total size and 33.3% of the weight, as the crowd floor caps it",
        "  site1 has 16.0% of the total size and 33.3% of the weight, as the crowd floor caps it",
        "  site2 has 1.0% of the total size and 33.3% of the weight",
    ]
    said = list(describe_sizes(file_with([900] + [100] * 8, "spectral")))
    assert said[1] == "  site0 has 52.9% of the total size and 11.1% of the weight"
    assert "set each one's `size`" in next(describe_sizes(file_with([None] * 4, "spectral")))


def test_the_explorer_says_whom_the_floor_capped(sites, tmp_path):
    record = first_round(sites, rule="mean", sizes=[900] + [10] * 7, private=True, out=tmp_path)
    rows = client_rows(History(Ledger.of_folder(tmp_path)).rounds[1])
    assert [row["id"] for row in rows if "crowd floor" in row["reason"]] == record.capped != []
