"""Examples that are read to be predicted for."""

import numpy as np
import pytest
import torch
from PIL import Image

from fl_chain import InputError, Schema
from fl_chain.learning.data.options import ReadOptions
from fl_chain.learning.data.source import read_unlabelled


def encoded(path, schema):
    notes = []
    source = read_unlabelled(path, schema.columns, ReadOptions(), notes)
    return torch.cat(list(schema.encode(source, notes))), source.ids(), notes


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("age,ward_id,PatientID\n30,1,007\n50,1,1.0\n", ("PatientID", ["007", "1.0"])),
        ("age,ward_id\n30,1\n\n50,1\n", ("row", ["2", "4"])),
    ],
)
def test_a_tables_rows_keep_their_own_ids(tmp_path, text, ids):
    (path := tmp_path / "new.csv").write_text(text)
    inputs, found, _ = encoded(path, Schema(label="y", features=[{"name": "age", "mean": 40}]))
    assert (inputs.tolist(), found) == ([[-10], [10]], ids)


def test_an_npz_needs_only_inputs(tmp_path):
    x = np.arange(10_000.0).reshape(-1, 2)
    np.savez(path := tmp_path / "new.npz", scans=x)
    inputs, (name, ids), _ = encoded(path, Schema(shape=(2,)))
    assert (inputs.tolist(), name, ids[-1]) == (x.tolist(), "index", "4999")
    np.savez(path, x_train=x, x_test=x[:1])
    inputs, _, notes = encoded(path, Schema(shape=(2,)))
    assert (inputs.tolist(), notes) == ([[0, 1]], [f"{path}: read x_test, and left out x_train"])


def test_images_come_from_a_folder_or_alone(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "about.txt").touch()
    for name, grey in [("a.png", 0), ("more/b.png", 255)]:
        Image.new("L", (5, 5), grey).save(tmp_path / name)
    schema = Schema(shape=(1, 2, 2))
    inputs, ids, notes = encoded(tmp_path, schema)
    assert (inputs.mean((1, 2, 3)).tolist(), ids) == ([0, 1], ("file", ["a.png", "more/b.png"]))
    assert "about.txt" in notes[0]
    assert encoded(tmp_path / "more/b.png", schema)[1] == ("file", ["b.png"])
    with pytest.raises(InputError, match="holds images, which the schema is not for"):
        encoded(tmp_path, Schema(shape=(4,)))
