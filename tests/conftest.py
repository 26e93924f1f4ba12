import gzip
import zlib

import numpy as np
import pytest

from tests.lanes import (  # noqa: F401
    pytest_collection_modifyitems,
    pytest_configure,
    pytest_sessionstart,
)


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so each case differs and each run is the same."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def idx_folder(tmp_path):
    """Three classes of 16 × 16 images, each with a bright band of its own."""
    rng, folder = np.random.default_rng(0), tmp_path / "digits"
    folder.mkdir()
    for part, count in (("train", 360), ("t10k", 90)):
        labels = rng.integers(3, size=count, dtype=np.uint8)
        images = rng.integers(60, size=(count, 16, 16), dtype=np.uint8)
        images[np.arange(16) // 5 == labels[:, None]] += 150
        (folder / f"{part}-images-idx3-ubyte").write_bytes(idx(images))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels)))
    return folder
