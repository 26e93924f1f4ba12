"""What `import fl_chain` offers, and the keywords of `simulate`."""

import json
from importlib import import_module
from typing import get_args, get_type_hints, is_typeddict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fl_chain
from examples import own_lab
from fl_chain.simulation.keywords import Keywords
from fl_chain.simulation.settings import SimulationSettings
from tests.learning.toys import train
from tools.artifacts import ROOT


def test_dir_lists_the_public_names_and_the_docs_describe_each():
    names, docs = dir(fl_chain), (ROOT / "docs/python.md").read_text()
    assert {"simulate", "Datasets", "RoundRecord", "View", "Context", "Cohort", "Verdict"} < {
        *names
    }
    for name in names:
        assert getattr(fl_chain, name).__name__ == name
        assert f"`{name}`" in docs


def test_every_setting_is_a_typed_keyword():
    def keys(hints, prefix=""):
        for name, kind in hints.items():
            section = next(filter(is_typeddict, (kind, *get_args(kind))), None)
            yield from keys(get_type_hints(section), f"{name}.") if section else [prefix + name]

    settings = {key for key in SimulationSettings().flat() if not key.startswith("data.")}
    assert set(keys(get_type_hints(Keywords))) == (settings - {"model"}) | {
        "flower.config",
        "flower.node",
    }


def test_a_function_stands_for_its_name(tmp_path):
    def run(**keywords):
        return train(lambda: nn.Linear(6, 4), rounds=2, private=False, **keywords)

    rule, attack = "examples.own_lab:clipped_mean", "examples.own_lab:boosted_flip"
    named = run(rule=rule, attack={"name": attack})
    given = run(rule=own_lab.clipped_mean, attack=own_lab.boosted_flip, out=tmp_path)
    assert given.model_hash == named.model_hash != run(rule=rule).model_hash
    stored = json.loads((tmp_path / "summary.json").read_text())["settings"]
    assert (stored["rule"], stored["attack.name"]) == (rule, attack)


def test_a_function_is_no_private_rule():
    with pytest.raises(fl_chain.InputError, match=r"cannot run privately.*private=false"):
        train(lambda: nn.Linear(6, 4), private=True, rule=lambda updates, _: np.mean(updates, 0))


def test_load_data_takes_a_function():
    examples = TensorDataset(torch.zeros(12, 2), torch.arange(12) % 2)
    data = fl_chain.load_data(lambda: (examples, None), clients=3)
    assert [len(part) for part in data.clients] == [4, 4, 4]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("chain.anvil", "run_anvil"),
        ("chain.development", "fund"),
        ("chain.node", "Node from_hex"),
        ("lab.defence", "Context"),
        ("lab.view", "View"),
        ("learning.models", "mlp"),
        ("protocol.draw", "chance_of_more"),
        ("protocol.encoding", "Floats"),
        ("protocol.parameters", "Address"),
        ("protocol.verdict", "Cohort Verdict"),
    ],
)
def test_what_released_docs_and_examples_import_is_still_there(module, names):
    assert set(names.split()) <= set(vars(import_module(f"fl_chain.{module}")))
