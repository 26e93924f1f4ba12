"""An owner who cheats alone, against parties that hold to their own files."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import astuple, replace

import numpy as np
import pytest
import safetensors.numpy
import tomlkit

from fl_chain import LocalFederation
from fl_chain.chain import development
from fl_chain.chain.abi import SHIPPED
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.provenance import code_hashes
from fl_chain.chain.releases import is_released
from fl_chain.chain.roster import Enrolment, RosterContract
from fl_chain.deployment.client_tallies import ClientTallies
from fl_chain.deployment.consent import FileConsent
from fl_chain.deployment.differences import code_differences, describe
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.deployment.party import Party
from fl_chain.errors import InputError, Refusal
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Deadlines
from fl_chain.protocol.server_step import ServerStep
from fl_chain.simulation.federation import Parties, Restored
from tests.deployment.cluster import Cluster

FIRST = Model.of({"sum": np.zeros(3, np.float32)})


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("consent")) as cluster:
        cluster.deploy().contract.publish_model(cluster.identities["owner"], FIRST)
        yield cluster


@pytest.fixture
def cluster(deployed):
    before = deployed.node.request("evm_snapshot")
    yield deployed
    deployed.node.request("evm_revert", before)


def consent_of(cluster, folder):
    party = Party(cluster.file, key=cluster.folder / "client0.json")
    return party, FileConsent(party, folder)


def open_under(cluster, change):
    """Amends, opens a round, and amends back, so that the latest amendment looks innocent."""
    owner, roster = cluster.identities["owner"], cluster.contract.registry
    honest = roster.membership()
    roster.amend(owner, replace(honest, **change(honest)))
    cluster.contract.open_round(owner)
    roster.amend(owner, honest)
    return cluster.contract.status()


def with_auditor(honest):
    settings = json.loads(honest.settings) | {"auditors": ["0x" + "66" * 20]}
    return {"settings": json.dumps(settings).encode()}


def with_momentum(honest):
    settings = json.loads(honest.settings) | {"server.momentum": 0.99}
    return {"settings": json.dumps(settings, sort_keys=True, separators=(",", ":")).encode()}


CHEATS = {
    "5 more clients differ": lambda honest: {
        "clients": {i: Enrolment(Identity().address) if i else c for i, c in honest.clients.items()}
    },
    "the size of client0 is 1 in the file but 4000": lambda honest: {
        "clients": {**honest.clients, 0: replace(honest.clients[0], size=4000)}
    },
    "hostile_clients is 1 in the file but 0": lambda honest: {
        "thresholds": replace(honest.thresholds, hostile=0)
    },
    "invited is 6 in the file but 5": lambda honest: {
        "thresholds": replace(honest.thresholds, clients=5)
    },
    "deadlines.upload is '600 s' in the file but '1 s'": lambda _: {
        "deadlines": Deadlines(1, 4, 600)
    },
    "the edge edge4 is only in the file": lambda honest: {
        "edges": [*honest.edges[:4], Identity().edge_keys]
    },
    "other settings or auditors": with_auditor,
    "opened under other settings": with_momentum,
}


@pytest.mark.parametrize("cause", CHEATS)
def test_a_round_is_refused_for_terms_that_the_owner_has_since_hidden(cluster, tmp_path, cause):
    party, consent = consent_of(cluster, tmp_path)
    status = open_under(cluster, CHEATS[cause])
    assert party.differences() == []
    with pytest.raises(Refusal, match=cause):
        consent.approve(status)


def test_an_approved_round_outlives_a_new_file_and_a_restart_but_no_other_does(cluster, tmp_path):
    party, consent = consent_of(cluster, tmp_path)
    status = open_under(cluster, lambda _: {})
    assert consent.approve(status) == ()
    changed = cluster.path.read_text().replace("upload = 600", "upload = 700")
    party.file = FederationFile.of(cluster.path, tomlkit.parse(changed).unwrap())
    assert FileConsent(party, tmp_path).approve(status) == ()
    with pytest.raises(Refusal, match=r"deadlines\.upload"):
        FileConsent(party, tmp_path).approve(replace(status, round=2))


def test_a_round_keeps_the_step_that_it_was_approved_with(cluster, tmp_path):
    party, consent = consent_of(cluster, tmp_path)
    assert json.loads(cluster.contract.registry.settings())["server.momentum"] == 0.5
    between, status = cluster.contract.status(), open_under(cluster, lambda _: {})
    consent.approve(status)
    changed = cluster.path.read_text().replace("momentum = 0.5", "momentum = 0.9\nrate = 2")
    party.file = FederationFile.of(cluster.path, tomlkit.parse(changed).unwrap())
    restarted = FileConsent(party, tmp_path)
    restarted.approve(status)
    assert restarted.server_step(status) == ServerStep(0.5, 1)
    assert restarted.server_step(between) == ServerStep(0.9, 2)
    with pytest.raises(Refusal, match=r"server\.momentum is 0\.9 .* server\.rate is 2"):
        restarted.approve(replace(status, round=2))
    with pytest.raises(InputError, match="for all parties to agree on"):
        party.file.settings([{"server.momentum": 0}])


def test_the_last_agreed_enrolment_is_taken_for_two_more_commits_only(cluster, tmp_path):
    party, consent = consent_of(cluster, tmp_path)
    status = open_under(cluster, lambda _: {})
    consent.approve(status)
    changed = cluster.path.read_text().replace('name = "client1"', 'name = "client1"\nsize = 2')
    party.file = FederationFile.of(cluster.path, tomlkit.parse(changed).unwrap())
    for commits in (1, 2):
        consent.approve(replace(status, round=1 + commits, commits=commits))
    with pytest.raises(Refusal, match="the size of client1"):
        consent.approve(replace(status, round=4, commits=3))


def commit_with_own_members(cluster, kept_edges=0):
    """The owner swaps in clients and edges of its own, commits a model, and amends back."""
    owner, contract = cluster.identities["owner"], cluster.contract
    honest = contract.registry.membership()
    edges = [cluster.identities[name] for name in cluster.edges[:kept_edges]]
    edges += [Identity() for _ in cluster.edges[kept_edges:]]
    clients = [Identity() for _ in cluster.clients]
    enrolled = {i: Enrolment(client.address) for i, client in enumerate(clients)}
    own = replace(honest, edges=[edge.edge_keys for edge in edges], clients=enrolled)
    contract.registry.amend(owner, own)
    restored = Restored(contract.address, Parties(owner, edges, clients))
    with LocalFederation(6, rpc=cluster.anvil.url, restored=restored) as federation:
        federation.publish(FIRST)
        federation.aggregate([np.ones(3)] * 6)
    contract.registry.amend(owner, honest)
    contract.open_round(owner)
    return contract.status()


def test_a_model_that_the_owners_own_edges_committed_is_refused(cluster, tmp_path):
    party, consent = consent_of(cluster, tmp_path)
    status = commit_with_own_members(cluster)
    assert party.differences() == []
    line = f'trusted_model = "{status.model_hash.hex()}"'
    with pytest.raises(Refusal, match=f"5 edges that are not in the file.*{line}"):
        consent.approve(status)

    trusting = f"{line}\n{cluster.path.read_text()}"
    party.file = FederationFile.of(cluster.path, tomlkit.parse(trusting).unwrap())
    assert consent.approve(status) == ()


def test_so_is_the_approved_model_once_those_edges_have_committed_it_again(
    cluster, tmp_path, monkeypatch
):
    """The owner would have chosen the last step, and the rule's memory."""
    _, consent = consent_of(cluster, tmp_path)
    owner, contract = cluster.identities["owner"], cluster.contract
    contract.open_round(owner)
    before = contract.status()
    consent.approve(before)
    development.skip_time(contract.node, 2 * sum(astuple(before.seating.deadlines)))
    contract.advance(owner, before.round)

    monkeypatch.setattr(Model, "moved_by", lambda model, *_, **__: model)
    status = commit_with_own_members(cluster)
    assert status.model_hash == before.model_hash
    with pytest.raises(Refusal, match="5 edges that are not in the file"):
        consent.approve(status)


