"""Gives each test the stored files of each release that has an archive in this folder."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

ARCHIVES = sorted(Path(__file__).parent.glob("v*.tar.xz"))
assert ARCHIVES, "without an archive, every test here would be skipped"


@pytest.fixture(scope="session", params=ARCHIVES, ids=lambda path: path.name.split(".tar")[0])
def stored(request, tmp_path_factory):
    """An unpacked archive, to read only."""
    root = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture(scope="session")
def expected(stored):
    """What the release reported about its files."""
    return json.loads((stored / "expected.json").read_text())


@pytest.fixture
def copy(stored, tmp_path):
    """An unpacked archive that the test may change."""
    return shutil.copytree(stored, tmp_path / "copy")
