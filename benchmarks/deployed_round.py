"""Time a round over HTTP and TLS, with five edge processes. Prints one JSON line. Linux only.

Usage: deployed_round.py CLIENTS PARAMETERS

The clients take turns in this process, and do not train.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np
import psutil
import tomlkit

from fl_chain.chain.anvil import run_anvil
from fl_chain.chain.development import fund
from fl_chain.chain.node import Node
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.deployment.keys import PASSPHRASE_VARIABLE, create_key
from fl_chain.deployment.members import card_of
from fl_chain.deployment.party import Party
from fl_chain.node.client import Client

COMMAND, FILE = Path(sys.executable).with_name("fl-chain"), Path("federation.toml")
EDGES = [f"edge{n}" for n in range(5)]


def write_federation(node: Node, clients: list[str], parameters: int) -> None:
    """Creates and funds every party's key, and writes the federation's file in this folder."""
    members: dict[str, list[object]] = {"edge": [], "client": []}
    fund(node, create_key(Path("owner"), None).address)
    for name in EDGES + clients:
        fund(node, (identity := create_key(Path(name), None)).address)
        with socket.create_server(("127.0.0.1", 0)) as free:
            url = f"https://127.0.0.1:{free.getsockname()[1]}" if name in EDGES else None
        for role, cards in card_of(identity, name, url).items():
            members[role] += cards
    schema = {"classes": list("0123456789"), "shape": [parameters // 10 - 1]}
    deadlines = {"upload": "1h", "relay": "10m", "resolve": "1h"}
    table = {"rounds": 1, "model": "logistic", "schema": schema, "deadlines": deadlines}
    FILE.write_text(tomlkit.dumps({**table, "chain": {"rpc": node.url}, **members}))


def upload(party: Party, rng: np.random.Generator) -> None:
    """Has one client fetch the model and upload a random update."""
    with party.transport(Path("spool"), lambda _: 3600) as link:
        client = Client(party.identity, party.contract, link)
        client.submit(rng.standard_normal(client.fetch_model().dimension, dtype=np.float32))


def peak_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def measure(count: int, parameters: int, stack: ExitStack) -> dict[str, float]:
    """Deploys a federation of `count` clients and times one round. `stack` stops its processes."""
    clients, rng = [f"client{n}" for n in range(count)], np.random.default_rng(0)
    write_federation(Node(stack.enter_context(run_anvil()).url), clients, parameters)
    subprocess.run([COMMAND, "deploy", FILE, "--key", "owner"], stdout=sys.stderr, check=True)
    edges = []
    for name in EDGES:
        edges.append(edge := psutil.Popen([COMMAND, "edge", FILE, "--key", name]))
        stack.callback(edge.wait)
        stack.callback(edge.kill)
    while not all(any(c.status == "LISTEN" for c in edge.connections()) for edge in edges):
        time.sleep(0.2)
    publish: list[str | Path] = [COMMAND, "owner", "publish", FILE, "--key", "owner"]
    subprocess.run(publish, stdout=sys.stderr, check=True)
    parties = [Party(FederationFile.load(FILE), key=Path(name)) for name in clients]
    for party in parties:
        party.join()  # unlocks its key
    contract = parties[0].contract
    while not contract.status().phase.running:
        time.sleep(0.2)

    before, start = [sum(edge.cpu_times()[:2]) for edge in edges], time.perf_counter()
    for party in parties:
        upload(party, rng)
    uploaded = time.perf_counter()
    while (status := contract.status()).phase.running:
        time.sleep(0.2)
    assert (status.commits, len(status.cohort)) == (1, count)
    spent = [sum(edge.cpu_times()[:2]) - cpu for edge, cpu in zip(edges, before, strict=True)]
    return {
        "uploads_s": uploaded - start,
        "last_upload_to_commit_s": time.perf_counter() - uploaded,
        "edges_cpu_s": sum(spent),
        "busiest_edge_cpu_s": max(spent),
        "edge_peak_mb": max(map(peak_mb, edges)),
    }


if __name__ == "__main__":
    os.environ[PASSPHRASE_VARIABLE] = "benchmark"
    with tempfile.TemporaryDirectory() as folder, chdir(folder), ExitStack() as resources:
        print(json.dumps(measure(int(sys.argv[1]), int(sys.argv[2]), resources)))
