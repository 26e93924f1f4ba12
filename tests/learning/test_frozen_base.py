"""Only what trains moves: a frozen base is pinned by its hash, and tied weights are stored once."""

import copy
import hashlib
import json
import pickle
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

from fl_chain import InputError, RoundFailed
from fl_chain.deployment.settings import DeploymentSettings
from fl_chain.deployment.training import first_model
from fl_chain.errors import UnusableUpdate
from fl_chain.experiments.removal_study import removal_study
from fl_chain.learning import frozen_base, state
from fl_chain.model_files import committed_hash, read_model
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.model import Model
from fl_chain.protocol.tensor_file import bfloat16, file_of
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.datasets import Datasets
from fl_chain.training.suspects import load_suspect
from fl_chain.training.workload import build_workload
from tests.commands import command, settings
from tests.learning.toys import CLIENTS, TEST, train

WIDE = 2000
TRAINS = {"head.weight", "head.bias", "again.bias"}


class Adapted(nn.Module):
    """A wide frozen base with a tie and a table, under a small head with a tie of its own."""

    def __init__(self):
        super().__init__()
        self.up, self.twin = nn.Linear(6, WIDE), nn.Linear(6, WIDE, bias=False)
        self.twin.weight = self.up.weight
        self.requires_grad_(False)
        self.register_buffer("order", torch.arange(WIDE).flip(0))
        self.head, self.again = nn.Linear(6, 4), nn.Linear(6, 4)
        self.again.weight = self.head.weight

    def forward(self, x):
        x = x + (self.up(x) + self.twin(x))[:, self.order[:6]].tanh() / 4
        return self.head(x) + self.again(x)


def sites():
    return CLIENTS, TEST


def workload(make=Adapted):
    return build_workload(SimulationSettings(), make, Datasets(CLIENTS, None))


def forged(whole, **changes):
    """The model that an owner would publish with other tensors."""
    return WholeModel.split(copy.deepcopy({**whole.tensors, **changes}), whole.layout)


@pytest.fixture
def hashed(monkeypatch):
    """Has an entry for each time that a learner hashes its base again."""
    calls, pin_of = [], frozen_base.pin_of
    monkeypatch.setattr(frozen_base, "pin_of", lambda base: calls.append(1) or pin_of(base))
    return calls


def test_a_file_of_views_is_one_that_the_library_reads(rng):
    tensors = {"a": np.arange(3, dtype="u1"), "b": rng.normal(size=(2, 3)).T, "c": np.array(True)}
    tensors |= {"d": np.ones((0, 2), "f"), "e": np.arange(3).astype(bfloat16())}
    loaded = state.arrays_of(safetensors.torch.load(b"".join(file_of(tensors))))
    assert {n: (t.dtype, t.tolist()) for n, t in loaded.items()} == {
        n: (t.dtype, t.tolist()) for n, t in tensors.items()
    }


def test_a_run_commits_what_trains_and_its_folder_has_the_whole(tmp_path, hashed):
    run = train(Adapted, private=True, out=tmp_path, rounds=2)
    trained = (tmp_path / "trained.safetensors").read_bytes()
    assert hashlib.sha256(trained).hexdigest() == run.model_hash
    assert (safetensors.numpy.load(trained).keys(), len(trained) < 1000) == (TRAINS, True)
    assert (run.accuracy > 0.85, hashed) == (True, [])

    whole, loaded = tmp_path / "model.safetensors", Adapted()
    loaded.load_state_dict(tensors := safetensors.torch.load_file(whole))
    torch.testing.assert_close(loaded.state_dict(), run.model.state_dict(), atol=0, rtol=0)
    status, text = command("audit", tmp_path, "--model", whole, "--json")
    assert (status, json.loads(text)["model_round"]) == (0, 2)

    with safetensors.safe_open(whole, "pt") as file:
        metadata = file.metadata()
    for name in (*tensors, "extra"):  # each keeps the metadata, which claims the committed hash
        changed = tensors | {name: tensors.get(name, torch.ones(1)) + 1}
        safetensors.torch.save_file(changed, tmp_path / "forged", metadata)
        assert committed_hash(tmp_path / "forged").hex() != run.model_hash
    (tmp_path / "forged").replace(whole)
    status, text = command("audit", tmp_path)
    assert (status, "MISMATCH: model.safetensors" in text) == (1, True)


