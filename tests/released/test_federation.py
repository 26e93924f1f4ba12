"""A federation that a released version ran until it was killed goes on under the current code."""

import hashlib
import json
import shutil
import tomllib

import pytest

from fl_chain.chain.contract import FederationContract
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.protocol.server_step import PLAIN
from tests.deployment.cluster import Programs
from tests.released import checks
from tests.released.federation import Revived, manifests
from tests.released.pages import exploring


@pytest.fixture(scope="session")
def before(expected):
    return expected["federation"]


@pytest.fixture
def federation(copy, before):
    """With no party running yet."""
    with Revived(copy / "federation", before["options"]) as revived:
        yield revived


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def assert_commits_with_the_stored_uploads(federation, before):
    log = federation.outcome(before["round"])
    assert (log.abort_reason, log.rejected, log.named) == (None, {}, {})
    assert log.cohort == list(range(len(federation.clients)))
    assert manifests(log)[:-1] == before["manifests"]


def test_each_keystore_gives_its_card(stored):
    cards = sorted((stored / "federation").glob("*.card.toml"))
    assert len(cards) == 12
    with Programs(stored / "federation") as programs:
        for path in cards:
            card = tomllib.loads(path.read_text())
            url = ["--url", card["edge"][0]["url"]] if "edge" in card else []
            key = path.name.replace(".card.toml", ".json")
            printed = programs.run("keygen", key, "--existing", *url)
            checks.assert_reports(tomllib.loads(printed), card)


def test_the_audit_finds_the_same_and_knows_the_first_model(federation, stored, before):
    audit = ["audit", federation.path, "--model"]
    checks.assert_reports(federation.report(*audit, "model.safetensors"), before["audit"])
    first = federation.folder / "federation.first.safetensors"
    assert federation.report(*audit, first)["model_round"] == 0
    checks.loaded(stored, first, before["model"])


def test_the_explorer_shows_every_round_with_the_members_names(federation, before):
    with exploring(federation, federation.path) as explorer:
        assert before["status"]["model_hash"] in explorer.page("/")
        for number in range(1, before["round"]):
            page = explorer.page(f"/round/{number}")
            assert [n for n in federation.edges + federation.clients if n not in page] == []
        assert before["status"]["model_hash"] in explorer.page(f"/round/{before['round']}")
        checks.assert_shows_transactions(explorer, before["transactions"])


def test_a_protected_watermark_key_gives_the_same_hits(federation, before):
    given = ["--mark", "mark.json", "--model", "model.safetensors"]
    found = federation.report("watermark", "verify", federation.path, *given)
    checks.assert_reports(found, before["verify"])


def test_every_party_restarts_and_the_rounds_go_on(federation, stored, before):
    late, number = before["late"], before["round"]
    leakage = federation.state(before["noised"]) / "leakage"
    account = federation.state(late) / "leakage/account.json"
    noised, spent = checks.contents(leakage), json.loads(account.read_text())

    federation.restart(*federation.edges)
    checks.assert_reports(federation.report("status", federation.path), before["status"])
    federation.run("model", federation.path, "--key", f"{late}.json", "--out", "fetched")
    assert sha256(federation.folder / "fetched") == before["status"]["model_hash"]
    checks.assert_answers(stored, federation.folder / "fetched", before["model"])

    federation.restart(*federation.clients)
    assert_commits_with_the_stored_uploads(federation, before)
    # One more round is due, for which every client trains: with its mark, or on its noised copy.
    assert [federation.finish(name) for name in federation.clients] == [0] * len(federation.clients)
    assert federation.outcome(number + 1).cohort == list(range(len(federation.clients)))
    checks.assert_reports(checks.contents(leakage), noised)
    # The late client takes fresh noise for each round, and counts on from its stored account.
    kappa = spent["spent"] / spent["uses"]
    assert json.loads(account.read_text())["spent"] == spent["spent"] + 2 * kappa

    assert FederationFile.load(federation.path).server_step == PLAIN
    assert "owner upgrade" in federation.owner("set", "server.momentum=0.5", fails=True)
    federation.owner("set", f"rounds={number + 2}", "train.rate=0.05")
    federation.restart(*federation.clients)
    assert [federation.finish(name) for name in federation.clients] == [0] * len(federation.clients)
    status = federation.report("status", federation.path)
    assert (status["models"], status["stopped"], status["differences"]) == (number + 2, True, [])
    audit = federation.report("audit", federation.path)
    checks.assert_reports(audit, {"passed": True, "findings": before["audit"]["findings"]})


