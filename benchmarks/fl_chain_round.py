"""Time whole rounds of fl-chain: every client, every edge and the chain. Prints one JSON line.

Usage: fl_chain_round.py CLIENTS PARAMETERS ROUNDS

The updates are the same as Flower's. A small round on another chain first loads the kernels.
"""

import json
import sys
import time
from statistics import median

import numpy as np
import psutil

from fl_chain import LocalFederation


def measure(clients: int, dimension: int, rounds: int) -> dict[str, float]:
    updates = np.random.default_rng(0).standard_normal((clients, dimension), dtype=np.float32)
    with LocalFederation(clients=3) as federation:
        federation.aggregate(list(updates[:3, :10]))

    with LocalFederation(clients=clients) as federation:
        assert federation.anvil is not None
        chain = psutil.Process(federation.anvil.pid)
        totals, on_chain, gas = [], [], []
        for _ in range(rounds):
            start, chain_start = time.process_time(), sum(chain.cpu_times()[:2])
            result = federation.aggregate(list(updates))
            on_chain.append(sum(chain.cpu_times()[:2]) - chain_start)
            totals.append(time.process_time() - start + on_chain[-1])
            gas.append(result.gas)
        in_round = [t for t in federation.node.sent if t.hash in result.transactions]
    return {
        "cpu_s": median(totals),
        "chain_cpu_s": median(on_chain),
        "upload_bytes_per_client": result.upload_bytes,
        "first_round_gas": gas[0],
        "last_round_gas": gas[-1],
        "largest_transaction_gas": max(transaction.gas for transaction in in_round),
        "largest_transaction_bytes": max(len(transaction.raw) for transaction in in_round),
        "max_abs_err": float(np.abs(result.update - result.weights @ updates).max()),
    }


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:4]))))