def test_it_trains_as_a_model_in_one_piece_does():
    built = workload()
    updates = []
    for model in (built.first, built.whole(built.first).in_one_piece()):
        torch.manual_seed(0)
        updates.append(built.sites[0].train(model, 1).tolist())
    assert updates[0] == updates[1]


def test_a_site_that_was_shipped_to_a_worker_hashes_its_base_once(hashed):
    built = workload(lambda: Adapted())  # which plain pickle could not take along
    site = pickle.loads(pickle.dumps(built.sites[0]))
    assert all(site.train(built.first, number).any() for number in (1, 2))
    assert hashed == [1]


def test_marks_in_what_trains_verify_and_a_thief_prunes_the_base_too(tmp_path):
    given = {"model": f"{__name__}:Adapted", "data__source": f"{__name__}:sites", "rounds": 2}
    given |= {"watermark__owners": 1, "watermark__triggers": 4, "private": False}
    assert command("simulate", "--out", tmp_path, *settings(**given))[0] == 0
    last = json.loads((tmp_path / "summary.json").read_text())["rounds"][-1]
    (mark,) = json.loads(command("watermark", "verify", tmp_path, "--json")[1])["owners"]
    assert mark["hits"] / mark["triggers"] == last["trigger_accuracy"]
    whole, *_, pruned = islice(removal_study(tmp_path, None, []), 10)
    assert whole["accuracy"] == last["accuracy"] != pruned["accuracy"]
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match="when it ends: wait, or resume it"):
        command("watermark", "verify", tmp_path)


def test_a_broken_run_leaves_the_whole_model_and_resumes_only_on_its_own_base(tmp_path):
    def evaluate(model, _):
        seen.append((tmp_path / "model.safetensors").exists())
        if len(seen) == 4:
            raise KeyboardInterrupt
        return {}

    def other():
        (module := Adapted()).up.bias.add_(1e-6)
        return module

    seen, given = [], {"out": tmp_path, "train.evaluate": evaluate, "rounds": 5}
    with pytest.raises(KeyboardInterrupt):
        train(Adapted, **given)
    assert (
        read_model(tmp_path / "model.safetensors").hash.hex() == train(Adapted, rounds=3).model_hash
    )
    with pytest.raises(InputError, match="had another first model"):
        train(other, resume=True, **given)
    resumed = train(Adapted, resume=True, **given)
    assert resumed.model_hash == train(Adapted, rounds=5).model_hash
    assert read_model(tmp_path / "model.safetensors").hash.hex() == resumed.model_hash
    assert not any(seen)  # it is never there while it would be out of date


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weight: weight[7, 1].add_(1),
        lambda weight: weight.data.mul_(0.99),
        lambda weight: setattr(weight, "data", weight.data + 1),
    ],
)
def test_a_client_that_changes_the_base_sits_out_and_the_next_gets_the_pinned_one(spoil):
    def trained_after(fault):
        def own(model, dataset):
            if dataset is CLIENTS[0]:
                fault(model.up.weight)
            inputs, labels = dataset.tensors
            nn.functional.cross_entropy(model(inputs), labels).backward()
            torch.optim.SGD(model.parameters(), 0.1).step()

        return train(Adapted, train=own, rounds=2)

    run = trained_after(spoil)
    assert run.rounds[1].reasons == {
        0: "training changed up.weight, which the first model has frozen"
    }
    assert run.model_hash == trained_after(lambda _: 1 / 0).model_hash


def test_a_base_that_building_does_not_give_again_is_fetched():
    module = Adapted()
    built = workload(lambda: module)
    pinned = copy.deepcopy(built.whole(built.first).base)
    built.learner.base.fetch = lambda pin: pinned
    module.up.weight.detach().zero_()
    assert np.array_equal(built.learner.load(built.first).up.weight, pinned["up.weight"])


def test_a_base_that_is_written_back_unchanged_is_no_fault():
    def own(model, dataset):
        model.load_state_dict(state.copied(model).state_dict())
        model.head.bias.data += dataset.tensors[0].mean()

    assert train(Adapted, train=own, rounds=1, rule="fedavg").rounds[0].absent == []
    with pytest.raises(RoundFailed, match=r"training changed up\.weight"):
        train(Adapted, train=lambda *_: Adapted())


