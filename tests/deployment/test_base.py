"""A frozen base in a deployment: how edges take and serve it, and whose base a client trains on."""

import numpy as np
import pytest
import safetensors.numpy
import tomlkit

from fl_chain import LocalFederation
from fl_chain.errors import Refusal
from fl_chain.model_files import read_model
from fl_chain.node.transport import GetBase, PutBase
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.model import Layout
from fl_chain.protocol.tensor_file import file_of
from tests.deployment.cluster import Cluster

# Its base is too large for one request.
OWN_CODE = """
from torch import nn

def make():
    base = nn.Sequential(nn.Linear(4, 40_000), nn.Linear(40_000, 4)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(4, 2))
"""


def test_an_edge_takes_only_the_pinned_base_and_a_client_passes_over_a_wrong_one():
    whole = WholeModel.split({"base": np.ones(9), "head": np.ones(2)}, Layout(["base"]))
    pin, data = whole.layout.base, b"".join(file_of(whole.base))
    wanted, wrong = bytes.fromhex(pin.hash), b"".join(file_of({"base": np.zeros(9)}))
    with LocalFederation(clients=3) as federation:
        federation.publish(whole.committed)
        owner, client = federation.owner.address, federation.clients[0]
        liar, *_, honest = federation.edges
        for caller, request, cause in [
            (client.identity.address, PutBase(wanted, data), "only the owner"),
            (owner, PutBase(wanted, wrong), "does not match its hash"),
            (owner, PutBase(bytes(32), data), "no committed model that pins"),
            (bytes(20), GetBase(wanted, pin.size), "not enrolled"),
        ]:
            with pytest.raises(Refusal, match=cause):
                honest.handler.handle(caller, request)
        assert honest.handler.expected_bytes(owner, PutBase(wanted, b"")) == len(data)

        liar.state.storage.bases.put((0, pin.hash), wrong)
        with pytest.raises(Refusal, match=r"edge 0: it sent another base.*lacks that base"):
            client.fetch_base(pin)
        honest.handler.handle(owner, PutBase(wanted, data))
        assert client.fetch_base(pin) == data


@pytest.mark.slow
def test_a_base_of_the_owners_choice_is_refused_until_trusted_and_then_fetched_once(tmp_path):
    (tmp_path / "own.py").write_text(OWN_CODE)
    exec(OWN_CODE, code := {})
    weights = {name: tensor.numpy() for name, tensor in code["make"]().state_dict().items()}
    safetensors.numpy.save_file(weights, tmp_path / "weights")
    with Cluster(tmp_path, wired=True, rounds=2, model="own:make") as cluster:
        table = tomlkit.parse(cluster.path.read_text())
        del table["client"][3:], cluster.clients[3:]  # each takes seconds to start
        cluster.path.write_text(tomlkit.dumps(table))
        for name in cluster.deploy().edges + cluster.clients:
            cluster.start(name)
        for name in cluster.edges:
            cluster.await_log(name, "listens on")
        cluster.owner("publish", "--weights", "weights")
        first = read_model(tmp_path / "federation.first.safetensors")
        for name in cluster.clients:
            cluster.await_log(name, f"it pins the frozen base {first.layout.base.hash}, but")
            assert not list((cluster.state(name) / "uploads").iterdir())
        for own in (tmp_path / f"{name}.toml" for name in cluster.clients):
            own.write_text(f'first_model = "{first.hash.hex()}"\n{own.read_text()}')
        assert cluster.finish("client0") == 0
        assert sum("fetching the frozen base" in line for line in cluster.logs["client0"]) == 1

        for name in cluster.edges:  # as if they had all joined since
            next((cluster.state(name) / "bases").iterdir()).unlink()
        download = ["model", cluster.path, "--key", "edge0.json"]
        assert "run `publish` again" in cluster.run(*download, fails=True)
        cluster.run(*download, "--trained-only", "--out", "trained")
        cluster.owner("publish")
        cluster.run(*download)
        saved = (cluster.state("client0") / "model.safetensors").read_bytes()
    assert saved == (tmp_path / "model.safetensors").read_bytes()
    assert read_model(tmp_path / "model.safetensors").data == (tmp_path / "trained").read_bytes()
    final = safetensors.numpy.load(saved)
    assert {n for n in weights if not np.array_equal(final[n], weights[n])} == {
        "1.weight",
        "1.bias",
    }
