import errno
import os
import stat

import pytest

from fl_chain.errors import Refusal
from fl_chain.files import write_draft
from fl_chain.node.storage import Storage, delete_before, uploads_on_disk
from fl_chain.protocol.upload import verify
from tests.protocol.parties import Parties


@pytest.fixture(params=["memory", "disk"])
def storage(request, tmp_path):
    return Storage.on_disk(tmp_path) if request.param == "disk" else Storage()


def contents(store):
    return {key: bytes(store.get(key)[:]) for key in store.list_keys()}


def test_an_item_comes_back_as_it_was_last_put(storage):
    store = storage.models
    assert store.put((1, "a"), b"first")[:] == b"first"
    store.put((1, "a"), b"2nd")
    store.put((1, "with-a-dash"), b"")
    assert contents(store) == {(1, "a"): b"2nd", (1, "with-a-dash"): b""}
    store.delete((1, "a"))
    assert store.list_keys() == [(1, "with-a-dash")]


def test_keys_go_by_the_rounds_number_and_not_by_its_digits(storage):
    for number in (10, 9, 100, 0):
        storage.models.put((number, "a"), b"")
    assert [number for number, _ in storage.models.list_keys()] == [0, 9, 10, 100]


def test_deleting_before_a_round_keeps_that_round(storage):
    for key in [(8, "a"), (9, "a"), (9, "b"), (10, "a"), (11, "a")]:
        storage.models.put(key, b"")
    delete_before(storage.models, 10)
    assert storage.models.list_keys() == [(10, "a"), (11, "a")]


def test_the_three_stores_are_apart(storage):
    storage.models.put((3, "0"), b"model")
    storage.journal.put((3, "0"), b"weights")
    assert contents(storage.models) == {(3, "0"): b"model"}
    assert contents(storage.journal) == {(3, "0"): b"weights"}
    assert storage.uploads.list_keys() == Storage().models.list_keys() == []


def test_an_edges_files_keep_their_names_and_are_its_own_alone(tmp_path):
    storage = Storage.on_disk(tmp_path / "state")
    storage.uploads.put((3, "0"), Parties().deal())
    storage.models.put((2, "ab"), b"model")
    storage.journal.put((3, "weights"), b"hash")
    storage.sealing_keys.put((3, "key"), b"key")
    storage.viewing_keys.put((3, "cd"), b"seeds")
    storage.memories.put((3, "ef"), b"memory")
    storage.bases.put((0, "12"), b"base")
    modes = {
        path.relative_to(tmp_path / "state").as_posix(): stat.S_IMODE(path.stat().st_mode)
        for path in (tmp_path / "state").rglob("*")
    }
    folders = dict.fromkeys(["uploads", "models", "claims", "sealing", "viewing", "memory"], 0o700)
    files = dict.fromkeys(["uploads/3-0", "models/2-ab", "claims/3-weights"], 0o600)
    files |= dict.fromkeys(["sealing/3-key", "viewing/3-cd", "memory/3-ef", "bases/0-12"], 0o600)
    later = ["bases", "tallies", "tallies/uploads", "tallies/claims", "tallies/sealing"]
    assert modes == folders | dict.fromkeys(later, 0o700) | files


def test_an_upload_outlives_a_restart_with_its_seeds_only_in_boxes(tmp_path):
    parties = Parties()
    seeds = parties.draw(0)
    upload = parties.deal(seeds=seeds)
    uploads_on_disk(tmp_path).put((3, "0"), upload)
    stored = verify(parties.invitation, uploads_on_disk(tmp_path).get((3, "0")), 3).upload
    assert (stored.head(), stored.masked_vector[:]) == (upload.head(), upload.masked_vector)
    data = (tmp_path / "uploads/3-0").read_bytes()
    assert not any(seed in data for seed in seeds.by_coalition.values())


def test_what_is_put_on_disk_no_longer_needs_the_original(tmp_path):
    original = bytearray(b"model")
    stored = Storage.on_disk(tmp_path).models.put((1, "a"), original)
    original[:] = b"freed"
    assert stored[:] == b"model"


def test_an_item_in_use_stays_readable_when_it_is_replaced_or_deleted(tmp_path):
    store = Storage.on_disk(tmp_path).models
    old, new = store.put((1, "a"), b"old"), store.put((1, "a"), b"new")
    store.delete((1, "a"))
    store.delete((1, "a"))
    assert (old[:], new[:], store.list_keys()) == (b"old", b"new", [])


def test_a_write_that_a_kill_cut_short_is_undone(tmp_path):
    store = Storage.on_disk(tmp_path).models
    store.put((1, "a"), b"whole")
    for name in ("1-a", "2-a"):
        write_draft(tmp_path / "models" / name, b"ha")
    assert contents(store) == contents(Storage.on_disk(tmp_path).models) == {(1, "a"): b"whole"}
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["1-a"]


def test_a_full_disk_fails_the_write_and_keeps_the_old_item(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = Storage.on_disk(tmp_path).models
    store.put((1, "a"), b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        store.put((1, "a"), b"new")
    assert contents(store) == {(1, "a"): b"old"}
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["1-a"]


def test_other_files_in_the_folder_are_neither_listed_nor_deleted(tmp_path):
    store = Storage.on_disk(tmp_path).models
    others = {".DS_Store", "notes-1.txt", "-1-a"}
    for name in others:
        (tmp_path / "models" / name).touch()
    assert store.list_keys() == []
    delete_before(Storage.on_disk(tmp_path).models, 9)
    assert {path.name for path in (tmp_path / "models").iterdir()} == others


def test_a_file_that_is_no_upload_is_refused(tmp_path):
    store = uploads_on_disk(tmp_path)
    (tmp_path / "uploads/3-0").write_bytes(b"rubbish")
    with pytest.raises(Refusal, match="cut short"):
        store.get((3, "0"))
