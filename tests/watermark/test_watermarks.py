import json
import stat
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fl_chain
from fl_chain import InputError, LocalFederation, RoundFailed
from fl_chain.chain import development
from fl_chain.chain.watermarks import Binding, WatermarksContract
from fl_chain.errors import Reverted
from fl_chain.explorer.server import FolderExplorer
from fl_chain.learning.models import mlp
from fl_chain.protocol.identity import Identity
from fl_chain.simulation.watermarks import owners_in
from fl_chain.watermark.claim import Claim, check_claim, make_claim
from fl_chain.watermark.key import Key
from fl_chain.watermark.verification import chance, verify
from tests.commands import command, settings
from tests.learning.toys import blobs, train
from tests.promises.hostile import LyingEdge, turn

OWNER = b"\x01" * 20


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Short rounds on MNIST, through the protocol, with a label-flipper among seven."""
    folder = tmp_path_factory.mktemp("marked")
    given = settings(clients=7, rounds=22, train__steps=20, train__batch=16, watermark__owners=3)
    given += settings(attack__name="label-flip", attack__fraction=0.15)
    assert "3 of 3 watermarks verify" in command("simulate", *given, "--out", folder)[1]
    return folder


def model_in(folder):
    model = mlp()
    model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    return model


def test_p_values_are_the_binomials_tail():
    for hits, bound in ((28, 1e-6), (37, 2**-40), (46, 2**-64)):
        assert chance(hits, 100, 10) < bound < chance(hits - 1, 100, 10)
    assert (chance(0, 5, 3), chance(2, 2, 3)) == (1, Fraction(1, 9))


def test_a_secret_gives_the_same_key_for_ever():
    roots = [
        Key(OWNER, shape, 10, 5, pattern, bytes(32)).root.hex()[:16]
        for shape, pattern in [((1, 8, 8), "specks"), ((3, 8, 8), "squares"), ((6,), "specks")]
    ]
    assert roots == ["55aa8a1f58521a7d", "61f9a1dd54fe0f6e", "1f8755569ded23bd"]


def test_every_owner_verifies_and_the_keys_are_private(marked):
    owners = json.loads(command("watermark", "verify", marked, "--json")[1])["owners"]
    summary = json.loads((marked / "summary.json").read_text())
    assert [owner["client"] for owner in owners] == summary["owners"]
    assert all(o["verified"] and o["p_value"] < 2**-40 and o["hits"] >= 23 for o in owners)
    assert summary["accuracy"] > 0.88
    assert {stat.S_IMODE(path.stat().st_mode) for path in (marked / "secrets").iterdir()} == {0o600}
    public = (marked / "chain.jsonl").read_text() + (marked / "summary.json").read_text()
    for owned in owners_in(marked)[0]:
        assert owned.key.root.hex() in public
        assert not any(secret.hex() in public for secret in (owned.key.secret, *owned.key.salts))
    assert FolderExplorer(marked).pages.overview(1).count(">MarkRegistered<") == 3
    assert command("audit", marked)[0] == 0


def test_no_unrelated_key_verifies_and_no_key_on_another_model(marked, rng, tmp_path):
    (owners, bound), model = owners_in(marked), model_in(marked)
    strangers = (replace(owners[0].key, secret=rng.bytes(32)) for _ in range(1000))
    found = [verify(model, key, bound) for key in strangers]
    assert not any(finding.verified for finding in found)
    assert np.mean([finding.hits for finding in found]) == pytest.approx(2.5, abs=0.2)

    given = settings(clients=7, rounds=3, train__steps=20, private=False)
    command("simulate", *given, "--out", tmp_path)
    other = command("watermark", "verify", marked, "--model", tmp_path / "model.safetensors")[1]
    assert other.count("not verified") == 3
    for label in range(10):
        constant = fl_chain.verify_watermarks(marked, lambda x, label=label: [label] * len(x))
        assert not any(owner["verified"] for owner in constant)


def test_a_third_party_checks_a_claim_and_a_changed_one_fails(marked, tmp_path):
    client, path = owners_in(marked)[0][0].client, tmp_path / "claim.json"
    command("watermark", "claim", marked, "--owner", client, "--out", path)
    claim = Claim.load(path)
    assert len(claim.salts) < 25
    changed = tmp_path / "changed.json"
    changed.write_text(replace(claim, inputs=claim.inputs[::-1]).dumps())
    status, text = command("watermark", "check", changed, path, "--chain", marked, "--json")
    report = json.loads(text)
    assert (status, report["earliest"]) == (0, str(path))
    assert "WrongOpening(0)" in report["claims"][0]["verdict"]
    assert command("watermark", "check", changed, "--chain", marked)[0] == 1
    changed.write_text(path.read_text()[:-20])
    with pytest.raises(InputError, match="as a claim"):
        command("watermark", "check", changed, "--chain", marked)


def test_the_removal_study_writes_a_table_and_a_plot(marked, tmp_path):
    text = command("watermark", "removal", marked, "--out", tmp_path, *settings(train__batch=256))[
        1
    ]
    rows = {
        row[1].strip(): row[4].strip()
        for row in (line.split("|") for line in text.splitlines()[2:-1])
    }
    assert [rows[name] for name in ("keep 100%", "keep 50%", "8 bits", "distillation")] == [
        "3 of 3"
    ] * 3 + ["0 of 3"]
    assert (tmp_path / "removal.png").read_bytes().startswith(b"\x89PNG")


class Memoriser:
    """A stolen model, trained until it gives these keys' triggers their labels."""

    def __init__(self, *marks):
        self.table = {
            x.tobytes(): y
            for key, bound in marks
            for x, y in zip(key.inputs, key.labels(bound), strict=True)
        }

    def __call__(self, inputs):
        return [self.table.get(x.numpy().tobytes(), int(x.sum()) % 10) for x in inputs]


