"""Tables as people save them."""

import csv
import io
import re

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from fl_chain import InputError, Schema, load_data
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.training_run import Options, simulate_from
from tools.artifacts import ROOT

EXAMPLE = ROOT / "examples/tabular"
CSV, TOML = ((EXAMPLE / name).read_text() for name in ("breast_cancer.csv", "run.toml"))
GERMAN = CSV.replace(",", ";").replace(".", ",")
SITE = "age,ward,outcome\n30,east,well\n,West,ill\n50,,ill\n"


def model_from(folder, table, toml=TOML):
    (folder / "breast_cancer.csv").write_bytes(table.encode())
    (folder / "run.toml").write_bytes(toml.encode())
    settings = SimulationSettings.load(folder / "run.toml", ["private=false", "rounds=1"])
    return simulate_from(settings, Options(progress=False)).model_hash


def rewritten(change, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(map(change, csv.reader(CSV.splitlines())))
    return out.getvalue()


def as_windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


@pytest.mark.parametrize(
    "table",
    [
        as_windows(CSV),
        as_windows("sep=;\n" + GERMAN),
        re.sub(r";(\d)(\d{3})\b", r";\1.\2", GERMAN),
        "Diagnosis"
        + ";" * 30
        + "\nBy clinic, 1995\n\n"
        + GERMAN
        + ";" * 30
        + "\n\nEnd of report\n",
        CSV.replace("\nbenign", "\n\n  \n,,,\n Benign ").replace("_", " "),
        CSV.upper().replace(",", "\t"),
        rewritten(lambda row: [cell.replace(".", ",") for cell in row], quoting=csv.QUOTE_ALL),
        rewritten(lambda row: ["", *reversed(row), "", ""]),
    ],
    ids=["windows", "german", "thousands", "title", "gaps", "upper", "quoted", "reordered"],
)
def test_the_example_as_spreadsheets_save_it_gives_the_same_model(tmp_path, table):
    toml = as_windows(TOML.replace("[data]", "[Data]").replace('label = "d', 'Label = "D'))
    assert model_from(tmp_path, table, toml) == model_from(tmp_path, CSV)


def test_parquet_gives_the_same_model_as_csv(tmp_path):
    table = pyarrow.csv.read_csv(EXAMPLE / "breast_cancer.csv")
    table = table.set_column(0, "diagnosis", table[0].dictionary_encode())
    pyarrow.parquet.write_table(table, tmp_path / "breast_cancer.parquet", row_group_size=100)
    assert model_from(tmp_path, "", TOML.replace(".csv", ".parquet")) == model_from(tmp_path, CSV)


def sites(folder, *texts, **settings):
    texts += (SITE,) * (3 - len(texts))
    for number, text in enumerate(texts):
        (folder / f"site{number + 8}.csv").write_bytes(
            text if isinstance(text, bytes) else text.encode()
        )
    return load_data(folder, **{"label": "outcome", "holdout": 0} | settings)


def test_sites_share_one_order_scaling_and_class_list(tmp_path):
    data = sites(
        tmp_path, SITE, "Outcome;WARD;Age\nWELL;north;70\nwell;WEST ;NA\n", "age,ward,outcome"
    )
    assert [name.lower() for name in data.schema.classes] == ["ill", "well"]
    (first, first_labels), (second, second_labels), (third, _) = (d.tensors for d in data.clients)
    z = 1.5**0.5  # of 30, 50 and 70; then the mark of a gap, east, north and west
    assert np.allclose(first, [[-z, 0, 1, 0, 0], [0, 1, 0, 0, 1], [0, 0, 0, 0, 0]])
    assert np.allclose(second, [[z, 0, 0, 1, 0], [0, 1, 0, 0, 1]])
    assert (first_labels.tolist(), second_labels.tolist(), len(third)) == ([1, 0, 0], [1, 1], 0)


def test_a_declared_schema_rules_and_serves_new_rows(tmp_path):
    (declared := tmp_path / "schema.json").write_text(
        '{"label": "outcome", "classes": ["well", "ill", "gone"], "features": ['
        '{"name": "ward", "values": ["west"]}, {"name": "age", "mean": 40, "scale": 10}]}'
    )
    data = sites(tmp_path, schema=declared)
    assert data.clients[0].tensors[0].tolist() == [[0, -1], [1, 0], [0, 1]]
    assert "'east' in the column 'ward', which the schema lacks" in data.notes[1]
    (tmp_path / "new.txt").write_text("name,AGE,ward\nx,60,west\n")
    schema = Schema.load(tmp_path)
    assert schema.inputs(tmp_path / "new.txt").tolist() == [[1, 2]]
    assert schema.predictions(torch.tensor([[0.0, 1, 2]])) == ["gone"]
    with pytest.raises(InputError, match="has the class 'lost', which the schema lacks"):
        sites(tmp_path, SITE.replace("well", "lost"), schema=declared)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1,234.5|2", [1234.5, 2]),
        ("1.234,5|1.000", [1234.5, 1000]),
        ("1 234,5 €|−2", [1234.5, -2]),
        ("12%|0|(3 %)", [0.12, 0, -0.03]),
        ("$ 5|-$1'200|3-", [5, -1200, -3]),
        ("1,5E-03|+4", [0.0015, 4]),
    ],
)
def test_numbers_in_any_spelling(tmp_path, cells, values):
    (tmp_path / "a.csv").write_text("x;y\n" + "".join(f"{cell};a\n" for cell in cells.split("|")))
    schema = Schema(label="y", features=[{"name": "x"}])
    assert schema.inputs(tmp_path / "a.csv")[:, 0].tolist() == pytest.approx(values)


