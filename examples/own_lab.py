"""An attack and a plaintext rule of one's own. From the repository's root:

fl-chain sweep --grid attack.name=examples.own_lab:boosted_flip \\
    --grid rule=spectral,fedavg,examples.own_lab:clipped_mean --set rounds=5
"""

import numpy as np

from fl_chain import Context, View
from fl_chain.protocol.encoding import Floats


def boosted_flip(view: View) -> Floats:
    """Gives a row for each attacker."""
    return -10 * view.train(None)


def clipped_mean(updates: Floats, context: Context) -> Floats:
    """Takes a row for each client, and gives the update."""
    norms = np.linalg.norm(updates, axis=1)
    return np.asarray(np.minimum(1, np.median(norms) / norms) @ updates / len(updates))
