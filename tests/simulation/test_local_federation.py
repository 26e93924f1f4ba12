import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from brownie import web3

from fl_chain import InputError, LocalFederation, Measurements, Phase, RoundFailed
from fl_chain.errors import ChainError, Reverted
from tools.artifacts import ROOT


@pytest.fixture(scope="module")
def federation():
    with LocalFederation(clients=6, rule="mean") as federation:
        yield federation


@pytest.mark.parametrize("scale", [1e-6, 20, 1e6])
def test_results_are_in_the_callers_units(federation, rng, scale):
    updates = scale * rng.standard_normal((6, 300)) / 17
    result = federation.aggregate(updates)
    true_distances = np.linalg.norm(updates[:, None] - updates, axis=2)
    assert result.distances == pytest.approx(true_distances, rel=1e-5, abs=0)
    assert result.weights == pytest.approx(np.full(6, 1 / 6), rel=1e-3)
    assert result.update == pytest.approx(updates.mean(axis=0), abs=1e-4 * scale)
    assert (result.flagged, result.rejected, result.absent) == ([], [], [])


def test_transactions_are_the_rounds_own_and_reachable_by_web3(federation, rng):
    results = [federation.aggregate(rng.standard_normal((6, 300))) for _ in range(2)]
    receipts = [federation.web3.eth.get_transaction_receipt(h) for h in results[1].transactions]
    assert {receipt.to for receipt in receipts} == {federation.address}
    assert sum(receipt.gasUsed for receipt in receipts) == results[1].gas
    assert {event.transaction for event in results[1].log.events} == set(results[1].transactions)
    assert not set(results[0].transactions) & set(results[1].transactions)
    assert results[1].upload_bytes > 8 * 300


def test_one_clients_nan_or_zero_leaves_the_mean_of_the_rest(federation):
    updates = [np.ones(300) for _ in range(6)]
    updates[1][7], updates[4][:] = np.nan, 0
    result = federation.aggregate(updates)
    assert result.update == pytest.approx(np.ones(300), rel=1e-5)
    assert result.absent == [1, 4]
    assert "not finite" in result.reasons[1]
    assert "zero" in result.reasons[4]
    assert np.isnan(result.distances).all(axis=1).tolist() == [c in (1, 4) for c in range(6)]
    assert result.weights[[1, 4]].tolist() == [0, 0]


def test_tensors_lists_and_another_length(federation):
    values = [3.0, -4.0]
    updates = [
        torch.tensor(values, requires_grad=True),
        torch.tensor(values, dtype=torch.bfloat16),
        np.array(values, np.float16),
        np.array([3, 0, -4])[::2],
        values,
        None,
    ]
    assert federation.aggregate(updates).update == pytest.approx(values, rel=1e-6)


@pytest.mark.parametrize(
    ("cause", "updates"),
    [
        ("got 5 updates for 6 clients", [[1.0]] * 5),
        ("client 5's 2", [[1.0]] * 5 + [[1.0, 2.0]]),
        (r"1-D and not empty, but has shape \(1, 1\)", [[[1.0]]] * 6),
        ("1-D and not empty", [[]] * 6),
        ("ragged", [[[1.0], [1.0, 2.0]]] * 6),
        ("real numbers, not complex128", [[1j]] * 6),
        ("real numbers", [{"weight": 1.0}] * 6),
        ("every update is None", [None] * 6),
    ],
)
def test_bad_updates_are_refused_before_a_round_opens(federation, cause, updates):
    before = federation.contract.status().round
    with pytest.raises(InputError, match=cause):
        federation.aggregate(updates)
    assert federation.contract.status().round == before


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("unknown rule 'middle'", {"rule": "middle"}),
        ("median cannot run privately, as it compares the updates coordinate", {"rule": "median"}),
        ("krum cannot run privately, as its result is one client's", {"rule": "krum"}),
        ("needs the updates in the clear", {"rule": "mine:rule"}),
        ("sizes has 2 entries", {"sizes": [1, 2]}),
        ("client 1's size", {"clients": 3, "sizes": [1, 0, 1]}),
        ("client 2's size", {"clients": 3, "sizes": [1, 1, 0.5]}),
        ("confirmations", {"confirmations": -1}),
    ],
)
def test_bad_arguments_are_refused(cause, arguments):
    with pytest.raises(InputError, match=cause):
        LocalFederation(**arguments)


def test_a_round_can_be_stepped_through_by_hand(rng):
    with LocalFederation(clients=4) as federation:
        with pytest.raises(RoundFailed, match="no round has begun"):
            federation.finish()
        updates = rng.standard_normal((4, 9))
        federation.begin(updates)
        for other in (updates, updates[:, :2]):
            with pytest.raises(RoundFailed, match="round 1 is not over"):
                federation.begin(other)
        with pytest.raises(Reverted, match=r"refused advance: NothingOverdue\(1\)"):
            federation.contract.advance(federation.owner, 1)
        assert [federation.step() for _ in range(6)] == [*map(Phase, range(2, 7)), Phase.COMMITTED]
        result = federation.finish()
        shares = Measurements.unpack(result.log.posts[0])
    assert shares.squared_distances.shape == (4, 4)
    assert shares.accepted() == []
    assert result.log.measurements.accepted() == [0, 1, 2, 3]


def test_a_rule_of_ones_own_may_pause_and_runs_on_ones_own_chain():
    with LocalFederation(
        clients=3,
        rule="ScriptedRule",
        rpc=web3.provider.endpoint_uri,
        artifacts=ROOT / "build/contracts",
    ) as federation:
        result = federation.aggregate(np.eye(3))
    assert len(result.log.args("FilterPaused")) == 2
    assert result.update == pytest.approx([1 / 3] * 3)
    assert web3.eth.get_code(federation.address)


def test_the_embedded_chain_stops_with_its_federation():
    with LocalFederation(clients=3) as federation:
        assert psutil.pid_exists(federation.anvil.pid)
    assert not psutil.pid_exists(federation.anvil.pid)
    with pytest.raises(ChainError, match="is the chain running"):
        federation.aggregate(np.eye(3))


def test_the_embedded_chain_stops_when_python_is_killed():
    script = (
        "from fl_chain.chain.anvil import run_anvil\n"
        "with run_anvil() as anvil: print(anvil.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as python:
        anvil = psutil.Process(int(python.stdout.readline()))
        python.kill()
    try:
        anvil.wait(10)
    except psutil.TimeoutExpired:  # a container's first process may never reap it
        assert anvil.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("clients", "limit"), [(20, 2_300_000), (100, 25_000_000)])
@pytest.mark.parametrize("flippers", [0, 0.3])
def test_the_gas_of_a_whole_first_round(rng, clients, limit, flippers):
    updates = 0.5 + rng.standard_normal((clients, 300))
    updates[: int(flippers * clients)] *= -1
    with LocalFederation(clients=clients) as federation:
        result = federation.aggregate(updates)
        standings = federation.contract.registry.standings()
    assert result.gas <= limit
    assert set(result.flagged) >= set(range(int(flippers * clients)))
    assert [c for c, standing in enumerate(standings) if standing.flagged] == result.flagged
