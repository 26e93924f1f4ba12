"""How a federation's file says when blocks are final."""

import json

import pytest

from fl_chain.chain.finality import Finality
from fl_chain.deployment import owner
from fl_chain.deployment.keys import PASSPHRASE_VARIABLE
from fl_chain.deployment.party import Party
from fl_chain.deployment.settings import DeploymentSettings
from fl_chain.errors import InputError
from tests.deployment.cluster import Cluster


def test_the_owner_sets_finalized_and_a_running_party_follows_the_new_file(tmp_path, monkeypatch):
    monkeypatch.setenv(PASSPHRASE_VARIABLE, "test")
    with Cluster(tmp_path) as cluster:

        def party(name):
            return Party(cluster.file, key=tmp_path / f"{name}.json")

        owner.deploy(party("owner"))
        edge, before = party("edge0"), json.loads(cluster.file.agreed())
        assert edge.finality == Finality(0)
        owner.amend(party("owner"), lambda _: None, ["confirmations=Finalised"])
        agreed = json.loads(edge.contract.registry.settings())
        assert agreed == before | {"confirmations": "finalized"}
        edge.reread()
        assert edge.finality == Finality("finalized")


@pytest.mark.parametrize("value", ["safe", -1, True, 1.5])
def test_anything_else_is_refused_with_both_choices(value):
    with pytest.raises(InputError, match=r'confirmations cannot be .* blocks, or "finalized"'):
        DeploymentSettings.of({"confirmations": value})
