"""Measures a client's bytes and an edge's memory in a deployed fine-tuning. Linux only.

Usage: PYTHONPATH=. deployed_fine_tuning.py [lora | no-base]

Five edges and six clients run the real commands, and every connection goes through a proxy that
counts its bytes. `lora` is the model of fine_tuning.py. `no-base` trains as many parameters, and
has nothing frozen. Prints one JSON line.
"""

import json
import sys
import tempfile
from typing import Any

import psutil
import tomlkit

from benchmarks.deployed_round import peak_mb
from benchmarks.fine_tuning import BATCH, RATE, load_text
from fl_chain.model_files import read_model
from tests.deployment.cluster import Cluster

ROUNDS, TRAINED = 3, 147_456


def own_text() -> Any:
    return load_text()[1][0]


def measure(folder: str, has_base: bool) -> dict[str, float]:
    model = "benchmarks.fine_tuning:make_model" if has_base else "logistic"
    train = {"optimiser": "adamw", "rate": RATE, "batch": BATCH, "steps": 1}
    given = {"rounds": ROUNDS, "model": model, "train": train}
    deadlines = {"upload": 600, "relay": 30, "resolve": 600}
    features = 1 if has_base else TRAINED // 2 - 1
    with Cluster(folder, features, wired=True, deadlines=deadlines, **given) as cluster:
        if has_base:
            table = tomlkit.parse(cluster.path.read_text())
            del table["schema"]
            cluster.path.write_text(tomlkit.dumps(table))
        for name in cluster.deploy().edges:
            cluster.start(name)
            cluster.await_log(name, "listens on")
        cluster.owner("publish")
        for name in cluster.clients:
            data = "benchmarks.deployed_fine_tuning:own_text" if has_base else f"{name}.npz"
            cluster.spawn(name, ["client", f"{name}.toml", "--key", f"{name}.json", "--data", data])
        assert [cluster.finish(name, 600) for name in cluster.clients] == [0] * 6

        def most_a_round(peers: list[str]) -> float:
            lines = cluster.board.lines
            totals = (sum(lines[name, peer].carried for peer in peers) for name in cluster.clients)
            return float(max(totals)) / ROUNDS

        first = read_model(cluster.folder / "federation.first.safetensors")
        return {
            "adapter_bytes": 4 * first.dimension,
            "base_bytes": first.layout.base.size if first.layout.base else 0,
            # Both include the client's start, and its download of the final model.
            "bytes_a_round_with_edges": most_a_round(cluster.edges),
            "bytes_a_round_with_the_chain": most_a_round(["chain"]),
            "edge_peak_mb": max(peak_mb(psutil.Process(cluster.pid(e))) for e in cluster.edges),
        }


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["lora"], ["no-base"]):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(measure(temporary, sys.argv[1:] != ["no-base"])))
