"""The commands of a deployed federation, as its owner and its operators type them."""

import json
import re
import ssl
import urllib.error
import urllib.request

import numpy as np
import psutil
import pytest
import safetensors.numpy
from eth_account import Account
from prometheus_client.parser import text_string_to_metric_families

from fl_chain.chain.development import fund
from fl_chain.chain.state import Phase
from fl_chain.deployment.keys import development_accounts
from fl_chain.network.tls import fingerprint, is_loopback
from fl_chain.protocol.identity import Identity
from tests.deployment import chaos, soak
from tests.deployment.cluster import Cluster, write_key
from tests.deployment.oracle import wrongs

# fl-chain takes this for another host. It is short for 127.0.0.1, so a guard that fails to refuse
# it opens nothing to the network.
ELSEWHERE = "127.1"


def fetch(cluster, edge, path):
    unverified = ssl._create_unverified_context()
    try:
        response = urllib.request.urlopen(
            f"https://127.0.0.1:{cluster.ports[edge]}{path}", context=unverified
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def test_a_short_chaos_run_finds_nothing_wrong(tmp_path, capsys):
    assert chaos.run(16, 1, tmp_path) == []
    assert re.fullmatch(r"1\d faults, 0 wrong", capsys.readouterr().out.splitlines()[-1])


def test_an_edges_disk_and_open_files_stay_flat_and_a_stop_deletes_the_seeds(tmp_path):
    early, late = soak.run(14, tmp_path)
    assert late.files <= early.files + 8  # the uploads of the round under way
    assert late.descriptors <= early.descriptors + 12
    assert not list(tmp_path.glob("edge*.state/*/uploads/*"))


def test_the_owner_changes_members_and_terms_while_rounds_go_on(tmp_path):
    with Cluster(
        tmp_path, rounds=2, confirmations=1, deadlines={"upload": 8, "relay": 2}
    ) as cluster:
        cluster.deploy().start_all()
        assert [cluster.finish(name) for name in cluster.clients] == [0] * 6

        for name in ("client6", "client1b", "edge5"):
            cluster.add_party(name)
        cluster.owner("enrol", "client6.card.toml", "edge5.card.toml")
        cluster.owner("remove", "CLIENT0", "edge0")
        cluster.owner("rotate", "client1", "client1b.card.toml")
        assert "must be from 0 to 1" in cluster.owner("set", "hostile_clients=2", fails=True)
        assert "only `fl-chain owner upgrade`" in cluster.owner("set", "faulty_edges=0", fails=True)
        cluster.kill("edge0")
        clients = ["client1b", *cluster.clients[2:], "client6"]
        cluster.start("edge5")
        cluster.await_log("edge5", "listens on")
        cluster.owner("set", "rounds=1000", "deadlines.upload=2m", "train.rate=0.1")
        for name in clients:
            cluster.start(name)
        status = cluster.wait(lambda status: status.commits >= 4)
        assert (sorted(status.seating.ids), status.seating.deadlines.upload) == (
            [1, 2, 3, 4, 5, 6],
            120,
        )
        assert cluster.path.read_text().startswith("# Our consortium")

        cluster.owner("stop")
        assert [cluster.finish(name) for name in clients] == [0] * 6
        report = json.loads(cluster.run("status", cluster.path, "--json"))
        assert (report["stopped"], report["differences"]) == (True, [])
        assert [(e["name"], e["problems"]) for e in report["edges"]] == [
            (f"edge{n}", []) for n in range(1, 6)
        ]
        assert wrongs(cluster) == []

        cluster.run("model", cluster.path, "--key", "client6.json")
        saved = (tmp_path / "model.safetensors").read_bytes()
        assert saved == (cluster.state("client6") / "model.safetensors").read_bytes()
        assert safetensors.numpy.load(saved)["output.bias"].shape == (2,)
        removed = cluster.run(
            "model", cluster.path, "--key", "client0.json", "--out", "x", fails=True
        )
        assert "by an enrolled party" in removed

        cluster.owner("hand-over", "--to", report["edges"][0]["account"])
        cluster.run("owner", "hand-over", cluster.path, "--key", "edge1.json")
        assert "the owner is " + report["edges"][0]["account"] in cluster.owner("stop", fails=True)


def test_a_client_does_not_share_with_edges_that_its_file_lacks(tmp_path):
    with Cluster(tmp_path, wired=True) as cluster:
        cluster.deploy().start_all().wait(lambda status: status.commits)
        cluster.add_party("edge5")
        cluster.owner("rotate", "edge4", "edge5.card.toml")
        new = cluster.identities["edge5"].address
        number = cluster.wait(lambda status: status.seating.edge_of(new) is not None).round
        for name in cluster.clients:
            cluster.await_log(name, "is only on the chain")
            assert not list((cluster.state(name) / "uploads").glob(f"{number}-*"))
        for name in cluster.clients + cluster.edges[:4]:  # no restart is needed
            (tmp_path / f"{name}.toml").write_text(cluster.path.read_text())
        cluster.wait(lambda status: status.round > number)
        assert cluster.contract.past(number).phase == Phase.COMMITTED


def test_health_and_metrics_show_an_edge_that_is_out_of_ether(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.deploy().start_all().wait(lambda status: status.commits)
        assert fetch(cluster, "edge0", "/health")[0] == 200
        families = text_string_to_metric_families(fetch(cluster, "edge0", "/metrics")[1])
        values = {sample.name: sample.value for family in families for sample in family.samples}
        assert values["fl_chain_round"] >= 1 < values["fl_chain_gas_used"]

        account = "0x" + cluster.identities["edge0"].address.hex()
        cluster.node.request("anvil_setBalance", account, "0x1")
        cluster.await_log("edge0", "is out of ether: it has 1e-18 ether")
        status, body = fetch(cluster, "edge0", "/health")
        assert (status, json.loads(body)["problems"][0]) == (503, "its account is out of ether")
        assert psutil.Process(cluster.pid("client0")).connections()
        assert all(
            c.status != "LISTEN" for c in psutil.Process(cluster.pid("client0")).connections()
        )


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("deployed")) as cluster:
        yield cluster.deploy()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            "hostile_clients = 1",
            "hostile_clients = 0",
            "hostile_clients is 0 in the file but 1 on the chain",
        ),
        (
            "relay = 4",
            'relay = "1m"',
            "deadlines.relay is '60 s' in the file but '4 s' on the chain",
        ),
        ("format = 2", "train.rate = 0.5", "train.rate is 0.5 in the file but 0.1 on the chain"),
        ("format = 2", 'rule = "mean"', "rule is 'mean' in the file but 'spectral' on the chain"),
        ('"sealed"', '"public"', "distances is 'public' in the file but 'sealed' on the chain"),
        ("format = 2", 'viewing = "1d"', "viewing is '86400 s' in the file but '31536000 s'"),
        ('name = "client1"', 'name = "client1"\nsize = 9', "the size of client1 is 9 in the file"),
        (
            'watermarks = "0x',
            'watermarks = "' + "0" * 64 + '" # ',
            "chain.code.watermarks is '0x000",
        ),
        ("shape = [4]", "shape = [5]", "schema is '"),
        ("id = 31337", "id = 5", "chain.id is 5 in the file but 31337 at the node"),
        ("https://127.0.0.1", f"http://{ELSEWHERE}", "plain HTTP is only for loopback"),
        ("format = 2", "format = 3", "format in "),
        ('"client1"', '"Client0"', "lists the name client0 twice"),
        ("relay = 4", "relai = 4", "deadlines.relai is unknown"),
    ],
)
def test_a_party_whose_file_differs_refuses_to_start_and_says_which(deployed, old, new, cause):
    (deployed.folder / "mine.toml").write_text(deployed.path.read_text().replace(old, new))
    said = deployed.run("edge", "mine.toml", "--key", "edge0.json", fails=True)
    assert (cause in said, said.count("\n")) == (True, 0), said


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("edge FILE --key client0.json", "lists as no edge"),
        (f"edge FILE --key edge0.json --behind-proxy --listen {ELSEWHERE}:1", "only for loopback"),
        ("edge FILE --key edge0.json --state .", "holds something else"),
        ("edge FILE --key edge0.card.toml", "not an Ethereum keystore"),
        (
            "edge FILE --key edge0.json --passphrase-file edge0.card.toml",
            "passphrase of edge0.json is wrong",
        ),
        ("client FILE --key edge0.json --data client0.npz", "not enrolled as a client"),
        ("client FILE --key client0.json", "give --data"),
        ("client FILE --key client0.json --set train.rate=9", "only the owner sets it"),
        ("deploy FILE --key owner.json", "names a contract already"),
        ("owner stop FILE --key edge0.json", "the owner is 0x"),
        ("owner remove FILE nobody --key owner.json", "no member 'nobody'"),
        ("owner publish FILE --key owner.json", "only 0 edges took the model"),
        ("keygen owner.json", "never overwritten"),
        (f"keygen new.json --url http://{ELSEWHERE}", "only for loopback"),
    ],
)
def test_a_mistake_names_its_cause_and_changes_no_file(deployed, arguments, cause):
    before = deployed.path.read_bytes()
    assert cause in deployed.run(*arguments.replace("FILE", deployed.path.name).split(), fails=True)
    assert deployed.path.read_bytes() == before


