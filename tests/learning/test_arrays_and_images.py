import numpy as np
import pytest
import torch
from PIL import Image

from fl_chain import InputError, load_data
from fl_chain.learning.data import memory
from fl_chain.simulation.settings import SimulationSettings
from fl_chain.simulation.training_run import Options, simulate_from


def accuracy(source, **settings):
    usual = {"clients": 3, "private": False, "rounds": 5, "train.batch": 8, "data.source": source}
    return simulate_from(SimulationSettings.of(usual, settings), Options(progress=False)).accuracy


def test_an_npz_of_colour_images_with_its_own_test_set(tmp_path, rng):
    images, labels = (
        rng.integers(256, size=(9, 5, 6, 3), dtype=np.uint8),
        np.arange(9)[:, None] % 2 * 3,
    )
    np.savez(
        tmp_path / "a.npz",
        train_images=images,
        Y_train=labels,
        x_test=images[:2],
        test_labels=labels[:2],
    )
    data = load_data(tmp_path / "a.npz", clients=3)
    assert (data.schema.shape, data.schema.outputs, sum(map(len, data.clients))) == (
        (3, 5, 6),
        4,
        9,
    )
    assert np.allclose(data.test.tensors[0].permute(0, 2, 3, 1) * 255, images[:2])
    assert data.test.tensors[1].tolist() == [0, 3]


