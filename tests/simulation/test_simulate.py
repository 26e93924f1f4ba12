import hashlib
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fl_chain
from fl_chain import InputError, Phase, RoundFailed
from tests.learning.toys import CLIENTS, TEST, blobs


def make_model():
    return nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 4))


def simulate(make=make_model, clients=CLIENTS, test=TEST, **settings):
    return fl_chain.simulate(make, clients, test, **{"rounds": 2, "progress": False} | settings)


@pytest.mark.parametrize("attack", ["label-flip", "sign-flip"])
def test_the_filter_flags_poisoners_that_fedavg_takes_in(attack):
    settings = {"attack": {"name": attack, "fraction": 0.25}, "train": {"batch": 16}, "rounds": 3}
    defended, undefended = simulate(**settings), simulate(rule="mean", **settings)
    assert len(defended.attackers) == 2
    assert [record.flagged for record in defended.rounds] == [defended.attackers] * 3
    assert [record.flagged for record in undefended.rounds] == [[]] * 3

    inputs, labels = TEST.tensors
    losses = [nn.functional.cross_entropy(r.model(inputs), labels) for r in (defended, undefended)]
    assert losses[0] < 0.8 * losses[1]
    assert defended.accuracy == (defended.model(inputs).argmax(1) == labels).sum().item() / 400


def test_a_round_of_mean_is_fedavg():
    start = nn.Linear(6, 4)
    run = simulate(start, rounds=1, rule="mean", train={"batch": 129, "rate": 0.5})
    inputs, labels = map(torch.cat, zip(*(data.tensors for data in CLIENTS), strict=True))
    nn.functional.cross_entropy(start(inputs), labels).backward()
    assert torch.allclose(run.model.weight, start.weight - 0.5 * start.weight.grad, atol=1e-4)


def test_the_seed_alone_decides_the_model():
    torch.manual_seed(1)
    before = torch.get_rng_state()
    first = simulate()
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(2)
    as_lists = [list(zip(*data.tensors, strict=True)) for data in CLIENTS]
    assert simulate(clients=as_lists, edges=6, test=None).model_hash == first.model_hash
    assert simulate(seed=1).model_hash != first.model_hash


def test_batchnorm_statistics_move_and_its_counter_is_not_averaged():
    run = simulate(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 4)), rounds=3)
    norm = run.model[0]
    assert (norm.running_mean[:4] > 0.2).all()
    assert (norm.running_var[:4] > 1.3).all()
    assert norm.num_batches_tracked.tolist() == 0


def test_a_run_folder_outlives_the_chain(tmp_path, capsys):
    clients = [*CLIENTS[:7], blobs(0, 0)]
    run = simulate(clients=clients, out=tmp_path, progress=True, confirmations=2)
    summary = json.loads((tmp_path / "summary.json").read_text())
    saved = (tmp_path / "model.safetensors").read_bytes()
    assert summary["model_hash"] == hashlib.sha256(saved).hexdigest() == run.model_hash
    assert (summary["format"], summary["accuracy"], summary["attackers"]) == (1, run.accuracy, [])
    loaded = make_model()
    loaded.load_state_dict(safetensors.torch.load(saved))
    assert torch.equal(loaded[0].weight, run.model[0].weight)

    last = summary["rounds"][-1]
    assert (len(summary["rounds"]), last["absent"], last["rejected"]) == (2, [7], [])
    assert last["seconds"].keys() >= {"training", "uploading", "resolving", "opening"}
    line = next(x for x in capsys.readouterr().out.splitlines() if x.startswith("round 2/2"))
    for shown in (f"{run.accuracy:.2%}", f"{last['gas']:,}", run.model_hash[:12], "client 7: "):
        assert shown in line

    with fl_chain.restore_chain(tmp_path) as contract:
        assert contract.status().model_hash.hex() == run.model_hash
        assert sorted(contract.round_log(2).flagged) == last["flagged"]
    with pytest.raises(InputError, match="already exists"):
        simulate(out=tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == saved


def test_a_cut_or_changed_chain_file(tmp_path):
    simulate(out=tmp_path, rounds=1)
    path = tmp_path / "chain.jsonl"
    text = path.read_text()
    path.write_text(text[:-50])
    with fl_chain.restore_chain(tmp_path) as contract:
        assert contract.status().phase == Phase.OPENING
    for cause, changed in [
        ("does not replay", text.replace('"data": "0x0', '"data": "0x1')),
        ("upgrade fl-chain", text.replace('"format": 1', '"format": 2')),
        ("cannot read", "no JSON\n"),
    ]:
        path.write_text(changed)
        with pytest.raises(InputError, match=cause), fl_chain.restore_chain(tmp_path):
            pass


def test_a_run_that_diverges_says_so_and_keeps_its_folder(tmp_path):
    with pytest.raises(RoundFailed, match=r"too few clients took part; client 0, 1.*not finite"):
        simulate(train={"rate": 1e30, "batch": 8}, out=tmp_path)
    with fl_chain.restore_chain(tmp_path) as contract:
        assert contract.status().phase == Phase.ABORTED


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("did you mean rounds", {"round": 3}),
        ("takes its model as an argument", {"model": "cnn"}),
        ("must be a torch.nn.Module", {"make": lambda: None}),
        ("no parameter to train", {"make": nn.ReLU}),
        ("cannot take torch.float32 inputs", {"make": lambda: nn.Linear(5, 4)}),
        ("scores only classes 0 to 2", {"make": lambda: nn.Linear(6, 3)}),
        ("classes must be 0 and 1", {"make": lambda: nn.Linear(6, 1), "task": "classification"}),
        ("one dataset for each client", {"clients": TEST}),
        ("clients must be from 3", {"clients": CLIENTS[:2]}),
        ("no client has any example", {"clients": [blobs(0, 0)] * 3}),
        ("whole number", {"clients": [TensorDataset(torch.ones(4, 6), torch.ones(4) / 2)] * 3}),
        (r"\(input, target\) pairs", {"clients": [TensorDataset(torch.ones(4, 6))] * 3}),
        ("test set is empty", {"test": []}),
    ],
)
def test_bad_input_names_its_cause(cause, arguments):
    with pytest.raises(InputError, match=cause):
        simulate(**arguments)