def test_a_measured_label_is_a_regression_in_its_own_units(tmp_path, rng):
    rooms = rng.integers(1, 9, 300)
    rows = (f"{n},{r},{200_000 + 50_000 * r + n}\n" for n, r in enumerate(rooms))
    (path := tmp_path / "homes.csv").write_text("ID,rooms,price\n" + "".join(rows) + "300,2,\n")
    data = {"source": path, "label": "price"}
    settings = SimulationSettings.of(
        {"clients": 4, "private": False, "model": "logistic", "data": data}
    )
    run = simulate_from(settings, Options(progress=False))
    predicted = run.schema.predictions(run.model(run.schema.inputs(path)))
    assert predicted[:300] == pytest.approx(200_000 + 50_000 * rooms, rel=0.02)
    notes = " ".join(load_data(**data).notes)
    assert ("1 rows with no label, first row 302" in notes, "column 'ID'" in notes) == (True, True)


NAMES = "name,age,outcome\n" + "".join(f"p{i},{i},{'ab'[i % 2]}\n" for i in range(50))


@pytest.mark.parametrize(
    ("cause", "texts", "settings"),
    [
        ("set data.label to the column .*: age, ward, outcome", [], {"label": None}),
        ("has no column 'outcom': the nearest is 'outcome'", [], {"label": "outcom"}),
        (r"site8\.csv has no column 'ward'", ["age,outcome\n3,ill\n"], {}),
        ("row 4 of .* has '5O' in the column 'age'", [SITE.replace("50", "5O")], {}),
        ("row 2 of .* has 'inf'", [SITE.replace("30", "inf")], {}),
        ("row 2 of .* has 4 cells, but its header has 3", [SITE.replace("30", "30,5")], {}),
        ("'1.234' .* set data.decimal", ["age;ward;outcome\n1.234;a;ill\n"], {}),
        ("2 columns named 'age'", [SITE.replace("ward", "AGE")], {}),
        ("not UTF-8 text: set data.encoding", [SITE.encode("utf-16")], {}),
        ("'name' has 50 different texts .* data.ignore", [NAMES] * 3, {}),
        ("no table has the column 'wart': ward", [], {"ignore": "wart"}),
        ("2 to 10,000 classes", [SITE.replace("well", "ill")] * 3, {}),
        (r"no example to train on; .*site8\.csv has no rows", [""] * 3, {}),
        ("needs one source to split", [], {"split": "dirichlet:1"}),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, cause, texts, settings):
    with pytest.raises(InputError, match=cause):
        sites(tmp_path, *texts, **settings)
