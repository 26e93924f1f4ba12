"""Records what a release stores, so that the tests in this folder hold every later release to it.

Run it once with the code of a release that brings a new format, and commit the archive:

    python -m tests.released.record tests/released/v2.tar.xz

An archive is never made again: only its release's code can write what its users have.

| in the archive  | holds                                                                        |
| --------------- | ---------------------------------------------------------------------------- |
| `data/`         | made-up data, which the runs name relative to the archive's root             |
| `runs/`         | a run folder for each of `RUNS`, and `python`, which `user.py` trains        |
| `claim.json`    | a claim to the mark in `runs/watermarked`                                    |
| `sweep/`        | a finished sweep, less its picture                                           |
| `federation/`   | all parties' files, after a kill in mid-round; the chain is in `chain.jsonl` |
| `expected.json` | what the release reported about all these, and the options that it was given |

Every key in it is made for the purpose and guards nothing. The passphrase is `test`.
"""

import getpass
import json
import lzma
import re
import runpy
import shutil
import socket
import sys
import tarfile
import tempfile
import time
from contextlib import chdir
from io import BytesIO
from pathlib import Path

import numpy as np
import safetensors.torch
import tomlkit
import torch

import fl_chain
from fl_chain.chain.development import fund
from tests.commands import command, settings
from tests.deployment.cluster import Cluster, Programs
from tests.released.federation import Revived, manifests
from tests.released.pages import exploring

# Shares and signatures do not compress, so each run has as few rounds and parties as serve it.
COMMON = {"model": "logistic", "rounds": 2, "train__batch": 8}
FEW = {"clients": 3, "edges": 3, "faulty_edges": 0}
BLOBS = {"data__source": "data/blobs.npz"}
ATTACKED = {"attack__name": "sign-flip", "attack__fraction": 0.15}
RUNS = {
    "plain": {"data__source": "data/sites/*.npz", **ATTACKED},
    "tabular": {"data__source": "data/patients.csv", "data__label": "outcome", **FEW},
    "watermarked": {
        "data__source": "data/noise.npz",
        **FEW,
        "rule": "mean",
        "rounds": 4,
        "train__epochs": 3,
        "watermark__owners": 1,
        "watermark__method": "step-by-step",
        "watermark__strength": 10,
    },
    "noised": {**BLOBS, **FEW, "leakage__kappa": 5},
    "plaintext": {**BLOBS, **ATTACKED, "clients": 7, "model": "mlp", "private": False},
    "drawn": {**BLOBS, **ATTACKED, "clients": 12, "invited": 6},
    "multi-krum": {**BLOBS, **ATTACKED, "clients": 6, "rule": "multi-krum"},
}
# The function of `user.py` that makes each run's module, and its features and classes.
MODULES = dict.fromkeys([*RUNS, "federation"], ("logistic", 4, 2)) | {
    "watermarked": ("logistic", 128, 10),
    "plaintext": ("mlp", 4, 2),
    "python": ("network", 4, 2),
}
SWEEP = [
    *("--grid", "attack.name=none,sign-flip", "--grid", "rule=spectral,median", "--jobs", "1"),
    *settings(**COMMON, **BLOBS, clients=7),
]

# Version 1 accepts these in a federation's file, though they do nothing in a deployment.
IDLE = {"private": True, "ray": "local", "attack": {"name": "none"}, "watermark": {"owners": 0}}
INTERRUPTED = 3
MARKING, NOISED, LATE, LIAR = "client0", "client1", "client5", "edge1"
FRESH = ["--set=leakage.kappa=5", "--set=leakage.fresh=true"]
OPTIONS = {
    MARKING: ["--mark", "mark.json"],
    NOISED: ["--set=leakage.kappa=5"],
    LATE: [*FRESH, "--set=leakage.budget=100"],
}
# Unlocking a key from `keygen` takes a second, so only one party of each kind has one. The others
# have quick keystores, as from another tool.
FROM_KEYGEN = ("owner", "edge0", "client2")


def output(*arguments):
    status, text = command(*arguments)
    assert status == 0, text
    return text


def report(*arguments):
    return json.loads(output(*arguments, "--json"))


def without(value, *keys):
    """Drops these keys at any depth."""
    if isinstance(value, dict):
        return {key: without(item, *keys) for key, item in value.items() if key not in keys}
    return [without(item, *keys) for item in value] if isinstance(value, list) else value