def test_raw_arrays_are_scaled_for_a_built_in_model_only(tmp_path, rng):
    labels = rng.choice(["cat", "dog"], 200)
    inputs = rng.normal(size=(200, 3)) * 1000 + 5000 * (labels == "cat")[:, None] + 1e6
    np.savez(tmp_path / "a.npz", X=inputs, y=labels)
    assert accuracy(tmp_path / "a.npz") > 0.95
    assert load_data(tmp_path / "a.npz").test.tensors[0].min() > 1e5


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    ("cause", "arrays"),
    [
        ("never unpickled", {"x": np.array([Trap()]), "y": np.zeros(1)}),
        ("has a, b: name them x and y", {"a": np.zeros(3), "b": np.zeros(3)}),
        ("3 inputs but 2 targets", {"x": np.zeros(3), "y": np.zeros(2)}),
        ("holds NaN", {"x": np.full((30, 2), np.nan), "y": np.arange(30) % 2}),
        ("too large for 32 bits", {"x": np.full((30, 2), 1e200), "y": np.arange(30) % 2}),
        ("classes up to 60000", {"x": np.eye(30), "y": np.arange(30) % 2 * 60_000}),
    ],
)
def test_a_bad_npz_names_the_cause(tmp_path, cause, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        load_data(tmp_path / "a.npz")


def paint(folder, colours, count):
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        (folder / name / ".DS_Store").touch()
        for number in range(count):
            path = folder / name / f"{number}.{('png', 'JPG')[number % 2]}"
            Image.new("RGB", (20 + number, 30), colour).save(path)


def test_image_folders_share_their_classes_though_a_site_lacks_one(tmp_path):
    paint(tmp_path / "site1", {"Red": "red", "blue": "blue"}, 10)
    paint(tmp_path / "site2", {"red": "red"}, 10)
    paint(tmp_path / "site3", {"red": "red", "blue": "blue"}, 10)
    data = load_data(tmp_path / "site*")
    assert (data.schema.shape, [name.lower() for name in data.schema.classes]) == (
        (3, 64, 64),
        ["blue", "red"],
    )
    assert {int(label) for _, label in data.clients[1]} == {1}
    assert accuracy(tmp_path / "site*", model="cnn", **{"data.image_size": 16}) == 1

    (tmp_path / "site2/red/0.png").write_text("<html>")
    with pytest.raises(InputError, match=r"cannot read the image .*0\.png"):
        load_data(tmp_path / "site*", holdout=0)


def test_scans_of_16_bits_keep_their_range(tmp_path):
    for part in ("train/a", "train/b", "Val/a"):
        (tmp_path / part).mkdir(parents=True)
        for name in ("1.png", "2.png"):
            Image.fromarray(np.full((4, 5), 2**15, np.uint16)).save(tmp_path / part / name)
    test = load_data(tmp_path, clients=3).test
    assert len(test) == 2
    assert torch.allclose(test[0][0], torch.full((1, 4, 5), 0.5), atol=1e-4)


def first_of_each_class(folder, images, suffix, **settings):
    for name, image in images.items():
        (folder / name).mkdir(exist_ok=True)
        for number in range(2):
            image.save(folder / name / f"{number}.{suffix}")
    data = load_data(folder, clients=3, holdout=0, **settings)
    whole = data.clients[0].dataset
    return [whole[index][0][0].flatten().tolist() for index in range(0, len(whole), 2)], data


def test_drawings_on_a_transparent_ground_show(tmp_path):
    images = {
        name: Image.fromarray(np.uint8([[[ink, ink, ink, 255], [ink, ink, ink, 0]]]))
        for name, ink in [("black", 0), ("white", 255)]
    }
    assert first_of_each_class(tmp_path, images, "png")[0] == [[0, 1], [1, 0]]


@pytest.mark.parametrize("white", [0.5, 1, 3000])
def test_float_scans_share_one_scale(tmp_path, white):
    rows = {"a": [0.25, 1], "b": [-0.5, 0]}
    images = {name: Image.fromarray(np.float32([row]) * white) for name, row in rows.items()}
    pixels, data = first_of_each_class(tmp_path, images, "tif")
    assert (pixels, data.schema.scaling[0].scale) == (list(rows.values()), white)


def test_float_scans_that_cannot_be_scaled_are_refused(tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"shape": [1, 1, 2], "classes": ["a", "b"]}')
    for row, settings, cause in [
        ([0, np.nan], {}, "holds NaN"),
        ([0, 3000], {"schema": schema}, "runs from 0 to 3000: give the value of white"),
    ]:
        images = dict.fromkeys("ab", Image.fromarray(np.float32([row])))
        with pytest.raises(InputError, match=cause):
            first_of_each_class(tmp_path, images, "tif", **settings)


def test_what_a_folder_of_images_holds_unused_is_named(tmp_path):
    for part in ("train", "test", "val", "masks"):
        paint(tmp_path / part, {"red": "red", "blue": "blue"}, 2)
    (tmp_path / "train/green").mkdir()
    (tmp_path / "train/red/scan.dcm").touch()
    (tmp_path / "labels.csv").touch()
    frames = [Image.new("L", (4, 4), grey) for grey in (0, 9)]
    frames[0].save(tmp_path / "train/red/stack.tif", save_all=True, append_images=frames[1:])
    assert load_data(tmp_path, clients=3).notes == [
        f"{tmp_path}: left out labels.csv, masks/, val/",
        f"{tmp_path / 'train'}: left out green/, red/scan.dcm",
        f"read only the first frame of 1 images, such as {tmp_path / 'train/red/stack.tif'}",
    ]


def test_what_an_npz_holds_unused_is_named(tmp_path):
    x, y, (a, b) = np.eye(6), np.arange(6) % 2, (tmp_path / "a.npz", tmp_path / "b.npz")
    np.savez(a, x_train=x, y_train=y, x_val=x, y_val=y, x_test=x, y_test=y, weights=y)
    np.savez(b, x=x, y=y)
    assert load_data(a, test=b, clients=3).notes == [
        f"{a}: left out x_val, y_val, weights",
        f"{a}: left out its test set, for data.test",
    ]


def test_an_npz_beyond_the_memory_is_refused(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((1000, 1000)), y=np.arange(1000) % 2)
    monkeypatch.setattr(memory, "_memory", lambda: 10**6)
    with pytest.raises(InputError, match=r"x of .* GB of memory"):
        load_data(tmp_path / "a.npz")