def test_an_upload_that_only_the_edges_or_only_its_client_kept_counts(federation, before):
    """When all restart, either copy makes up for the other, and would hide that it was not read."""
    *early, late = federation.clients
    kept_by_client = early[::2]
    for edge in federation.edges:
        for name in kept_by_client:
            upload = f"uploads/{before['round']}-{federation.clients.index(name)}"
            (federation.state(edge) / upload).unlink(missing_ok=True)
    federation.restart(*federation.edges, *kept_by_client, late)
    assert_commits_with_the_stored_uploads(federation, before)


def test_an_edge_opens_no_other_sum_than_its_stored_journal_has(federation, before):
    """The entry of the round before, put in this round's place, must stop this round."""
    number = before["round"]
    entry, *_ = federation.folder.glob(f"edge*.state/*/*/{number - 1}-weights")
    for edge in federation.edges:
        shutil.copy(entry, federation.state(edge) / entry.parent.name / f"{number}-weights")
    federation.restart(*federation.edges, before["late"])
    log = federation.outcome(number)
    assert log.weights
    assert log.abort_reason
    assert federation.contract.status().commits == number - 1


def stop_after_the_stored_round(federation, before):
    federation.owner("stop")
    federation.restart(*federation.edges, *federation.clients)
    assert [federation.finish(name) for name in federation.clients] == [0] * len(federation.clients)
    return federation.contract.status()


def follow_the_file(federation):
    address = tomllib.loads(federation.path.read_text())["chain"]["contract"]
    federation.contract = FederationContract(federation.contract.node, bytes.fromhex(address[2:]))


def test_it_is_upgraded_in_the_middle_of_a_round_with_its_members_model_and_marks(
    federation, before
):
    late, number, old = before["late"], before["round"], federation.contract
    account = federation.state(late) / "leakage/account.json"
    uses = json.loads(account.read_text())["uses"]
    federation.restart(*federation.edges)
    federation.spawn("upgrade", ["owner", "upgrade", federation.path, "--key", "owner.json"])
    federation.await_log("upgrade", "waiting until the last round")
    federation.restart(late)
    assert federation.finish("upgrade") == 0
    federation.finish(late, seconds=0)
    handed = old.status()
    assert (handed.round, handed.commits) == (number, number)

    follow_the_file(federation)
    assert FederationFile.load(federation.path).server_step == PLAIN
    federation.restart(*federation.clients)
    assert [federation.finish(name) for name in federation.clients] == [0] * len(federation.clients)
    log = federation.contract.round_log(number + 1)
    assert log.args("RoundOpened")[0]["modelHash"] == handed.model_hash
    assert (len(log.cohort), log.hides_verdict) == (len(federation.clients), True)
    assert json.loads(account.read_text())["uses"] == uses + 2
    given = ["--mark", "mark.json", "--model", "model.safetensors"]
    found = federation.report("watermark", "verify", federation.path, *given)
    checks.assert_reports(found, before["verify"])


def test_after_an_upgrade_no_party_goes_back_or_follows_if_the_old_contracts_play_on(
    federation, before
):
    """Version 1 can only be stopped, so its owner can start it again."""
    number = stop_after_the_stored_round(federation, before).round
    for name in federation.edges[1:]:
        federation.kill(name)
    shutil.copy(federation.path, federation.folder / "old.toml")
    federation.owner("upgrade")
    federation.await_log("edge0", "moves to those")
    federation.wait(lambda _: federation.logs["edge0"][-1].endswith(f"round {number}: idle"))
    federation.kill("edge0")

    federation.run("owner", "set", "old.toml", "--key", "owner.json")
    said = federation.run("edge", "old.toml", "--key", "edge0.json", fails=True)
    assert "never goes back" in said
    federation.spawn("edge1", ["edge", "old.toml", "--key", "edge1.json"])
    federation.wait(lambda status: status.round > number)
    said = federation.run("edge", federation.path, "--key", "edge2.json", fails=True)
    assert "the old contracts have played on" in said


def test_a_client_without_its_state_joins_only_if_its_file_accepts_public_distances(federation):
    shutil.rmtree(federation.state("client0"))
    own = ["--key", "client0.json", "--data", "client0.npz"]
    said = federation.run("client", federation.path, *own, fails=True)
    assert 'add distances = "public"' in said
