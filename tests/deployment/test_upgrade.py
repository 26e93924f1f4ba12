"""`fl-chain owner upgrade` on a running federation. tests/released upgrades one of version 1."""

import json
import shutil

import pytest

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.roster import RosterContract
from fl_chain.chain.state import Phase
from fl_chain.errors import Reverted
from fl_chain.protocol.memory import NO_MEMORY
from tests.deployment.cluster import Cluster


def test_parties_follow_to_new_contracts_without_a_restart_and_never_go_back(tmp_path):
    with Cluster(tmp_path, confirmations=1) as cluster:
        for name in ("client6", "client7"):
            cluster.add_party(name)
        cluster.deploy().owner("enrol", "client6.card.toml", "client7.card.toml")
        cluster.owner("remove", "client2", "client7")  # which leaves gaps among the ids
        cluster.clients = [*cluster.clients[:2], *cluster.clients[3:], "client6"]
        cluster.start_all().wait(lambda status: status.commits > 1)  # so momentum has begun
        old = cluster.contract
        shutil.copy(cluster.path, tmp_path / "old.toml")

        assert "upgraded to 0x" in cluster.owner("upgrade", "--set", "rule=mean")
        cluster.contract = new = FederationContract(cluster.node, cluster.file.plan.chain.contract)
        last = old.status()
        status = cluster.wait(lambda status: status.commits > last.commits + 1)
        first = new.round_log(last.round + 1)
        assert new.past(last.round + 1).phase == Phase.COMMITTED
        assert first.args("RoundOpened")[0]["modelHash"] == last.model_hash
        assert first.args("VerdictFixed")[0]["memoryHash"] == NO_MEMORY  # as the rule is another
        assert any(old.sealed_status(last).memory_hash)
        assert (sorted(status.seating.ids), len(first.cohort)) == ([0, 1, 3, 4, 5, 6], 6)
        assert (new.registry.rule().name(), old.status().round) == ("mean", last.round)
        assert json.loads(cluster.run("status", cluster.path, "--json"))["differences"] == []

        owner = cluster.identities["owner"]
        with pytest.raises(Reverted, match="AlreadyRetired"):
            old.open_round(owner)
        cluster.kill("edge0")
        said = cluster.run("edge", "old.toml", "--key", "edge0.json", fails=True)
        assert "replaced for good" in said


def test_an_upgrade_that_was_killed_goes_on_with_the_successor_that_it_named(tmp_path):
    with Cluster(tmp_path, distances="public") as cluster:
        old, owner = cluster.deploy().contract, cluster.identities["owner"]
        roster = RosterContract.deploy(cluster.node, owner, old.registry.membership(), "Spectral")
        roster.succeed(owner, old.address)
        old.registry.retire(owner, roster.address)
        cluster.owner("upgrade", "--set", "distances=sealed")
        new = FederationContract(cluster.node, cluster.file.plan.chain.contract)
        assert (new.registry.address, new.kind.sealed) == (roster.address, True)
