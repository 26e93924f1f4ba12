import json
import os
import shutil
import stat
from dataclasses import replace

import pytest
from torch import nn

import fl_chain
from fl_chain import InputError
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.spectral_notes import Common
from fl_chain.simulation.run_folder import RunFolder
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.training_run import Options, simulate_from
from tests.learning.toys import CLIENTS, train


def make_model():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 4))


def run(out, **settings):
    usual = {"rounds": 2, "out": out, "private": True, "attack.name": "gaussian"}
    return train(make_model, **usual | settings)


def test_a_kill_at_any_write_resumes_to_the_same_model_and_one_chain(tmp_path, monkeypatch):
    """What is on the disk before each flush is what a kill there would leave."""
    stills, fsync = [], os.fsync

    def photograph(descriptor):
        stills.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(stills))))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", photograph)
        unbroken = run(tmp_path / "run")
    assert len(stills) > 12
    for still in stills[:10]:  # the start, and the first round up to its last rename
        with (still / "chain.jsonl").open("a") as chain:
            chain.write('{"hash": "0x12')
        resumed = run(still, resume=True)
        assert [r.model_hash for r in resumed.rounds] == [r.model_hash for r in unbroken.rounds]
    with fl_chain.restore_chain(still) as contract:
        assert (contract.status().commits, contract.status().round) == (2, 2)


@pytest.mark.parametrize("private", [True, False])
def test_a_finished_run_can_be_given_more_rounds(tmp_path, private):
    run(tmp_path, rounds=1, private=private)
    longer = run(tmp_path, rounds=3, resume=True, private=private)
    assert longer.model_hash == run(None, rounds=3, private=False).model_hash
    assert [r["round"] for r in json.loads((tmp_path / "summary.json").read_text())["rounds"]] == [
        1,
        2,
        3,
    ]
    assert run(tmp_path, rounds=3, resume=True, private=private).accuracy == longer.accuracy


def test_a_kill_at_any_write_keeps_the_previous_model_for_momentum(tmp_path, monkeypatch):
    stills, fsync, settings = [], os.fsync, {"rounds": 4, "private": False}

    def photograph(descriptor):
        stills.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(stills))))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", photograph)
        unbroken = run(tmp_path / "run", **settings)
    assert unbroken.model_hash != run(None, **settings, server={"momentum": 0}).model_hash
    assert len(stills) > 20
    for still in stills:
        assert run(still, resume=True, **settings).model_hash == unbroken.model_hash

    (still / "previous.safetensors").unlink()
    with pytest.raises(InputError, match=r"previous\.safetensors is not the model .* before its"):
        run(still, resume=True, **settings)


@pytest.mark.parametrize("distances", ["public", "sealed"])
def test_a_private_run_resumes_with_its_momentum_and_rate(tmp_path, distances):
    server = {"momentum": 0.8, "rate": 0.7}
    run(tmp_path, distances=distances, server=server)
    resumed = run(tmp_path, rounds=4, resume=True, distances=distances, server={"rate": 0.7})
    assert resumed.model_hash == run(None, rounds=4, private=False, server=server).model_hash
    with pytest.raises(InputError, match=r"has server\.momentum=0\.8, not 0\.5"):
        run(tmp_path, rounds=5, resume=True, distances=distances, server=server | {"momentum": 0.5})


def test_a_sealed_run_equals_a_public_one_and_resumes_with_its_rules_memory(tmp_path, monkeypatch):
    def hashes(result):
        return [r.model_hash for r in result.rounds]

    def remembering(cohort):
        remembered.append(Common.unpack(cohort.notes.common).clock)
        return spectral.twin(cohort)

    def photograph(descriptor):
        if 1 in remembered:
            stills.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(stills))))
        fsync(descriptor)

    public = hashes(run(None, rounds=3))
    spectral, remembered, stills, fsync = RULES["spectral"], [], [], os.fsync
    monkeypatch.setitem(RULES, "spectral", replace(spectral, twin=remembering))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", photograph)
        assert hashes(run(tmp_path / "run", distances="sealed")) == public[:2]
    assert stat.S_IMODE((tmp_path / "run/secrets/viewing").stat().st_mode) == 0o700

    # Killed once the second round's memory is stored but its chain is not; and not killed.
    early = next(s for s in stills if list(s.glob("secrets/memory/2-*")))
    for folder, found in ((early, {1, 2}), (tmp_path / "run", {2})):
        remembered.clear()
        assert hashes(run(folder, rounds=3, resume=True, distances="sealed")) == public
        assert set(remembered) == found


def test_a_folder_is_never_taken_for_another_run(tmp_path):
    run(tmp_path)
    assert stat.S_IMODE((tmp_path / "secrets/keys.json").stat().st_mode) == 0o600
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for cause, settings in [
        ("holds a run: resume it", {"resume": False}),
        ("has seed=0, not 1", {"seed": 1}),
        ("had another data", {"clients": CLIENTS[::-1]}),
        ("has 2 rounds already", {"rounds": 1}),
        ("leave out rpc", {"rpc": "http://127.0.0.1:1"}),
    ]:
        with pytest.raises(InputError, match=cause):
            run(tmp_path, **{"resume": True} | settings)
    with RunFolder(tmp_path, True, {}), pytest.raises(InputError, match="another run is writing"):
        run(tmp_path, resume=True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before

    (tmp_path / "model.safetensors").write_bytes(b"other")
    with pytest.raises(InputError, match="is not the model that the run committed"):
        run(tmp_path, resume=True)
    (tmp_path / "summary.json").unlink()
    with pytest.raises(InputError, match="not an empty folder"):
        run(tmp_path, resume=True)


def test_a_run_keeps_a_schema_that_its_files_would_not_give_today(tmp_path):
    """Version 1 took a column that numbers the rows for a feature."""
    table, out = tmp_path / "table.csv", tmp_path / "run"
    table.write_text("record_id,x,y\n" + "".join(f"{n},{n % 7},{n % 2}\n" for n in range(90)))
    features = [{"name": "record_id", "scale": 50}, {"name": "x"}]
    schema = {"label": "y", "classes": ["0", "1"], "features": features}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    given = {"clients": 3, "private": False, "data.source": table, "data.label": "y"}
    declared = SimulationSettings.of(given, {"rounds": 1, "data.schema": tmp_path / "schema.json"})
    simulate_from(declared, Options(out, progress=False))
    summary = json.loads((out / "summary.json").read_text())
    summary["settings"]["data.schema"] = None
    (out / "summary.json").write_text(json.dumps(summary))

    settings = SimulationSettings.of(given, {"rounds": 2})
    resumed = simulate_from(settings, Options(out, progress=False, resume=True))
    assert (len(resumed.rounds), resumed.schema.columns) == (2, ["record_id", "x"])
