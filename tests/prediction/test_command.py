"""`fl-chain predict`: its CSV, the files that it may write, and which model it takes."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

import fl_chain
from fl_chain import InputError
from fl_chain.cli import app
from fl_chain.config.settings import Settings
from fl_chain.deployment.output import check_output, save_output
from fl_chain.learning.models import mlp
from fl_chain.model_files import read_model
from fl_chain.protocol.base import WholeModel
from tests.commands import command, settings

QUICK = settings(clients=3, rounds=8, private=False, train__batch=8)


def predict(*arguments):
    """The CSV's rows, and what went to standard error."""
    done = CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return list(csv.DictReader(io.StringIO(done.stdout_bytes.decode(), newline=""))), done.stderr


def column(rows, name, kind=str):
    return [kind(row[name]) for row in rows]


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_a_table_gets_its_ids_classes_and_the_models_probabilities(trained, patients):
    rows, said = predict(trained, patients)
    assert list(rows[0]) == ["id", "prediction", "probability_ill", "probability_well"]
    assert said == "predicting by the best model, of round 8, with a threshold of 0.5\n"
    given, schema = rows_of(patients), fl_chain.Schema.load(trained)
    assert column(rows, "id") == column(given, "id")
    assert np.mean(np.equal(column(rows, "prediction"), column(given, "outcome"))) > 0.95
    module = mlp(schema.input_shape, 2)
    module.load_state_dict(load_file(trained / "model.safetensors"))
    expected = module(schema.inputs(patients)).softmax(1)[:, 0].tolist()
    assert column(rows, "probability_ill", float) == pytest.approx(expected, abs=1e-6)


def test_rows_keep_their_ids_across_batches_and_notes_stay_out_of_the_csv(trained):
    lines = (f"{30 if n % 7 else 80};{'north' if n == 9000 else 'east'}" for n in range(10_000))
    Path("new.csv").write_text("\n".join(["Ward list", "Age;Ward", *lines]))
    rows, said = predict(trained, "new.csv")
    ill = [int(row["row"]) for row in rows if row["prediction"] == "ill"]
    assert (len(rows), ill) == (10_000, list(range(3, 10_003, 7)))
    assert said.count("row 9003 of new.csv has 'north'") == 1


def test_gaps_that_the_model_has_not_met_are_named(trained):
    Path("new.csv").write_text("id,age,ward\na,50,\nb,n/a,\nc,60,\n")
    rows, said = predict(trained, "new.csv")
    assert column(rows, "id") == ["a", "b", "c"]
    assert "without them: age in 1 of 3 rows, ward in 3 of 3 rows" in said


def test_a_regression_is_in_the_labels_units(patients):
    given = settings(data__source=patients, data__label="hours", model="logistic")
    command("simulate", "--out", "run", *given, *QUICK)
    rows, said = predict("run", patients)
    assert (list(rows[0]), "no threshold" in said) == (["id", "prediction"], True)
    hours = column(rows_of(patients), "hours", float)
    assert column(rows, "prediction", float) == pytest.approx(hours, abs=25)


