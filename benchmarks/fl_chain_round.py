"""Time whole rounds of fl-chain: every client, every edge and the chain. Prints one JSON line.

Usage: fl_chain_round.py CLIENTS PARAMETERS ROUNDS [T]

The updates are the same as in the Flower benchmark. A small round on another chain runs first, so
that loading the kernels is not timed.
"""

import json
import resource
import sys
import time
from statistics import median

import numpy as np
import psutil

from fl_chain import LocalFederation
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Seat


def measure(clients: int, dimension: int, rounds: int, colluding: int = 1) -> dict[str, object]:
    """Plays `rounds` rounds on 4t + 1 edges, and returns their time, memory, bytes and gas."""
    updates = np.random.default_rng(0).standard_normal((clients, dimension), dtype=np.float32)
    with LocalFederation(clients=3) as federation:
        federation.aggregate(list(updates[:3, :10]))

    with LocalFederation(clients, 4 * colluding + 1, colluding_edges=colluding) as federation:
        assert federation.anvil is not None
        chain = psutil.Process(federation.anvil.pid)
        totals, on_chain, gas = [], [], []
        for _ in range(rounds):
            start, chain_start = time.process_time(), sum(chain.cpu_times()[:2])
            result = federation.aggregate(list(updates))
            on_chain.append(sum(chain.cpu_times()[:2]) - chain_start)
            totals.append(time.process_time() - start + on_chain[-1])
            gas.append(result.gas)
        client = federation.clients[0]
        federation.contract.open_round(federation.owner)
        status, alone = federation.contract.status(), []
        client.fetch_model(status)
        model = federation.edges[0].state.stored_model(status.model_hash)
        for _ in range(rounds):  # what a client does, without the edges' part in its upload
            start = time.process_time()
            Model(bytes(model[:]) if model else b"")
            client.deal(status.invitation, Seat(0), updates[0], status.now)
            alone.append(time.process_time() - start)
        in_round = [t for t in federation.node.sent if t.hash in result.transactions]
    return {
        "cpu_s": median(totals),
        "client_cpu_s": median(alone),
        "seconds": result.seconds,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "chain_cpu_s": median(on_chain),
        "upload_bytes_per_client": result.upload_bytes,
        "first_round_gas": gas[0],
        "last_round_gas": gas[-1],
        "largest_transaction_gas": max(transaction.gas for transaction in in_round),
        "largest_transaction_bytes": max(len(transaction.raw) for transaction in in_round),
        "max_abs_err": float(np.abs(result.update - result.weights @ updates).max()),
    }


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:]))))