def test_only_the_plain_names_of_loopback_count_as_it():
    own, others = ["localhost", "127.0.0.1", "::1"], ["0.0.0.0", "::", "edge.example", ELSEWHERE]
    assert list(filter(is_loopback, own + others)) == own


@pytest.mark.parametrize("secret", ["anvil", "one"])
def test_well_known_keys_are_refused_on_a_chain_that_is_not_local(tmp_path, secret):
    Account.enable_unaudited_hdwallet_features()
    anvils = Account.from_mnemonic("test " * 11 + "junk", account_path="m/44'/60'/0'/0/3")
    identity = Identity(bytes(anvils.key) if secret == "anvil" else (1).to_bytes(32, "big"))
    assert (identity.address in development_accounts()) == (secret == "anvil")
    with Cluster(tmp_path, anvil_options=["--chain-id", "2026"]) as cluster:
        write_key(tmp_path / "owner.json", identity)
        said = cluster.run("deploy", cluster.path, "--key", "owner.json", fails=True)
    assert re.search("anyone can know the key of 0x.* refused on chain 2026", said)


def test_a_key_gives_the_same_card_for_ever():
    identity = Identity(bytes(range(32)))
    assert identity.edge_keys.sealing_key.hex()[:32] == "8c7fe14e981477a8fff36229db4ac4cc"
    assert fingerprint(identity).hex()[:32] == "6b91df351b157fccb14b02343e4ea7ee"