def write_data():
    rng = np.random.default_rng(0)

    def blobs(path, count):
        labels = np.arange(count) % 2
        inputs = np.round(rng.normal(size=(count, 4)) + 2 * labels[:, None] - 1, 1)
        np.savez(path, x=inputs.astype(np.float32), y=labels)

    Path("data/sites").mkdir(parents=True)
    blobs("data/blobs.npz", 240)
    for site in range(7):  # one has no data, so it is absent
        blobs(f"data/sites/{site}.npz", 0 if site == 2 else 24)
    # Nothing can be learnt from it, so updates stay long enough to carry a mark.
    np.savez("data/noise.npz", x=rng.choice(np.float32([-1, 1]), (60, 128)), y=np.arange(60) % 10)
    rows = ["id,age,ward,outcome"]
    for number in range(60):
        age = "" if number % 11 == 0 else rng.integers(30, 60) + 25 * (number % 2)
        rows.append(f"{number},{age},{rng.choice(['east', 'west'])},{['well', 'ill'][number % 2]}")
    Path("data/patients.csv").write_text("\n".join(rows) + "\n")


def answers(name, path):
    """What a model file gives for fixed inputs, in the module that it fits."""
    make, features, classes = MODULES[name]
    module = runpy.run_path("user.py")[make](features, classes)
    module.load_state_dict(safetensors.torch.load_file(path))
    outputs = module.eval()(torch.eye(2, features)).tolist()
    return {"module": MODULES[name], "outputs": outputs}


def kinds_of_transaction(programs, target, folder, live=False):
    """One transaction for each call and set of events, with the names that its page shows."""
    entries = [json.loads(line) for line in (folder / "chain.jsonl").read_text().splitlines()[1:]]
    kinds = {}
    with exploring(programs, target) as explorer:
        for entry in (entry for entry in entries if entry["logs"] or not live):
            page = explorer.page(f"/tx/{entry['hash']}")
            call = re.search("<h1>Transaction: (.+)</h1>", page)[1]
            names = (call, *sorted(set(re.findall(r'data-event="(\w+)"', page))))
            kinds.setdefault(names, entry["hash"])
    return {digest: names for names, digest in kinds.items()}


def record_runs(programs):
    for name, given in RUNS.items():
        output("simulate", *settings(**COMMON | given), "--out", f"runs/{name}")
    runpy.run_path("user.py")["train"](out="runs/python", rounds=2, edges=3, faulty_edges=0)

    expected = {}
    for name in (*RUNS, "python"):
        folder = Path("runs", name)
        expected[name] = {"model": answers(name, folder / "model.safetensors")}
        if (folder / "chain.jsonl").exists():
            expected[name]["audit"] = without(report("audit", folder), "unchecked")
            expected[name]["transactions"] = kinds_of_transaction(programs, folder, folder)

    def rounds(name):
        return json.loads(Path("runs", name, "summary.json").read_text())["rounds"]

    assert any(entry["flagged"] and entry["absent"] for entry in rounds("plain"))
    assert any(entry["flagged"] for entry in rounds("multi-krum"))
    # Who is drawn is a matter of chance, so this one may fail: then record again.
    assert any(r["invited"].index(id_) != id_ for r in rounds("drawn") for id_ in r["flagged"])
    return expected


def record_watermarks():
    verified = report("watermark", "verify", "runs/watermarked")
    output("watermark", "claim", "runs/watermarked", "--owner", verified["owners"][0]["client"])
    checked = report("watermark", "check", "claim.json", "--chain", "runs/watermarked")
    return {"verify": verified, "check": without(checked, "verdict")}


def write_chain(node, contract, path):
    """Every signed transaction on the node, as a run folder keeps its own."""
    lines = [{"format": 1, "chain_id": node.chain_id, "hardfork": "osaka", "contract": contract}]
    for number in range(1, int(node.request("eth_blockNumber"), 16) + 1):
        block = node.request("eth_getBlockByNumber", hex(number), False)
        for digest in block["transactions"]:
            receipt = node.request("eth_getTransactionReceipt", digest)
            logs = [{k: log[k] for k in ("address", "topics", "data")} for log in receipt["logs"]]
            lines.append(
                {
                    "hash": digest,
                    "from": receipt["from"],
                    "to": receipt["to"],
                    "created": receipt["contractAddress"],
                    "block": number,
                    "timestamp": int(block["timestamp"], 16),
                    "gas": int(receipt["gasUsed"], 16),
                    "succeeded": int(receipt["status"], 16) == 1,
                    "logs": logs,
                    "raw": node.request("eth_getRawTransactionByHash", digest),
                }
            )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def make_keys(cluster):
    """Replaces some of the cluster's keys, and has `keygen` print every card."""
    table = tomlkit.parse(cluster.path.read_text())
    table["edge"], table["client"] = tomlkit.aot(), tomlkit.aot()
    for name in ("owner", *cluster.edges, *cluster.clients):
        options = ["--url", cluster.reserve_url(name)] if name in cluster.edges else []
        if name in FROM_KEYGEN:
            (cluster.folder / f"{name}.json").unlink()
        else:
            options.append("--existing")
        card = cluster.run("keygen", f"{name}.json", *options)
        (cluster.folder / f"{name}.card.toml").write_text(card + "\n")
        ((role, (entry,)),) = tomlkit.parse(card).unwrap().items()
        fund(cluster.node, bytes.fromhex(entry["account"][2:]))
        if name != "owner":
            table[role].append(entry)
    cluster.path.write_text(tomlkit.dumps(table))


