"""`on_round`, and what the setting `track` does without its libraries; installed/with_trackers.py
has the rest."""

import json
import sys
from dataclasses import dataclass

import pytest
from torch import nn

from fl_chain import InputError, RoundRecord
from fl_chain.experiments.sweep import sweep
from fl_chain.scores import Scores
from fl_chain.simulation.tracking import figures_of
from tests.learning.toys import train


def linear():
    return nn.Linear(6, 4)


def test_on_round_gets_each_new_record_once_it_is_saved(tmp_path):
    seen = []

    def note(record):
        seen.append((record, len(json.loads((tmp_path / "summary.json").read_text())["rounds"])))

    train(linear, rounds=2, out=tmp_path, on_round=note)
    run = train(linear, rounds=3, out=tmp_path, on_round=note, resume=True)
    assert seen == list(zip(run.rounds, [1, 2, 3], strict=True))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"on_round": lambda: None}, "on_round must be a function of one argument"),
        ({"on_round": "print"}, "on_round must be a function of one argument"),
        ({"track": "wandb"}, "track cannot be 'wandb': it should be tensorboard, mlflow"),
        ({"track": "mlflow"}, r'track=mlflow needs that package: run pip install "\.\[mlflow\]"'),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    given, message, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(InputError, match=message):
        train(linear, out=tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()


def test_a_sweep_is_not_tracked(tmp_path):
    with pytest.raises(InputError, match="set track=none"):
        sweep([{"track": "tensorboard"}], {"seed": ["0"]}, tmp_path, 1)


def test_every_number_of_a_record_is_a_figure_however_nested():
    @dataclass
    class Check:
        scores: Scores
        passed: bool

    @dataclass(frozen=True, kw_only=True)
    class Extended(RoundRecord):
        check: Check

    record = train(linear, rounds=1).rounds[0]
    check = Check(Scores(auc=0.75, metrics={"f1": 0.5}), True)
    figures = figures_of(Extended(**vars(record), check=check))
    expected = {"round": 1, "loss": record.loss, "invited": 8, "flagged": len(record.flagged)}
    expected |= {"seconds/training": record.seconds["training"]}
    expected |= {"check/auc": 0.75, "check/metrics/f1": 0.5, "check/passed": 1}
    assert expected.items() <= figures.items()
    assert not {"r2", "shares", "model_hash"} & figures.keys()