def test_a_deployed_client_marks_the_model_and_noises_its_data(tmp_path, rng):
    train = {"batch": 16, "rate": 0.2}
    with Cluster(tmp_path, features=200, rounds=14, rule="mean", train=train) as cluster:
        labels = np.arange(400) % 2
        for name in cluster.clients:  # a hard task, whose updates are long enough to carry a mark
            inputs = rng.normal(size=(400, 200)) + 0.1 * labels[:, None]
            np.savez(tmp_path / f"{name}.npz", x=inputs, y=labels)
        cluster.deploy()
        marking = ["--mark", "mark.json", "--set", "watermark.strength=3"]
        own = [cluster.path, "--key", "client0.json", "--data", "client0.npz", *marking]
        assert "out of ether" in cluster.run("watermark", "register", *own, fails=True)
        fund(cluster.node, cluster.identities["client0"].address)
        assert "registered mark 0" in cluster.run("watermark", "register", *own)
        assert "ciphertext" in (tmp_path / "mark.json").read_text()

        cluster.clients = cluster.clients[2:]
        cluster.start("client0", *marking, "--out", "final.safetensors")
        cluster.start("client1", "--set", "leakage.kappa=500")
        cluster.start_all()
        assert cluster.finish("client0") == cluster.finish("client1") == 0
        assert any("500 nats of each example" in line for line in cluster.logs["client1"])
        assert any("is strong enough for a claim" in line for line in cluster.logs["client0"])
        suspect = ["--mark", "mark.json", "--model", "final.safetensors"]
        cluster.run("watermark", "claim", cluster.path, *suspect, "--publish", "client0.json")
        where = ["--rpc", cluster.anvil.url, "--contract", "0x" + cluster.contract.address.hex()]
        said = cluster.run("watermark", "check", "claim.json", *where, *suspect[2:])
        assert "the earliest claim that holds is claim.json" in said
        assert "audit passed" in cluster.run("audit", cluster.path, "--key", "edge0.json")