@pytest.mark.parametrize(("strangers", "is_taken"), [(1, True), (2, False)])
def test_a_model_is_taken_only_if_strangers_could_not_commit_it_alone(
    cluster, tmp_path, strangers, is_taken
):
    _, consent = consent_of(cluster, tmp_path)
    status = commit_with_own_members(cluster, 5 - strangers)
    with nullcontext() if is_taken else pytest.raises(Refusal, match="2 edges that are not"):
        assert consent.approve(status) == ()


def test_such_a_model_is_refused_after_a_move_to_new_contracts_too(cluster, tmp_path):
    commit_with_own_members(cluster)
    owner, old = cluster.identities["owner"], cluster.contract
    cluster.node.request("evm_increaseTime", 2000)
    cluster.node.request("evm_mine")
    old.advance(owner, old.status().round)
    roster = RosterContract.deploy(cluster.node, owner, old.registry.membership(), "Spectral")
    roster.succeed(owner, old.address)
    old.registry.retire(owner, roster.address)
    party, consent = consent_of(cluster, tmp_path)
    party.contract = new = FederationContract.deploy_on(roster, owner, SHIPPED, 1)
    new.open_round(owner)
    with pytest.raises(Refusal, match="5 edges that are not in the file"):
        consent.approve(new.status())