def test_a_change_that_no_sample_shows_is_never_saved(tmp_path):
    def own(model, dataset):
        model.up.weight.data[0, 1] = 9
        model.head.bias.data += dataset.tensors[0].mean()

    with pytest.raises(InputError, match="no longer the ones that it pins"):
        train(Adapted, train=own, rounds=1, rule="fedavg", out=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_trap_in_the_base_gets_no_client_to_train():
    """The owner keeps the honest adapter, and changes one frozen value."""
    built = workload()
    honest, site = built.whole(built.first), built.sites[0]
    weight = honest.tensors["up.weight"].copy()
    weight[0, 1] += 1
    trap = forged(honest, **{"up.weight": weight})
    assert trap.hash not in [model.hash for model in built.first_models(lambda: trap.committed)]
    with pytest.raises(UnusableUpdate, match=f"not the base {trap.layout.base.hash}"):
        site.train(trap.committed, 1)

    # Or it pins the honest base, and slips the trap in beside the pin, or leaves a name unpinned.
    own, layout = dict(built.first.tensors), built.first.layout
    for tensors, changes in [
        (own | {"up.weight": weight}, {}),
        (own | {"twin.weight": weight}, {}),
        (own, {"base": None}),
        (own, {"ties": layout.ties | {"up.weight": "head.weight"}}),
        (own, {"ties": layout.ties | {"twin.weight": "again.weight"}}),
    ]:
        with pytest.raises(InputError, match="must hold, pin or tie each of its tensors"):
            site.train(Model.of(tensors, replace(layout, **changes)), 1)
    with pytest.raises(UnusableUpdate, match="extra tensor order"):
        site.train(Model.of(own, replace(layout, frozen=["up.weight", "up.bias"])), 1)

    # Whatever hands it a base, it trains on none but the pinned one.
    pinned = forged(honest, **{"up.bias": honest.tensors["up.bias"] + 1})
    built.learner.base.fetch = lambda _: trap.base
    with pytest.raises(UnusableUpdate, match="not the base"):
        site.train(pinned.committed, 1)
    built.learner.base.fetch = lambda _: pinned.base
    module = built.learner.load(pinned.committed)
    assert all(np.array_equal(t, pinned.tensors[n]) for n, t in state.tensors_of(module).items())


def test_a_module_that_does_not_tie_what_the_model_ties_is_not_trusted():
    def untied():
        (module := Adapted()).twin.weight = nn.Parameter(torch.ones(WIDE, 6), requires_grad=False)
        return module

    with pytest.raises(UnusableUpdate, match="not the base"):
        workload(untied).sites[0].train(workload().first, 1)


def test_a_flower_client_gets_the_whole_model():
    class Client:
        def __init__(self, step):
            self.names, self.step = list(Adapted().state_dict()), step

        def get_parameters(self, config):
            return list(state.tensors_of(Adapted()).values())

        def fit(self, arrays, config):
            given.append(dict(zip(self.names, arrays, strict=True)))
            return [a + self.step if n == "head.bias" else a for n, a in given[-1].items()], 1, {}

        def evaluate(self, arrays, config):
            return float(len(arrays)), 1, {}

    given, start = [], Adapted()
    run = train(start, [Client(n) for n in (1, 2, 3)], None, rounds=1, rule="fedavg")
    assert np.array_equal(given[0]["twin.weight"], start.up.weight)
    assert run.loss == len(start.state_dict())
    torch.testing.assert_close(run.model.head.bias, start.head.bias + 2)


def test_what_trains_is_no_suspect_but_a_new_federation_can_start_from_it(tmp_path):
    run, name = train(Adapted, rounds=1, out=tmp_path), f"{__name__}:Adapted"
    inputs, trained = CLIENTS[0].tensors[0], tmp_path / "trained.safetensors"
    suspect = load_suspect(tmp_path / "model.safetensors", [name], (6,), 4)
    assert torch.equal(suspect(inputs), run.model(inputs))
    with pytest.raises(InputError, match="holds only what trains"):
        load_suspect(trained, [name], (6,), 4)

    def published(weights, seed):
        agreed = DeploymentSettings.of({"model": name, "seed": seed})
        return first_model(agreed, {"classes": list("abcd"), "shape": [6]}, False, weights)

    assert published(trained, 0).hash.hex() == run.model_hash
    assert published(tmp_path / "model.safetensors", 1).hash.hex() == run.model_hash
    with pytest.raises(InputError, match="does not fit"):
        published(trained, 1)
