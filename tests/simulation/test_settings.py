import numpy as np
import pytest
import torch

from fl_chain import InputError, load_data
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.training.workload import load_workload

TOML = 'rounds = 3\nrule = "mean"\n\n[train]\nrate = 0.05\n\n[attack]\nname = "sign-flip"\n'


def load(tmp_path, data, *assignments):
    (tmp_path / "run.toml").write_bytes(data)
    return SimulationSettings.load(tmp_path / "run.toml", assignments)


@pytest.mark.parametrize("text", [TOML, "\ufeff" + TOML.replace("\n", "\r\n"), TOML.upper()])
def test_a_file_as_people_save_it_and_assignments_over_it(tmp_path, text):
    settings = load(tmp_path, text.encode(), "train.batch = 8", "rounds=4", 'model="CNN"')
    assert (settings.rounds, settings.rule, settings.model) == (4, "mean", "cnn")
    assert (settings.train.rate, settings.train.batch) == (0.05, 8)
    assert (settings.attack.name, settings.attack.fraction) == ("sign-flip", 0.3)


@pytest.mark.parametrize(
    ("cause", "data"),
    [
        ("save it as UTF-8", TOML.encode("utf-16")),
        (r"not valid TOML.*line 5", TOML.replace("0.05", "0,05").encode()),
        ("sets rounds twice", b"rounds = 1\nRounds = 2"),
        ("rounds cannot be True", b"rounds = true"),
        ("did you mean rounds", b"[train]\nrounds = 2"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, cause, data):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, data)


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("cleints=5", "did you mean clients"),
        ("attack=label-flip", r"did you mean attack\.name"),
        ("rate=0.1", r"did you mean train\.rate"),
        ("rounds", "written key=value"),
        ("rounds=0", "rounds cannot be '0'"),
        ("rounds=2.5", "valid integer"),
        ("train.rate=inf", "finite"),
        ("data.split=fang:2", "fang:BIAS"),
        ("attack.fraction=30", "less than or equal to 1"),
        ("attack.fraction=0.2", r"without attack\.name"),
        ("data.split=dirichlet", "dirichlet:ALPHA"),
        ("data.split=dirichlet:-1", "positive alpha"),
        ("train.lr=0.1", r"did you mean train\.rate"),
        ("train.optimizer=adam", r"did you mean train\.optimiser"),
        ("train.optimiser=lion", "use sgd, adam, adamw, rmsprop or module:function"),
        ("train.device=tpu", "auto, cpu, cuda or cuda:N"),
        ("task=ranking", "'classification' or 'regression'"),
        ("edges=4", "at least 5 edges"),
        ("model=resnet", "use logistic, mlp, cnn or module:function"),
        ("model=no_such_module:make", "No module named"),
        ("data.source=/no/such/folder", "there is no file or folder"),
        ("data.source=os:getcwd", r"two datasets"),
    ],
)
def test_a_bad_setting_names_the_cause(assignment, cause):
    with pytest.raises(InputError, match=cause):
        load_workload(SimulationSettings.load(None, [assignment]))


@pytest.mark.parametrize(
    ("split", "skewed"), [("iid", False), ("dirichlet:0.1", True), ("fang:0.9", True)]
)
def test_a_split_deals_every_example_once(idx_folder, split, skewed):
    data = load_data(idx_folder, clients=4, split=split)
    parts, test = data.clients, data.test
    assert sorted(torch.cat([part.indices for part in parts]).tolist()) == list(range(360))
    labels = parts[0].dataset.tensors[1]
    counts = np.array([labels[part.indices].bincount(minlength=3).tolist() for part in parts])
    assert ((counts.max(axis=0) / counts.sum(axis=0)).mean() > 0.6) == skewed
    assert test.tensors[0].shape == (90, 1, 16, 16)


def test_idx_files_are_found_under_the_names_that_unpacking_gives(idx_folder):
    expected = load_data(idx_folder).clients[0].dataset.tensors[0]
    (idx_folder / "train-images-idx3-ubyte").rename(idx_folder / "TRAIN-images.idx3-ubyte")
    assert torch.equal(load_data(idx_folder).clients[0].dataset.tensors[0], expected)


@pytest.mark.parametrize(
    ("cause", "name", "change"),
    [
        ("has no train-images", "train-images-idx3-ubyte", None),
        ("its header says", "train-images-idx3-ubyte", lambda data: data[:-1]),
        ("not an IDX file", "train-images-idx3-ubyte", lambda data: b"<html>" + data),
        ("cannot read", "t10k-labels-idx1-ubyte.gz", lambda data: data[:-9]),
        ("89 t10k images but 90", "t10k-images-idx3-ubyte", lambda d: d[:7] + b"Y" + d[8:-256]),
    ],
)
def test_a_bad_idx_folder_names_the_cause(idx_folder, cause, name, change):
    path = idx_folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=cause):
        load_data(idx_folder)