def look_alike(cluster, folder, name, change, rule="Spectral"):
    """A federation with one contract's creation code changed, and a file with its true hashes."""
    artifacts = shutil.copytree(SHIPPED, folder / "artifacts")
    compiled = json.loads((artifacts / f"{name}.json").read_text())
    compiled["bytecode"] = change(bytes.fromhex(compiled["bytecode"])).hex()
    (artifacts / f"{name}.json").write_text(json.dumps(compiled))
    owner, membership = cluster.identities["owner"], cluster.contract.registry.membership()
    contract = FederationContract.deploy(
        cluster.node, owner, membership, rule=rule, artifacts=artifacts, viewing_seconds=1
    )
    table = tomlkit.parse(cluster.path.read_text()).unwrap()
    table["chain"]["code"] = {job: hash_.hex() for job, hash_ in code_hashes(contract).items()}
    return FederationFile.of(cluster.path, table), contract


def reworded(old, new):
    return lambda code: code.replace(old, new) if old in code else pytest.fail("nothing to change")


def test_contracts_that_are_no_releases_are_refused_whatever_hashes_the_file_has(cluster, tmp_path):
    change = reworded(b"bad signature", b"bad signaturE")
    found = code_differences(*look_alike(cluster, tmp_path, "SealedFederation", change))
    assert [d.text.split(" of ")[0] for d in found] == ["the federation"]


def test_the_right_code_from_another_constructor_is_refused(cluster, tmp_path):
    """This one only sets a slot to 2 that should be 1. Another could commit any model."""

    def change(code):
        constructor, *_ = code.partition(b"\xf3\xfe\x60\x80")
        at = constructor.index(b"\x60\x01") + 1
        return code[:at] + b"\x02" + code[at + 1 :]

    file, contract = look_alike(cluster, tmp_path, "SealedFederation", change)
    assert is_released("SealedFederation", cluster.node.code(contract.address))
    assert "the federation of 0x" in describe(code_differences(file, contract))


def test_other_code_under_a_built_in_rules_name_is_refused(cluster, tmp_path):
    def change(code):  # a byte of the metadata's hash, which leaves a rule that works
        return code[:-20] + bytes([code[-20] ^ 1]) + code[-19:]

    found = code_differences(*look_alike(cluster, tmp_path, "Spectral", change))
    assert describe(found) == "the rule's code is not fl-chain's spectral"


def test_a_rule_of_ones_own_needs_its_hash_in_the_file(cluster):
    table = tomlkit.parse(cluster.path.read_text()).unwrap() | {"rule": "Ours"}
    assert code_differences(FederationFile.of(cluster.path, table), cluster.contract) == []
    del table["chain"]["code"]["rule"]
    found = code_differences(FederationFile.of(cluster.path, table), cluster.contract)
    assert [difference.key for difference in found] == ["chain.code.rule"]


def test_no_client_joins_public_rounds_unless_its_own_file_says_so(tmp_path):
    with Cluster(tmp_path, distances="public") as cluster:
        silent = cluster.deploy().path.read_text().replace('distances = "public"', "")
        (tmp_path / "mine.toml").write_text(silent)
        own = ["--key", "client0.json", "--data", "client0.npz"]
        said = cluster.run("client", "mine.toml", *own, fails=True)
    assert "distances is 'sealed' in the file but 'public' on the chain" in said


