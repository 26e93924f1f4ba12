"""Every decoder of ours, on seeded mutations of good input: a value, or an error of our own."""

import json
import shutil

import numpy as np
import pytest
import tomlkit
from PIL import Image
from torch import nn

import fl_chain
from fl_chain import FlChainError, Measurements, Schema
from fl_chain.chain.watermarks import Binding
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.deployment.keys import PASSPHRASE_VARIABLE
from fl_chain.deployment.keys import load_key as load_keystore
from fl_chain.deployment.members import card_of
from fl_chain.explorer.audit import audit
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import Ledger
from fl_chain.learning.leakage.accountant import Accountant
from fl_chain.model_files import read_model
from fl_chain.network import wire
from fl_chain.network.authentication import Authenticator, sign_request
from fl_chain.node import transport as requests
from fl_chain.node.memories import Memories
from fl_chain.node.storage import MemoryStore
from fl_chain.node.viewing_keys import KeptKey
from fl_chain.protocol import codec
from fl_chain.protocol.base import WholeModel
from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.messages import Manifest, Receipt, Upload
from fl_chain.protocol.model import Layout, Model
from fl_chain.protocol.parameters import SEALED
from fl_chain.protocol.upload import receive, verify
from fl_chain.protocol.viewing import ViewingKey
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.watermark.claim import Claim
from fl_chain.watermark.key import Key
from fl_chain.watermark.key_file import OwnedKey, load_key, save_key
from fl_chain.watermark.revealed import Triggers
from fl_chain.watermark.version1 import Version1Key, Version1Triggers
from tests.deployment.cluster import write_key
from tests.learning.toys import train
from tests.protocol.parties import Parties
from tools.artifacts import ROOT

TOKENS = [
    b"",
    b"0",
    b"-1",
    b"9" * 25,
    b"1e999",
    b"null",
    b"[]",
    b"{}",
    b'""',
    b'"',
    b",",
    b"\n",
    b"\xff",
]


def mutants(rng, data, count, reach=None):
    """A byte, a number or a quoted text is replaced; or the end is cut off."""
    for _ in range(count):
        start = int(rng.integers(reach or len(data)))
        end = start + 1
        if rng.random() < 0.5:  # the whole value that follows
            start = max(data.find(rng.choice([b": ", b"= ", b":"]), start), 0) + 1
            end = start + min(data[start:].find(c) % len(data) for c in (b",", b"}", b"\n"))
        token = rng.bytes(1) if rng.random() < 0.3 else TOKENS[rng.integers(len(TOKENS))]
        yield data[:start] + token + (data[end:] if rng.random() < 0.9 else b"")


def survives(rng, decode, data, count=300, reach=None):
    decode(data)
    refused = 0
    for mutant in mutants(rng, data, count, reach):
        try:
            decode(mutant)
        except FlChainError:
            refused += 1
    assert refused


def survives_as_file(rng, path, read, count=200, reach=None):
    survives(
        rng, lambda data: (path.write_bytes(data), read(path)), path.read_bytes(), count, reach
    )


def test_messages(rng):
    parties = Parties()
    upload = parties.deal()
    data = upload.head() + bytes(upload.masked_vector)
    survives(rng, lambda d: verify(parties.invitation, Upload.decode(d), 3), data, reach=1500)
    survives(rng, Measurements.unpack, bytes(4 * 3 * 8))
    for request in (
        requests.Offer(1, {2: bytes(32)}),
        requests.GetSeeds(1, 2, ((0,), (3,)), bytes(32)),
    ):
        name, head, _ = wire.encode_request(request)
        survives(rng, lambda d, name=name: wire.decode_request(name, d), head)
    for request, answer in (
        (requests.Relay(upload), [Receipt(1, bytes(64))]),
        (requests.Offer(1, {}), {1, 2}),
    ):
        survives(
            rng,
            lambda d, r=request: wire.decode_answer(r, d),
            wire.encode_answer(request, answer)[0],
        )
    door = Authenticator(b"edge", {parties.clients[0].address}.__contains__)
    header = sign_request(parties.clients[0], b"edge", door.session(), "POST /", b"")
    survives(rng, lambda d: door.authenticate(d.decode("latin-1"), "POST /"), header.encode())


def test_sealed_messages(rng):
    """Each goes on to the checks that its reader makes, as a liar's could be well formed."""
    parties = Parties(kind=SEALED)
    upload, seating = parties.deal(), parties.seating

    def held(data):
        return receive(parties.invitation, Upload.decode(data), 3, 0, parties.keys[0])

    data = upload.head() + bytes(upload.masked_vector)
    survives(rng, held, data, reach=len(upload.manifest) + 100)
    survives(rng, lambda d: Manifest.decode(d, seating), upload.manifest)

    memory = Memory(rng.bytes(32), {0: 2**63 - 1, 11: 0}, 2**255 - 1)
    key = ViewingKey.of(bytes(32), [held(data)], memory)

    def check(key):
        return key.fits(seating, {0: upload.manifest_hash}), key.memory.commitment

    for value, use in (
        (memory, lambda found: found.commitment),
        (key, check),
        (KeptKey(key, seating.clients), lambda found: check(found.key)),
    ):
        assert codec.loads(type(value), codec.dumps(value)) == value
        survives(rng, lambda d, v=value, u=use: u(codec.loads(type(v), d)), codec.dumps(value))
    huge = codec.dumps(memory).replace(b'"11"', b'"%s"' % (b"1" * 5000))
    with pytest.raises(FlChainError, match=r"^the Memory is malformed$"):
        codec.loads(Memory, huge)

    memories, reply_key = Memories(MemoryStore()), SealingKey().public
    memories.keep(1, memory)
    name, head, _ = wire.encode_request(requests.GetMemory(memory.commitment, reply_key))
    survives(rng, lambda d: memories.answer(wire.decode_request(name, d)), head)
    name, head, _ = wire.encode_request(requests.GetViewingKey(1, bytes(32), reply_key))
    survives(rng, lambda d: wire.decode_request(name, d), head)


