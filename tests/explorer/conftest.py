import shutil

import pytest
from torch import nn

from fl_chain.simulation.federation import LocalFederation
from tests.learning.toys import train
from tests.promises.hostile import LyingEdge, turn

MARKUP = "<img src=x onerror=alert(1)>&amp;"


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A run with two sign-flippers, in which edge 3 lies."""
    folder, publish = tmp_path_factory.mktemp("runs") / MARKUP, LocalFederation.publish

    def with_a_liar(federation, model):
        publish(federation, model)
        turn(federation.edges[3], LyingEdge)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalFederation, "publish", with_a_liar)
        attack = {"name": "sign-flip", "fraction": 0.25}
        return train(lambda: nn.Linear(6, 4), rounds=3, private=True, out=folder, attack=attack)


@pytest.fixture
def folder(recorded, tmp_path):
    return shutil.copytree(recorded.folder, tmp_path / "run")