def test_no_client_is_an_auditor_too(cluster):
    table = tomlkit.parse(cluster.path.read_text()).unwrap()
    table["auditor"] = [{"name": "watchdog", "account": table["client"][0]["account"]}]
    with pytest.raises(InputError, match=r"lists the account 0x\w+ twice"):
        FederationFile.of(cluster.path, table)


def test_a_first_model_of_the_owners_choice_needs_each_clients_own_file(tmp_path):
    with Cluster(tmp_path, wired=True, model="logistic") as cluster:
        trap = {"output.weight": np.eye(2, 4, dtype="f"), "output.bias": np.zeros(2, "f")}
        safetensors.numpy.save_file(trap, tmp_path / "trap.safetensors")
        for name in cluster.deploy().edges + cluster.clients:
            cluster.start(name)
        for name in cluster.edges:
            cluster.await_log(name, "listens on")
        assert "give them the new file" in cluster.owner("publish", "--weights", "trap.safetensors")
        line = f'first_model = "{cluster.file.plan.first_model.hex()}"'
        for name in cluster.clients:
            cluster.await_log(name, line)
            assert not list((cluster.state(name) / "uploads").iterdir())
        for name in cluster.clients:
            own = tmp_path / f"{name}.toml"
            own.write_text(f"{line}\n{own.read_text()}")
        assert cluster.wait(lambda status: status.commits).round <= 2


def test_edges_stay_out_of_a_round_whose_clients_the_owner_swapped(tmp_path):
    """The owner rekeys five clients to itself, to read the sixth one's update from the sum."""
    with Cluster(tmp_path, rounds=1) as cluster:
        cluster.deploy().start_all()
        assert [cluster.finish(name) for name in cluster.clients] == [0] * 6
        owner, roster = cluster.identities["owner"], cluster.contract.registry
        honest = roster.membership()
        swapped = replace(honest, models=2, **CHEATS["5 more clients differ"](honest))
        roster.amend(owner, swapped)
        for name in cluster.edges:
            cluster.await_log(name, "stays out of round 2, as")
        said = cluster.run("client", cluster.path, "--key", "client0.json", fails=True)
        assert "the client client1 is only in the file" in said
        assert not list(tmp_path.glob("edge*.state/*/uploads/2-*"))


def test_the_owners_question_is_refused_among_other_members_than_the_files(tmp_path):
    with Cluster(tmp_path).deploy() as cluster:
        (_, consent), owner = consent_of(cluster, tmp_path), cluster.identities["owner"]
        roster, tallies = cluster.contract.registry, cluster.contract.tallies
        honest = roster.membership()
        roster.amend(owner, replace(honest, **CHEATS["5 more clients differ"](honest)))
        tallies.ask(owner, bytes(range(32)), True)
        roster.amend(owner, honest)
        with pytest.raises(Refusal, match="5 more clients differ"):
            consent.approve_tally(tallies.status())


def test_a_models_tally_keeps_the_approval_of_the_round_that_committed_it(cluster, tmp_path):
    party, consent = consent_of(cluster, tmp_path)
    status = open_under(cluster, lambda _: {})
    consent.approve(status)
    table = tomlkit.parse(cluster.path.read_text())
    table["deadlines"]["upload"] = 601
    party.file = FederationFile.of(cluster.path, table.unwrap())
    assert FileConsent(party, tmp_path).approve_tally(replace(status, commits=1)).scores
    for other in (status, replace(status, commits=1, seating_hash=bytes(32))):
        with pytest.raises(Refusal, match=r"deadlines\.upload"):
            consent.approve_tally(other)


def test_a_client_saves_no_best_model_that_strangers_chose(cluster, tmp_path, monkeypatch):
    party, consent = consent_of(cluster, tmp_path)
    party.identity = cluster.identities["client0"]
    tallies = ClientTallies(party, party.contract.tallies, None, consent, tmp_path)
    monkeypatch.setattr(party.contract, "validations", lambda: {1: "forged"})
    known = [edge.account for edge in party.file.edges]
    for strangers, saved in ((1, {1: "forged"}), (2, {})):
        judges = [Identity().address for _ in range(strangers)] + known[strangers:]
        monkeypatch.setattr(party.contract.tallies, "judges", lambda _, judges=judges: judges)
        assert tallies.trusted_validations() == saved
