"""`run.predict` and `fl_chain.predict`, on users' own modules and on examples in memory."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from torch import nn
from torch.nn import functional

import fl_chain
from fl_chain import InputError
from tests.commands import command
from tests.learning.test_first_model import before_a_head
from tests.learning.toys import TEST, Calls, mapped, train

INPUTS = TEST.tensors[0]


def columns(table, prefix):
    return np.stack([table[name] for name in table.column_names if name.startswith(prefix)], 1)


def then(*layers, outputs=4):
    return lambda: nn.Sequential(nn.Linear(6, outputs), *layers)


def frozen():
    module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    module[0].requires_grad_(False)
    return module


def with_a_random_constant():
    shift = torch.randn(6)
    return Calls(lambda module, x: module.first(x + shift))


def both(ones):
    return torch.cat([1 - ones, ones], 1)


def softmax(outputs):
    return outputs.softmax(1)


def same(value):
    return value


def step(model, batch):
    return functional.nll_loss(model(batch[0]).log(), batch[1])


# Each module, its labels from the four classes, its outputs as probabilities, and its settings.
CLASSIFIERS = {
    "logits": (then(), same, softmax, {}),
    "softmax": (then(nn.Softmax(1)), same, same, {}),
    "one logit": (then(outputs=1), lambda y: y % 2, lambda z: both(z.sigmoid()), {}),
    "sigmoid": (then(nn.Sigmoid(), outputs=1), lambda y: y % 2, both, {}),
    "own step": (then(nn.Softmax(1)), same, same, {"train.step": step, "task": "classification"}),
    "frozen base": (frozen, same, softmax, {}),
    "lazy": (lambda: nn.LazyLinear(4), same, softmax, {}),
    "starts from data": (before_a_head(flag="attribute"), same, softmax, {}),
    "random constant": (with_a_random_constant, same, softmax, {"seed": 3}),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_run_and_its_folder_predict_as_the_module_does(name):
    make, label, as_probabilities, settings = CLASSIFIERS[name]
    run = train(make, *mapped(lambda x, y: (x, label(y))), rounds=2, out="run", **settings)
    expected = as_probabilities(run.model(INPUTS)).detach().numpy()
    for table in (run.predict(INPUTS), fl_chain.predict("run", INPUTS.numpy(), model=make)):
        assert columns(table, "probability") == pytest.approx(expected, abs=1e-5)
        is_right = table["prediction"].to_numpy() == label(TEST.tensors[1]).numpy()
        assert is_right.mean() == run.accuracy


def sized(shape, classes):
    return nn.Sequential(nn.Linear(*shape, 3), nn.Linear(3, classes))


def test_the_command_asks_for_the_code_of_a_run_from_python():
    run = train(sized, rounds=1, out="run")
    np.savez("new.npz", x=INPUTS[:5].numpy())
    with pytest.raises(InputError, match="run does not name its model's code: give --model"):
        command("predict", "run", "new.npz")
    _, text = command("predict", "run", "new.npz", "--model", f"{__name__}:sized")
    classes = [int(line.split(",")[1]) for line in text.splitlines()[1:]]
    assert classes == run.model(INPUTS[:5]).argmax(1).tolist()


def test_a_killed_run_is_completed_by_its_own_base_and_by_no_other():
    run = train(frozen, rounds=1, out="run")
    Path("run/model.safetensors").unlink()
    assert fl_chain.predict("run", INPUTS, model=frozen) == run.predict(INPUTS)
    with pytest.raises(InputError, match="frozen tensors are not the base"):
        fl_chain.predict("run", INPUTS, model=frozen, seed=1)


def test_several_values_or_answers_get_a_column_each():
    run = train(then(outputs=2), *mapped(lambda x, y: (x, x[:, :2] / 3)), rounds=1)
    assert columns(run.predict(INPUTS), "prediction_") == pytest.approx(
        run.model(INPUTS).detach().numpy(), abs=1e-5
    )
    run = train(then(outputs=2), *mapped(lambda x, y: (x, (x[:, :2] > 1).float())), rounds=1)
    table, expected = run.predict(INPUTS), run.model(INPUTS).sigmoid().detach().numpy()
    assert columns(table, "probability_") == pytest.approx(expected, abs=1e-5)
    assert (columns(table, "prediction_") == (expected > 0.5)).all()


def test_outputs_of_unknown_meaning_are_not_guessed_at():
    run = train(then(nn.Softmax(1)), rounds=1, train={"step": step})
    with pytest.raises(InputError, match="set task to classification or regression"):
        run.predict(INPUTS)
    found = columns(run.predict(INPUTS, task="classification"), "probability")
    assert found == pytest.approx(run.model(INPUTS).detach().numpy(), abs=1e-5)
    with pytest.raises(InputError, match="could be logits or probabilities"):
        replace(run, model=then(nn.Sigmoid())()).predict(INPUTS, task="classification")


def test_the_best_model_comes_with_its_own_threshold(capsys):
    data = mapped(lambda x, y: (x, y % 2))
    early, late = (train(then(outputs=2), *data, rounds=rounds) for rounds in (1, 3))
    run = replace(late, threshold=0.3, best_model=early.model, best_round=1, best_threshold=0.8)
    for last, module, threshold in ((False, early.model, 0.8), (True, late.model, 0.3)):
        expected = (module(INPUTS).softmax(1)[:, 1] > threshold).long().tolist()
        assert run.predict(INPUTS, last=last)["prediction"].to_pylist() == expected
    assert capsys.readouterr().err.splitlines() == [
        "predicting by the best model, of round 1, with a threshold of 0.8",
        "predicting by the last model, with a threshold of 0.3",
    ]


def test_a_table_in_memory_gives_what_its_file_does(patients):
    data = fl_chain.load_data(patients, label="outcome", clients=3)
    run = fl_chain.simulate(sized, data, rounds=1, private=False, progress=False)
    expected, frame = run.predict(patients), pd.read_csv(patients, dtype={"id": str})
    indexed = frame.astype({"ward": "category"}).set_index("id")
    for given in (frame, indexed, pa.table(frame), frame.to_dict("list")):
        assert run.predict(given) == expected
    some = run.predict(frame.drop(columns="id").iloc[[9, 4]])
    assert some["index"].to_pylist() == [9, 4]
    assert columns(some, "prob") == pytest.approx(columns(expected, "prob")[[9, 4]], abs=1e-6)
    with pytest.raises(InputError, match="takes a table with the columns age, hours, ward"):
        run.predict(np.zeros((2, 4)))


def test_predicting_leaves_the_module_as_it_was():
    run = train(frozen, rounds=1)
    expected = run.predict(INPUTS)
    run.model.train()
    assert (run.predict(INPUTS), run.model[1].training) == (expected, True)
    assert run.predict(INPUTS[:1])["prediction"][0] == expected["prediction"][0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.tensor([[0.0] * 6, [torch.nan] * 6]), "NaN or infinity for index 1 of the array"),
        (np.zeros((2, 5)), r"cannot take torch\.float64 inputs of shape \(5,\)"),
        (np.zeros((0, 6)), "has no examples"),
        ([[0.0] * 6], "must be a path, a DataFrame"),
        ({"age": [1], "Age": [2]}, "has 2 columns named 'age'"),
        ({"age": [1, "x"]}, "cannot read the dict as a table"),
    ],
)
def test_bad_examples_name_their_cause(given, message):
    with pytest.raises(InputError, match=message):
        train(then(), rounds=1).predict(given)