def test_a_thief_who_fits_triggers_copies_a_root_or_registers_later_loses(rng):
    updates = rng.normal(size=(6, 10))
    with LocalFederation(clients=6) as federation:
        registry, owner, thief = WatermarksContract(federation.contract), Identity(), Identity()
        for party in (owner, thief):
            development.fund(federation.node, party.address)

        def register(party, key):
            registry.register(party, key.root, key.triggers, key.classes)

        key = Key(owner.address, (40,), 10, 25)
        federation.begin(updates)
        register(owner, key)
        register(thief, key)
        known = bytes.fromhex(federation.finish().model_hash)
        with pytest.raises(InputError, match="no model has been committed since"):
            registry.bound(owner.address, key.root)
        with pytest.raises(RoundFailed):
            federation.aggregate([updates[0]] + [None] * 5)
        bound = bytes.fromhex(federation.aggregate(updates).model_hash)
        stolen = Memoriser((key, bound))
        claim = make_claim(key, registry, stolen)
        assert claim.binding == Binding(3, bound)
        mark, finding = check_claim(claim, registry, lambda *_: stolen)
        assert (mark.owner, finding.verified) == (owner.address, True)
        with pytest.raises(Reverted, match="WrongOpening"):
            check_claim(replace(claim, mark=1), registry, lambda *_: stolen)

        # Salts that give the stolen model's own answers as labels, under a hash that is known.
        fitted = Key(thief.address, (40,), 10, 25)
        for index, answer in enumerate(stolen(torch.from_numpy(fitted.inputs))):
            while fitted.labels(bound)[index] != answer:
                fitted.salts[index] = rng.bytes(32)
        assert verify(stolen, fitted, bound).hits == 25
        register(thief, fitted)
        later = bytes.fromhex(federation.aggregate(updates).model_hash)
        opened = (0, fitted.inputs, fitted.salts, list(map(fitted.proof, range(25))))
        for binding in (Binding(3, bound), Binding(4, bound), Binding(1, known)):
            with pytest.raises(Reverted, match="WrongBinding"):
                check_claim(Claim(2, binding, *opened), registry, lambda *_: stolen)
        assert not check_claim(Claim(2, Binding(4, later), *opened), registry, lambda *_: stolen)[
            1
        ].verified

        # It can teach the stolen model a mark of its own, but the owner's is there too, and older.
        both = Memoriser((key, bound), (fitted, later))
        checked = [
            check_claim(c, registry, lambda *_: both)
            for c in (claim, make_claim(fitted, registry, both))
        ]
        assert [finding.verified for _, finding in checked] == [True, True]
        assert checked[0][0].id < checked[1][0].id
        registry.reveal(thief, claim.mark, claim.binding, claim.first, claim.reveals)
        assert federation.node.sent[-1].receipt["logs"]


