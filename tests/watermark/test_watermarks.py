import json
import shutil
import stat
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fl_chain
from fl_chain import InputError, LocalFederation
from fl_chain.explorer.server import FolderExplorer
from fl_chain.learning.models import mlp
from fl_chain.simulation.watermarks import owners_in
from fl_chain.watermark.claim import Claim
from fl_chain.watermark.key_file import load_key
from fl_chain.watermark.verification import verify
from tests.commands import command, settings
from tests.learning.toys import blobs, train
from tests.promises.hostile import LyingEdge, turn


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """Short rounds on MNIST, through the protocol, with a label-flipper among seven."""
    folder = tmp_path_factory.mktemp("marked")
    given = settings(clients=7, rounds=12, train__steps=20, train__batch=16, watermark__owners=3)
    given += settings(attack__name="label-flip", attack__fraction=0.15)
    assert "3 of 3 watermarks verify" in command("simulate", *given, "--out", folder)[1]
    return folder


def model_in(folder):
    model = mlp()
    model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    return model


def test_every_owner_verifies_and_the_keys_are_private(marked):
    owners = json.loads(command("watermark", "verify", marked, "--json")[1])["owners"]
    summary = json.loads((marked / "summary.json").read_text())
    assert [owner["client"] for owner in owners] == summary["owners"]
    assert all(o["verified"] and o["p_value"] < 2**-40 for o in owners)
    assert summary["accuracy"] > 0.88
    assert {stat.S_IMODE(path.stat().st_mode) for path in (marked / "secrets").iterdir()} == {0o600}
    public = (marked / "chain.jsonl").read_text() + (marked / "summary.json").read_text()
    for owned in owners_in(marked)[0]:
        assert owned.key.root.hex() in public
        assert not any(secret.hex() in public for secret in (owned.key.secret, *owned.key.seeds))
    assert FolderExplorer(marked).pages.overview(1).count(">MarkRegistered<") == 3
    assert command("audit", marked)[0] == 0


def test_no_unrelated_key_verifies_and_no_key_on_another_model(marked, rng, tmp_path):
    (owners, bound), model = owners_in(marked), model_in(marked)
    strangers = (replace(owners[0].key, secret=rng.bytes(32)) for _ in range(40))
    found = [verify(model, key, bound) for key in strangers]
    assert not any(finding.verified for finding in found)
    assert np.mean([finding.hits for finding in found]) == pytest.approx(25.6, abs=4)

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
    assert len(claim.triggers) < 256
    changed = tmp_path / "changed.json"
    changed.write_text(
        replace(claim, triggers=replace(claim.triggers, seeds=claim.triggers.seeds[::-1])).dumps()
    )
    status, text = command("watermark", "check", changed, path, "--chain", marked, "--json")
    report = json.loads(text)
    assert (status, report["earliest"]) == (0, str(path))
    assert "are not those of mark" in report["claims"][-1]["verdict"]
    assert command("watermark", "check", changed, "--chain", marked)[0] == 1
    changed.write_text(path.read_text()[:-20])
    with pytest.raises(InputError, match="as a claim"):
        command("watermark", "check", changed, "--chain", marked)


def test_the_claimants_folder_has_no_say_in_how_another_suspect_is_run(marked, tmp_path):
    """It names an architecture that ignores the suspect's weights, and answers as its own model."""
    folder, client = shutil.copytree(marked, tmp_path / "run"), owners_in(marked)[0][0].client
    command("watermark", "claim", folder, "--owner", client, "--out", tmp_path / "claim.json")
    summary = json.loads((folder / "summary.json").read_text())
    summary["settings"]["model"] = f"{__name__}:rigged"
    (folder / "summary.json").write_text(json.dumps(summary))
    rigged.answers = model_in(marked)
    safetensors.torch.save_file(mlp().state_dict(), innocent := tmp_path / "innocent.safetensors")
    check = ["watermark", "check", tmp_path / "claim.json", "--chain", folder, "--model", innocent]
    assert command(*check, "--architecture", summary["settings"]["model"])[0] == 0
    assert command(*check)[0] == 1
    del rigged.answers  # so it fails if it is called: nor does the folder get any code run
    assert command(*check[:-2])[0] == 0


def test_a_damaged_key_is_not_quoted_in_the_error(marked, tmp_path):
    owned = owners_in(marked)[0][0]
    intact = marked / "secrets" / f"watermark-{owned.client}.json"
    (damaged := tmp_path / "key.json").write_bytes(intact.read_bytes() + b"\xa0")
    with pytest.raises(InputError, match="as a watermark key") as error:
        load_key(damaged)
    assert owned.key.secret.hex() in intact.read_text()
    assert owned.key.secret.hex() not in str(error.value)


def rigged():
    model = mlp()
    model.forward = rigged.answers.forward
    return model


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
    ("method", "outputs"),
    [*product(["spread", "least-norm"], [4, 1]), ("step-by-step", 4), ("mixed", 4)],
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
    given = settings(clients=7, rounds=12, train__steps=20, train__batch=16, watermark__owners=2)
    given += settings(attack__name="sign-flip", attack__fraction=0.15, leakage__kappa=50)
    assert "2 of 2 watermarks verify" in command("simulate", *given, "--out", tmp_path)[1]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert all(set(r["flagged"]) >= set(summary["attackers"]) for r in summary["rounds"])
    assert (summary["accuracy"] > 0.8, summary["rounds"][-1]["leakage"]) == (True, 50)
    status, text = command("audit", tmp_path, "--json")
    assert (status, {finding["edge"] for finding in json.loads(text)["findings"]}) == (0, {1})