def test_models(rng):
    tensors = {"w": np.ones(3, np.float32), "m": np.zeros(2), "v": np.ones(2), "n": np.array(1)}
    data = Model.of(tensors, Layout(statistics={"v": "m"})).data
    survives(rng, lambda d: Model(d).dimension, data, 600)


def test_whole_models(rng, tmp_path):
    tensors = dict.fromkeys(["w", "tied", "base"], np.ones(3, np.float32))
    whole = WholeModel.split(tensors, Layout(["base"], {"tied": "w"}))
    survives(rng, lambda d: Model(d).is_partial, whole.data, 600)
    (path := tmp_path / "model.safetensors").write_bytes(b"".join(whole.file()))
    survives_as_file(rng, path, read_model)


def test_data_files(rng, tmp_path, idx_folder):
    rows = (ROOT / "examples/tabular/breast_cancer.csv").read_text().splitlines()[:30]
    (table := tmp_path / "a.csv").write_text(
        "\n".join(",".join(row.split(",")[:4]) for row in rows)
    )
    survives_as_file(
        rng, table, lambda path: fl_chain.load_data(path, clients=3, label="diagnosis")
    )
    np.savez(arrays := tmp_path / "a.npz", x=np.ones((9, 2)), y=np.arange(9) % 2)
    survives_as_file(rng, arrays, lambda path: fl_chain.load_data(path, clients=3))
    idx = idx_folder / "t10k-images-idx3-ubyte"
    survives_as_file(rng, idx, lambda _: fl_chain.load_data(idx_folder), 60, reach=20)
    for name in ("a/1.png", "a/2.png", "b/1.png"):
        (image := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(image)
    survives_as_file(
        rng,
        image,
        lambda _: [list(c) for c in fl_chain.load_data(image.parents[1], clients=3).clients],
    )


def test_settings_and_keys(rng, tmp_path, monkeypatch):
    settings = shutil.copy(ROOT / "examples/tabular/run.toml", tmp_path / "run.toml")
    survives_as_file(rng, settings, lambda path: SimulationSettings.load(path, []))
    (schema := tmp_path / "schema.json").write_text(
        Schema(label="y", classes=["a", "b"], features=[{"name": "x"}]).dumps()
    )
    survives_as_file(rng, schema, Schema.load)
    edges = [card_of(Identity(), f"e{n}", "https://127.0.0.1:1")["edge"][0] for n in range(5)]
    clients = [card_of(Identity(), f"c{n}", None)["client"][0] for n in range(3)]
    (file := tmp_path / "f.toml").write_text(
        tomlkit.dumps(
            {"chain": {"rpc": "x"}, "deadlines": {"relay": "1m"}, "edge": edges, "client": clients}
        )
    )
    survives_as_file(rng, file, lambda path: FederationFile.load(path).agreed())

    monkeypatch.setenv(PASSPHRASE_VARIABLE, "test")
    write_key(keystore := tmp_path / "key.json", Identity())
    survives_as_file(rng, keystore, lambda path: load_keystore(path, None))
    key = Key(bytes(20), (4,), 2, 3)
    save_key(mark := tmp_path / "mark.json", OwnedKey(key, 0))
    survives_as_file(rng, mark, lambda path: load_key(path).key.root)
    old = Version1Triggers.of(Version1Key(bytes(20), (4,), 2, 3), 0, 3)
    for triggers in (Triggers.of(key, 0, 3), old):
        (claim := tmp_path / "claim.json").write_text(
            Claim(0, Binding(1, bytes(32)), triggers).dumps()
        )
        survives_as_file(rng, claim, lambda path: Claim.load(path).triggers.inputs)
    Accountant(account := tmp_path / "account.json", None).charge(1)
    survives_as_file(rng, account, lambda path: Accountant(path, 5))


@pytest.mark.parametrize("name", ["chain.jsonl", "summary.json"])
def test_run_folders(rng, tmp_path, name):
    """Under multi-krum, which flags clients and has little code. A summary has no part in the
    verdicts, so its mutations go without the rule, and start no chain."""
    train(lambda: nn.Linear(6, 4), rounds=1, private=True, out=tmp_path, rule="multi-krum")
    kept = History(Ledger.of_folder(tmp_path)).rule_address if name == "chain.jsonl" else None
    header, *entries = map(json.loads, (tmp_path / "chain.jsonl").read_text().splitlines())
    for entry in entries:  # the other contracts' code would take most of the mutations
        entry["raw"] = entry["raw"] if entry["created"] in (None, kept) else "0x"
    (tmp_path / "chain.jsonl").write_text("".join(json.dumps(e) + "\n" for e in (header, *entries)))

    def read(_):
        return audit(History(Ledger.of_folder(tmp_path)), tmp_path)

    assert read(tmp_path).verdicts == (1 if kept else 0)
    survives_as_file(rng, tmp_path / name, read, 120)