def interrupt(cluster):
    """Plays until every edge holds all but one upload of the round `INTERRUPTED`."""
    own = [cluster.path, "--key", f"{MARKING}.json", "--data", f"{MARKING}.npz"]
    cluster.run("watermark", "register", *own, *OPTIONS[MARKING])
    # The late client's budget ends before that round, and it exits.
    options = OPTIONS | {LATE: [*FRESH, f"--set=leakage.budget={5 * (INTERRUPTED - 1)}"]}
    for name in cluster.edges + cluster.clients:  # the liar gives the audit something to find
        cluster.start(name, *options.get(name, ()), lying=name == LIAR)
    for name in cluster.edges:
        cluster.await_log(name, "listens on")
    cluster.owner("publish")
    assert cluster.finish(LATE) == 1

    def held(name):
        return len(list(cluster.state(name).glob(f"uploads/{INTERRUPTED}-*")))

    honest = [name for name in cluster.edges if name != LIAR]
    cluster.wait(lambda _: all(held(name) == len(cluster.clients) - 1 for name in honest))
    time.sleep(4)  # the relay time, in which every edge has had its turn to name the liar
    assert cluster.contract.status().commits == INTERRUPTED - 1
    assert any(cluster.folder.glob(f"edge*.state/*/*/{INTERRUPTED - 1}-weights"))


def record_federation(folder, scratch):
    folder.mkdir()
    given = {"rounds": INTERRUPTED + 1, "model": "logistic", "train": {"batch": 16}, **IDLE}
    with Cluster(folder, deadlines={"upload": "1h", "relay": 4}, **given) as cluster:
        make_keys(cluster)
        interrupt(cluster.deploy())

        def reported(*arguments):
            return json.loads(cluster.run(*arguments, "--json"))

        cluster.run("model", cluster.path, "--key", f"{LATE}.json")
        suspect = ["--model", "model.safetensors"]
        expected = {
            "options": OPTIONS,
            "round": INTERRUPTED,
            "late": LATE,
            "noised": NOISED,
            "status": without(reported("status", cluster.path), "seconds_to_deadline", "ether"),
            "audit": without(reported("audit", cluster.path, *suspect), "unchecked"),
            "verify": reported("watermark", "verify", cluster.path, *OPTIONS[MARKING], *suspect),
            "model": answers("federation", folder / "model.safetensors"),
        }
        assert expected["audit"]["findings"]
        for name in list(cluster.processes):
            cluster.kill(name)
        write_chain(cluster.node, expected["status"]["contract"].lower(), folder / "chain.jsonl")
        expected["transactions"] = kinds_of_transaction(cluster, cluster.path, folder, live=True)

    # With the other clients down, only the manifests from before the kill can reach the chain.
    with Revived(shutil.copytree(folder, scratch), OPTIONS) as federation:
        federation.restart(*federation.edges, LATE)
        expected["manifests"] = manifests(federation.outcome(INTERRUPTED))[:-1]
    assert len(expected["manifests"]) == len(federation.clients) - 1
    return expected


def pack(root, path):
    """Refuses anything that tells of this machine. Files keep their permissions."""

    def anonymous(member):
        member.uid = member.gid = member.mtime = 0
        member.uname = member.gname = ""
        return member

    packed = BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for entry in sorted(root.iterdir()):
            archive.add(entry, entry.name, filter=anonymous)
    folders = (root.parent, Path.home(), Path(fl_chain.__file__).parents[1], sys.prefix)
    for private in (*map(str, folders), socket.gethostname(), getpass.getuser()):
        # A name of a few letters also turns up in random bytes.
        found = len(private) > 3 and re.search(
            rb"(?<!\w)%b(?!\w)" % re.escape(private.encode()), packed.getvalue()
        )
        assert not found, f"the archive would hold {private!r}"
    path.write_bytes(lzma.compress(packed.getvalue(), preset=7 | lzma.PRESET_EXTREME))


def main(path):
    if path.exists():
        sys.exit(f"{path} exists, and a release's archive is never made again")
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary, "archive")
        root.mkdir()
        shutil.copy(Path(__file__).with_name("user.py"), root)
        with Programs(root) as programs:
            programs.run("--version")  # starts the processes' server, which imports from here
            with chdir(root):
                write_data()
                expected = {"runs": record_runs(programs), "watermarks": record_watermarks()}
                schema = fl_chain.Schema.load("runs/tabular")
                expected["inputs"] = schema.inputs("data/patients.csv")[:4].tolist()
                output("sweep", *SWEEP, "--out", "sweep")
                Path("sweep/heatmap.png").unlink()  # large, and nothing reads it
                expected["sweep"] = SWEEP
                scratch = Path(temporary, "scratch")
                expected["federation"] = record_federation(root / "federation", scratch)
        (root / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        pack(root, path)
    print(f"{path} has {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
