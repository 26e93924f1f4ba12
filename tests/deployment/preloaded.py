"""What every party's process is forked with."""

import os

import numpy as np

from fl_chain.protocol.server_step import Course

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import tests.deployment.cluster
import tests.promises.hostile  # noqa: F401
from fl_chain.protocol.shares import measure
from fl_chain.protocol.upload import HeldUpload, verify
from tests.protocol.parties import Parties

# numba loads each kernel on its first call.
_parties = Parties()
_seeds = _parties.draw(0)
measure(
    0,
    [HeldUpload(verify(_parties.invitation, _parties.deal(seeds=_seeds), 3), _seeds)],
    b"",
    Course(np.ones(3, np.int64)),
)
