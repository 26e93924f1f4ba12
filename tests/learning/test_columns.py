"""What a table's columns become: numbers, categories, classes, or nothing."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from fl_chain import InputError, Schema, load_data
from fl_chain.learning.data import memory
from fl_chain.learning.examples import DatasetExamples, fingerprint
from fl_chain.training.datasets import joined

ROWS = 200


def loaded(folder, *sites, **settings):
    """Loads three sites, given as columns whose values repeat to fill the rows."""
    for number, given in enumerate(sites + sites[-1:] * (3 - len(sites))):
        columns = {"age": [30, 41, 55], "y": ["well", "ill"]} | given
        count = max(ROWS, *map(len, columns.values()))
        rows = zip(*(np.resize(list(c), count) for c in columns.values()), strict=True)
        lines = (",".join(map(str, row)) + "\n" for row in [columns, *rows])
        (folder / f"{number}.csv").write_text("".join(lines))
    return load_data(folder / "*.csv", **{"label": "y", "holdout": 0} | settings)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("PassengerId", [7919 * n % 100_003 for n in range(ROWS)]),
        ("PATIENT NO.", [n // 4 * 17 for n in range(ROWS)]),
        ("subject_id", [f"P{n:03}" for n in range(ROWS)]),
        ("x", range(1000, 1000 + ROWS)),
        ("x", [n * 7 % ROWS for n in range(ROWS)]),
        ("x", range(ROWS // 2)),
    ],
)
def test_ids_and_row_numbers_are_no_features(tmp_path, name, values):
    data = loaded(tmp_path, {name: values}, holdout=0.5)
    assert data.schema.columns == ["age"]
    assert data.notes == [f"left out the column {name!r}, as it only identifies rows"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("income", [7919 * n % 100_003 for n in range(ROWS)]),
        ("hour", range(24)),
        ("ward_id", range(5)),
        ("lipid", [n % 50 * 3 for n in range(ROWS)]),
        ("sample", np.arange(ROWS) / 8),
    ],
)
def test_measurements_stay(tmp_path, name, values):
    assert loaded(tmp_path, {name: values}).schema.columns == ["age", name]


@pytest.mark.parametrize(
    ("sites", "cause"),
    [
        ([{"x": ["120 80", "135 100"]}], "row 2 of .* has '120 80' in the column 'x'"),
        ([{"x": ["5'11", "6'1"]}], "row 2 of .* in the column 'x', which is not a finite number"),
        ([{"x": ["1", "2", "1$2"]}], r"row 4 of .* has '1\$2'"),
        ([{"x": ["95", "95%"]}], "row 3 .* '95%' in the column 'x', but row 2 .* one unit"),
        ([{"x": ["95"]}, {"x": ["95%"]}], "column 'x', but .* one unit"),
        ([{"x": ["$5", "5 €"]}], "column 'x', but .* one unit"),
        ([{"x": ['"1,2"', "3"], "z": [0.5, 1]}], "decimal points, but commas in the column 'x'"),
        ([{"x": [n * n for n in range(ROWS)]}], "'x' rises from each row to the next"),
        ([{"y": [f"{n}.5 kg" for n in range(30)]}], "30 different texts .* numbers with a unit"),
        ([{"y": [f"p{n}" for n in range(999)]}, {}], "'y' has 1,001 different texts .* names"),
        ([{"y": ["well", "ill", "-"]}], "row 4 .* '-' in the column 'y', which may be a class"),
        ([{"y": ["0", "1", "1e0"]}], "has both '1' and '1e0'"),
        ([{"y": [f"c{n}" for n in range(10_001)]}], "2 to 10,000 classes"),
    ],
)
def test_a_column_that_could_mislead_is_refused(tmp_path, sites, cause):
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path, *sites)


def test_all_unusable_columns_come_in_one_message(tmp_path):
    site = {"name": [f"p{n}" for n in range(ROWS)], "dose": [1, 2, "<3"], "spo2": [9, "9%"]}
    with pytest.raises(InputError, match=r"(?s)3 columns cannot be used.*'dose'.*'name'.*'spo2'"):
        loaded(tmp_path, site)
    schema = Schema(label="y", features=[{"name": name} for name in ("age", "dose", "height")])
    with pytest.raises(InputError, match=r"(?s)2 columns .*'<3'.*no column 'height'"):
        schema.inputs(tmp_path / "0.csv")


@pytest.mark.parametrize(
    ("sites", "settings", "classes", "targets"),
    [
        ([{"y": ["0", "1.0", "True", "false"]}], {}, ["0", "1"], [0, 1, 1, 0]),
        ([{"y": ["Yes", "n", "Y", "No"]}, {"y": [1, 0]}], {}, ["0", "1"], [1, 0, 1, 0]),
        ([{"y": ["1", "2", "X", "Y", "X"]}], {}, ["1", "2", "X", "Y"], [0, 1, 2, 3]),
        ([{"y": ["+", "-", "-", "++"]}], {}, ["+", "++", "-"], [0, 2, 2, 1]),
        ([{"y": ["EU", "NA", "", "-"]}], {"categorical": "y"}, ["-", "EU", "NA"], [1, 2, 0, 1]),
        ([{"y": ["0", "-", "1", "NA"]}], {}, ["0", "1"], [0, 1, 0, 1]),
    ],
)
def test_each_class_is_found_once(tmp_path, sites, settings, classes, targets):
    data = loaded(tmp_path, *sites, **settings)
    assert (data.schema.classes, data.clients[0].tensors[1][:4].tolist()) == (classes, targets)


def test_doubtful_readings_are_reported(tmp_path):
    notes = " ".join(loaded(tmp_path, {"y": ["M", "male", "f", "NA"], "zip": ["021", "9"]}).notes)
    assert "50 rows with no label ('NA' counts as none)" in notes
    assert "has both 'M' and 'male'" in notes
    dates = loaded(tmp_path, {"seen": ["2024-01-31"]}, {"seen": ["31 Jan 2024", "1/31/24"]})
    assert dates.notes == [
        "read the dates in the column 'seen' as categories, each as it is spelled"
    ]
    assert "'zip' as numbers, though it has leading zeros" in notes


def test_a_schema_says_what_is_no_gap(tmp_path):
    features = [{"name": "test", "values": ["+", "-"]}, {"name": "ill", "values": ["no", "yes"]}]
    schema = Schema(label="y", classes=["EU", "NA"], features=features)
    (tmp_path / "schema.json").write_text(schema.dumps())
    site = {"y": ["NA", "-"], "test": ["-"], "ill": [True]}
    inputs, targets = loaded(tmp_path, site, schema=tmp_path).clients[0].tensors
    assert (inputs.tolist(), targets.tolist()) == ([[0, 1, 0, 1]] * 100, [1] * 100)


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_extreme_values_are_standardised(tmp_path, size):
    data = loaded(tmp_path, {"age": [size, 3 * size]})
    assert data.clients[0].tensors[0][:2, 0].tolist() == pytest.approx([-1, 1])


def test_a_value_beyond_the_schemas_scale_is_named(tmp_path):
    loaded(tmp_path, {"age": [1, 1e200]})
    with pytest.raises(InputError, match=r"row 3 .* column 'age', which is too large"):
        Schema(label="y", features=[{"name": "age"}]).inputs(tmp_path / "0.csv")


def test_many_categories_are_kept_compact_and_give_the_same_rows(tmp_path, monkeypatch):
    site = {"age": [0, 2], "code": [f"c{n:03}" for n in range(999)] + [""]}
    monkeypatch.setattr(memory, "_memory", lambda: 10**6)
    data = loaded(tmp_path, site, categorical="code")
    with pytest.raises(InputError, match="GB of memory"):
        data.schema.inputs(tmp_path / "0.csv")

    rows = torch.cat([torch.tensor([[-1.0], [1]] * 500), torch.eye(1000)[:, :999]], 1)
    dense = TensorDataset(rows.repeat(3, 1), torch.tensor([1, 0] * 1500))
    indices = torch.tensor([2999, 3, 1500])
    both = [DatasetExamples(Subset(d, indices), "") for d in (joined(data.clients), dense)]
    torch.testing.assert_close(*(examples.batch(torch.arange(3)) for examples in both))
    torch.testing.assert_close(data.clients[0][7], dense[7])
    assert fingerprint(both[:1]) == fingerprint(both[1:])
    stored = [t.nbytes for t in vars(data.clients[0]).values() if isinstance(t, torch.Tensor)]
    assert 0 < sum(stored) < rows.nbytes / 100


def test_a_file_beyond_the_memory_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(2**40)  # a hole, which takes no disk
    with pytest.raises(InputError, match=r"a\.csv needs about 5,497\.6 GB of memory"):
        load_data(tmp_path / "a.csv", label="y")