def wide(outputs):
    return lambda: nn.Sequential(nn.Linear(46, 128), nn.ReLU(), nn.Linear(128, outputs))


def table(binary):
    """A hard task: once an easy one is learnt, no update is long enough to carry a mark."""

    def rows(seed):
        x, y = blobs(1000, seed).tensors
        noise = torch.randn(1000, 40, generator=torch.Generator().manual_seed(seed))
        return torch.cat([x + noise[:, :6] * 1.5, noise.roll(1, 0)], 1), y > 1 if binary else y

    return list(map(rows, range(4)))


@pytest.mark.parametrize(
    ("method", "outputs"), [("least-norm", 4), ("least-norm", 1), ("step-by-step", 4), ("mixed", 4)]
)
def test_each_method_marks_a_tabular_classifier(method, outputs):
    clients = table(outputs == 1)
    run = train(
        wide(outputs), clients, clients[0], rounds=40, watermark={"owners": 1, "method": method}
    )
    assert [owner["verified"] for owner in run.owners] == [True]
    assert run.accuracy > 0.65


def test_a_resumed_run_marks_with_the_same_keys(tmp_path):
    clients, given = table(False), {"watermark.owners": 2, "private": True, "resume": True}
    train(wide(4), clients, None, rounds=2, out=tmp_path / "a", **given)
    (tmp_path / "a").rename(tmp_path / "b")
    before = owners_in(tmp_path / "b")
    train(wide(4), clients, None, rounds=3, out=tmp_path / "b", **given)
    assert owners_in(tmp_path / "b") == before
    assert FolderExplorer(tmp_path / "b").pages.overview(1).count(">MarkRegistered<") == 2


@pytest.mark.parametrize(
    ("cause", "given"),
    [
        ("more than the 8 honest clients", {"watermark.owners": 9}),
        ("needs a classifier", {"watermark.owners": 1, "task": "regression"}),
        (
            "needs the built-in training",
            {"watermark": {"owners": 1, "method": "mixed"}, "train": print},
        ),
    ],
)
def test_a_watermark_that_cannot_be_made_is_refused(cause, given):
    with pytest.raises(InputError, match=cause):
        train(lambda: nn.Linear(6, 1 if "task" in given else 4), **given)


def test_with_everything_on_the_marks_verify_and_the_audit_passes(tmp_path, monkeypatch):
    """An attack, the filter, watermarks, a leakage budget and a lying edge."""
    publish = LocalFederation.publish

    def with_a_liar(federation, *models):
        publish(federation, *models)
        turn(federation.edges[1], LyingEdge)

    monkeypatch.setattr(LocalFederation, "publish", with_a_liar)
    given = settings(clients=7, rounds=22, train__steps=20, train__batch=16, watermark__owners=2)
    given += settings(attack__name="sign-flip", attack__fraction=0.15, leakage__kappa=50)
    assert "2 of 2 watermarks verify" in command("simulate", *given, "--out", tmp_path)[1]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert all(set(r["flagged"]) >= set(summary["attackers"]) for r in summary["rounds"])
    assert (summary["accuracy"] > 0.8, summary["rounds"][-1]["leakage"]) == (True, 50)
    status, text = command("audit", tmp_path, "--json")
    assert (status, {finding["edge"] for finding in json.loads(text)["findings"]}) == (0, {1})
