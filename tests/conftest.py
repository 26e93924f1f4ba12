import zlib

import numpy as np
import pytest


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so each case differs and each run is the same."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
