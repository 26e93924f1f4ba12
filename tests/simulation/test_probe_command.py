"""`fl-chain leakage probe`, from the command line to its figures."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fl_chain.errors import InputError
from tests.commands import command, settings
from tools.artifacts import ROOT

HERE = __name__
SEALED, PUBLIC = "one client, sealed", "one client and an edge, or public"


def records():
    """Four classes, and a large part that all records share and that hides them until whitened."""
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=1400)
    shared = rng.normal(size=(1400, 3)) @ rng.normal(size=(3, 80))
    inputs = torch.from_numpy(np.float32(rng.normal(size=(1400, 80)) / 3 + shared / 2))
    inputs[np.arange(1400), labels] += 2
    labels = torch.from_numpy(labels)
    return TensorDataset(inputs[:800], labels[:800]), TensorDataset(inputs[800:], labels[800:])


def no_dense_layer():
    return nn.Sequential(nn.Unflatten(1, (1, 80)), nn.Conv1d(1, 4, 80), nn.Flatten())


def probe(*options, **values):
    given = settings(**{"data__source": f"{HERE}:records", "clients": 10, **values})
    code, out = command("leakage", "probe", "--json", "--federations=2", *options, *given)
    assert code == 0
    return {(f["question"], f["party"], f["attack"]): f for f in json.loads(out)["figures"]}


def test_distances_name_holders_and_sealed_rounds_that_leave_nobody_out_do_not():
    found = probe("--records=24", rule="mean", sizes="equal", rounds=3, data__split="dirichlet:1")
    assert found["holder", PUBLIC, "distances"]["value"] > 0.9
    assert found["class", PUBLIC, "distances"]["value"] > 0.8
    sealed = [figure for figure in found.values() if "sealed" in figure["party"]]
    assert len(sealed) == 8
    assert [f["value"] for f in sealed] == pytest.approx([f["chance"] for f in sealed])
    assert found["holder", SEALED, "models"]["chance"] == pytest.approx(1 / 9)
    assert found["holder", "3 clients, sealed", "models"]["chance"] == pytest.approx(1 / 7)


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("--absent=1", {"rule": "mean"}),
        ("--absent=0", {"rule": "mean", "invited": 9}),
        ("--absent=0", {"rule": "multi-krum"}),
    ],
    ids=["absent", "not invited", "flagged"],
)
def test_a_site_that_is_left_out_of_some_sums_shows_in_sealed_rounds(option, values):
    found = probe("--records=16", "--probes=1", option, rounds=10, **values)
    assert found["holder", SEALED, "models"]["value"] > 2 / 9


def test_sizes_that_differ_tell_the_sites_apart_in_sealed_rounds():
    found = probe("--records=16", "--probes=1", rule="mean", rounds=3, sizes=[1, 9] * 5)
    figure = found["holder", SEALED, "models"]
    assert figure["value"] > figure["chance"] + 3 * figure["error"]


def test_absences_show_a_sites_classes_in_sealed_rounds():
    options = "--records=16", "--probes=1", "--absent=2"
    found = probe(*options, rule="mean", rounds=12, data__split="dirichlet:0.5")
    assert found["class", SEALED, "models"]["value"] > 0.3


def test_stand_ins_outlast_the_budget_of_a_site_that_is_seldom_invited():
    budget = {"leakage__kappa": 5, "leakage__fresh": True, "leakage__budget": 10}
    found = probe("--probes=1", clients=40, invited=5, rounds=3, **budget)
    assert found["holder", SEALED, "models"]["chance"] == pytest.approx(1 / 39)


def test_the_sites_protections_are_on():
    plain, noised = (
        probe("--records=24", rounds=1, **values)["holder", PUBLIC, "distances"]["value"]
        for values in ({}, {"leakage__kappa": 0.5})
    )
    assert noised < 0.5 < 0.8 < plain


def test_a_tables_small_model_is_read_whole_only_if_rounds_can_be_repeated():
    def last_row(absent):
        given = settings(model="logistic", clients=20, rounds=6)
        options = "--federations=2", "--probes=1", f"--absent={absent}"
        code, out = command(
            "leakage", "probe", ROOT / "examples/tabular/run.toml", *options, *given
        )
        assert (code, out.split(" | ")[3:6]) == (0, ["result", "standard error", "chance"])
        return out.splitlines()[-1].split(" | ")[1:4]

    party = ["6 clients and an edge, or public", "distances"]
    assert last_row(1) == [*party, f"{12 / 62:.2%}"]
    assert last_row(2) == [*party, "100.00%"]


def test_a_regression_has_no_classes_to_ask_about(tmp_path, rng):
    inputs = rng.normal(size=(200, 30))
    np.savez(tmp_path / "data.npz", x=inputs, y=inputs[:, 0] + rng.normal(size=200))
    found = probe(
        data__source=tmp_path / "data.npz",
        data__split="dirichlet:5",
        clients=5,
        rounds=1,
        train__rate=0.01,
    )
    assert {question for question, *_ in found} == {"holder", "update"}
    assert found["holder", PUBLIC, "distances"]["value"] > 0.4


@pytest.mark.parametrize(
    ("option", "values", "cause"),
    [
        ("--absent=0", {"rule": "median"}, "median runs in plaintext"),
        ("--absent=0", {"attack__name": "ipm"}, "unset attack.name"),
        ("--absent=0", {"flower__client": "some:client"}, "Flower clients keep theirs"),
        ("--absent=0", {"model": f"{HERE}:no_dense_layer"}, "a trained torch.nn.Linear"),
        ("--absent=4", {}, "needs 7 clients, but only 6"),
        ("--absent=0", {"train__rate": 1e38}, "no site has an update for round 1"),
    ],
)
def test_what_cannot_be_probed_is_refused_with_the_cause(option, values, cause):
    with pytest.raises(InputError, match=cause):
        probe(option, **values)


def test_attackers_with_too_few_records_are_refused():
    given = settings(data__holdout=0)
    with pytest.raises(InputError, match=r"but have 5: give a larger data\.test"):
        command("leakage", "probe", ROOT / "examples/tabular/run.toml", "--records=5", *given)
