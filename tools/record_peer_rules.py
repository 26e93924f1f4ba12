"""Records what Flower's and ByzFL's rules give for fixed updates, for tests to compare ours with.

Run it in an environment with flwr 1.42.0, and byzfl 0.0.11 with torch and scipy.
"""

import inspect
import json
import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from flwr.server.strategy import aggregate as flower

RECORD = Path(__file__).parent.parent / "tests" / "lab" / "peer_rules.json"
COUNT, HOSTILE = 11, 2


def converged(aggregators: ModuleType) -> Any:
    """Returns ByzFL's CAF class, patched to compute what ours does.

    ByzFL's takes one step of power iteration, with no setting for more, and scales its cuts by the
    deepest of all. Ours is exact, and looks only at the updates that still have weight.
    """
    source = inspect.getsource(aggregators.CAF).replace("max_iters=1)", "max_iters=5000)")
    source = source.replace("tau.max()", "tau[c > 0].max()")
    namespace = dict(vars(aggregators))
    exec(source, namespace)
    return namespace["CAF"]


def record(seed: int) -> dict[str, object]:
    """Draws one set of updates from `seed`, and returns it with each peer rule's output."""
    from byzfl.aggregators import aggregators, preaggregators

    rng = np.random.default_rng(seed)
    updates = rng.standard_normal((COUNT, 4)).round(3)
    updates[:HOSTILE] += 4 * seed
    results = [([update], 1) for update in updates]
    np.random.seed(seed)  # ByzFL's CAF starts its power iteration at random
    outputs = {
        "flower fedavg": flower.aggregate(results)[0],
        "flower krum": flower.aggregate_krum(results, HOSTILE, 0)[0],
        "flower multi-krum-float": flower.aggregate_krum(results, HOSTILE, COUNT - HOSTILE)[0],
        "flower median": flower.aggregate_median(results)[0],
        "flower trimmed-mean": flower.aggregate_trimmed_avg(results, (HOSTILE + 0.5) / COUNT)[0],
        "flower bulyan": flower.aggregate_bulyan(
            list(results), HOSTILE, flower.aggregate_krum, to_keep=0
        )[0],
        "byzfl median": aggregators.Median()(updates),
        "byzfl trimmed-mean": aggregators.TrMean(HOSTILE)(updates),
        "byzfl caf": converged(aggregators)(HOSTILE)(updates),
        "byzfl mixing": preaggregators.NNM(HOSTILE)(updates),
    }
    listed = {name: output.tolist() for name, output in outputs.items()}
    return {"hostile": HOSTILE, "updates": updates.tolist(), "outputs": listed}


if __name__ == "__main__":
    # The package's own __init__ imports torchvision, which its rules do not need.
    spec = find_spec("byzfl")
    assert spec is not None, "install byzfl"
    sys.modules["byzfl"] = module_from_spec(spec)
    RECORD.write_text(
        "".join(["[\n", ",\n".join(json.dumps(record(s)) for s in range(4)), "\n]\n"])
    )