def test_images_go_by_their_paths_and_arrays_by_their_places():
    for n in range(24):
        Path(folder := f"scans/{'dark' if n % 2 else 'light'}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), n if n % 2 else 255 - n).save(f"{folder}/{n}.png")
    command("simulate", "--out", "run", *settings(data__source="scans"), *QUICK)
    rows, _ = predict("run", "scans")
    assert len(rows) == 24
    assert [Path(row["file"]).parent.name for row in rows] == column(rows, "prediction")
    (one,), _ = predict("run", "scans/dark/1.png")
    np.savez("new.npz", x=np.full((2, 4, 4), [[[250]], [[1]]], np.uint8))
    (light, dark), _ = predict("run", "new.npz")
    assert (one["file"], light["index"], light["prediction"]) == ("1.png", "0", "light")
    assert float(dark["probability_dark"]) == pytest.approx(float(one["probability_dark"]))


def test_users_text_stays_text(trained):
    folder = shutil.copytree(trained, "run")
    schema = json.loads(Path(folder, "schema.json").read_text()) | {"classes": ['=A1,"x"', "-1"]}
    Path(folder, "schema.json").write_text(json.dumps(schema))
    ids = ["=1+1", "@SUM(A1)", "-2+3", "-7", "007", 'a "b", c', "two\nlines", "x;=1", "Zoë"]
    with Path("new.csv").open("w", newline="", encoding="utf-8") as file:
        lines = ([id_, 80 if n else 25, "east"] for n, id_ in enumerate(ids))
        csv.writer(file).writerows([["=id", "age", "ward"], *lines])
    rows, _ = predict(folder, "new.csv")
    assert list(rows[0]) == ["'=id", "prediction", 'probability_=A1,"x"', "probability_-1"]
    assert column(rows, "'=id") == ["'=1+1", "'@SUM(A1)", "'-2+3", *ids[3:]]
    assert column(rows, "prediction")[:2] == ["-1", '\'=A1,"x"']


def test_out_replaces_only_earlier_predictions_and_only_once_all_are_made(trained, patients):
    expected, _ = predict(trained, patients)
    for _ in range(2):
        assert predict(trained, patients, "--out", "out.csv")[0] == []
        assert rows_of("out.csv") == expected
    Path("bad.csv").write_text("age,ward\n" + "50,east\n" * 20 + "old,east\n")
    with pytest.raises(InputError, match=r"row 22 of bad\.csv has 'old'"):
        predict(trained, "bad.csv", "--out", "out.csv")
    assert rows_of("out.csv") == expected
    assert sorted(path.name for path in Path().iterdir()) == ["bad.csv", "out.csv"]


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("new.csv", "is the input"),
        ("link.csv", "is the input"),
        ("training.csv", "is no file of predictions"),
        ("run", "is no file of predictions"),
        ("run/.lock", "is no file of predictions"),
        ("run/summary.json", "cannot end in .json"),
        ("run/trained.safetensors", "cannot end in .safetensors"),
        ("missing/out.csv", "there is no folder missing"),
    ],
)
def test_out_never_destroys_an_input_or_a_runs_file(trained, patients, out, message):
    shutil.copytree(trained, "run")
    Path("run/.lock").touch()
    shutil.copy(shutil.copy(patients, "new.csv"), "training.csv")
    Path("link.csv").symlink_to("new.csv")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=message):
        predict("run", "new.csv", "--out", out)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        ("age,room\n50,east\n", [], "has no column 'ward'"),
        ("age,ward\n", [], "has no examples"),
        ("age,ward\n50,east\n", ["--set", "rounds=2"], "predict takes no rounds"),
        ("age,ward\n50,east\n", ["--model", "torch.nn:Linear"], "must take no arguments, or"),
        ("age,ward\n50,east\n", ["--model", "logistic"], "does not fit the saved model"),
    ],
)
def test_bad_input_names_its_cause(trained, text, given, message):
    Path("new.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        predict(trained, "new.csv", *given)


@pytest.fixture
def models(trained):
    """The run's last model, and the one before it to stand for the best."""
    return [WholeModel(read_model(trained / f"{n}.safetensors"), {}) for n in ("model", "previous")]


def assert_takes_the_best_unless_told(run, trained, patients):
    (best, said), (last, said_last) = predict(run, patients), predict(run, patients, "--last")
    assert "the best model, of round 7, with a threshold of 0.9\n" in said
    assert "the last model, with a threshold of 0.2\n" in said_last
    wells = [column(rows, "probability_well", float) for rows in (best, last)]
    assert wells[0] != wells[1] == column(predict(trained, patients)[0], "probability_well", float)
    for rows, well, threshold in zip((best, last), wells, (0.9, 0.2), strict=True):
        assert column(rows, "prediction") == ["well" if p > threshold else "ill" for p in well]
        assert any((p > threshold) != (p > 0.5) for p in well)


def test_a_run_folder_gives_its_best_model_and_threshold(trained, patients, models):
    folder = Path(shutil.copytree(trained, "run"))
    best = {"round": 7, "model_hash": models[1].hash.hex(), "threshold": 0.9}
    summary = json.loads((folder / "summary.json").read_text()) | {"threshold": 0.2, "best": best}
    (folder / "summary.json").write_text(json.dumps(summary))
    shutil.copy(folder / "model.safetensors", folder / "best.safetensors")
    with pytest.raises(InputError, match=r"best\.safetensors is not the best model, of round 7"):
        predict(folder, patients)
    shutil.copy(folder / "previous.safetensors", folder / "best.safetensors")
    assert_takes_the_best_unless_told(folder, trained, patients)


def save(out, trained, final, best=None, **given):
    summary = {"threshold": 0.2, "best": best and {"round": 7, "threshold": 0.9}, "validation": []}
    schema, agreed = fl_chain.Schema.load(trained), Settings.of(given)
    save_output(Path(out), final=final, best=best, schema=schema, settings=agreed, summary=summary)


@pytest.mark.parametrize("out", ["result", "model.safetensors"])
def test_a_clients_output_suffices_and_overwrites_nothing_else(trained, patients, models, out):
    theirs = [Path(name) for name in ("schema.json", "output.json", "best.safetensors")]
    for path in theirs:
        path.write_text("mine")
    save(out, trained, *models)
    assert_takes_the_best_unless_told(out, trained, patients)
    saved = Path(out, "model.safetensors") if out == "result" else Path(out)
    assert saved.read_bytes() == (trained / "model.safetensors").read_bytes()
    save(out, trained, models[0])
    assert "the last model" in predict(out, patients)[1]
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    with pytest.raises(InputError, match="holds something else"):
        check_output(Path())
    with pytest.raises(InputError, match="holds something else"):
        save(trained, trained, *models)


def test_a_clients_output_is_not_used_for_a_model_that_took_its_place(trained, patients, models):
    save("model.safetensors", trained, *models)
    shutil.copy(trained / "previous.safetensors", "model.safetensors")
    with pytest.raises(InputError, match="was saved with another model"):
        predict("model.safetensors", patients)


def test_a_clients_output_names_its_code_but_no_local_path(trained, patients, models, tmp_path):
    code = "from fl_chain.learning.models import mlp\ndef make(shape, count):\n    print('hello')\n"
    Path("clients_code.py").write_text(code + "    return mlp(shape, count)\n")
    local = {"model": f"{tmp_path}/clients_code.py:make", "data.source": f"{tmp_path}/site.csv"}
    save("result", trained, models[0], **local)
    assert not any(tmp_path.name.encode() in p.read_bytes() for p in Path("result").iterdir())
    rows, said = predict("result", patients)
    assert (len(rows), "hello" in said) == (300, True)


def test_a_bare_model_needs_its_code_and_its_schema(trained, patients):
    shutil.copy(trained / "model.safetensors", "fetched")
    with pytest.raises(InputError, match="give --model MODULE:FUNCTION"):
        predict("fetched", patients)
    with pytest.raises(InputError, match=r"no schema to encode the table .* set data\.schema"):
        predict("fetched", patients, "--model=mlp")
    given = "--model=mlp", f"--set=data.schema={trained / 'schema.json'}"
    assert predict("fetched", patients, *given)[0] == predict(trained, patients)[0]
