"""Time one round of Flower's SecAgg+ in a single process (tested with flwr 1.42.0).

Usage: flower_secagg.py m d [num_shares]

m clients each hold d random N(0, 1) float32 values; nobody trains or drops out.
num_shares defaults to the odd number nearest 2*log2(m)+1; pass m for all
neighbours. The threshold is a majority of num_shares; the rest is Flower's default.

Prints one JSON line. The timed span is the SecAggPlusWorkflow call: the server,
every client in turn, and protobuf encoding of each message. There is no network.
"""

import argparse
import io
import json
import logging
import math
import os
import time
from collections.abc import Iterable
from typing import Any

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import flwr
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

RUN_ID, SERVER_ID, FIRST_CLIENT_ID = 1, 1, 100
# Equal to Flower's default max_weight, which gives its best precision.
NUM_EXAMPLES = 1000

Arrays = list[np.typing.NDArray[Any]]


class FixedClient(NumPyClient):
    """Returns the arrays it was given instead of training."""

    def __init__(self, arrays: Arrays, num_examples: int) -> None:
        self.arrays, self.num_examples = arrays, num_examples

    def fit(self, parameters: Arrays, config: Any) -> tuple[Arrays, int, dict[str, Any]]:
        return self.arrays, self.num_examples, {}


def new_context(node_id: int) -> Context:
    return Context(RUN_ID, node_id, node_config={}, state=RecordDict(), run_config={})


def over_the_wire(message: Any) -> tuple[Any, int]:
    """Return a protobuf round-trip copy of the message, and its encoded size."""
    proto = message_to_proto(message)
    wire = proto.SerializeToString()
    return message_from_proto(type(proto).FromString(wire)), len(wire)


class MemoryGrid(Grid):
    """Stands in for Flower's network: calls each client in turn, counting its CPU time and
    bytes."""

    def __init__(self, app: ClientApp, node_ids: Iterable[int]) -> None:
        self.app = app
        self.contexts = {node: new_context(node) for node in node_ids}
        self.client_cpu_s = 0.0
        self.upload_bytes = 0

    def send_and_receive(self, messages: Iterable[Any], *, timeout: Any = None) -> list[Any]:
        replies = []
        for message in messages:
            request, _ = over_the_wire(message)
            start = time.process_time()
            reply = self.app(request, self.contexts[request.metadata.dst_node_id])
            self.client_cpu_s += time.process_time() - start
            reply, size = over_the_wire(reply)
            self.upload_bytes += size
            replies.append(reply)
        return replies

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def _unused(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("SecAggPlusWorkflow does not call this")

    set_run = create_message = push_messages = pull_messages = _unused
    run = property(_unused)


def secure_mean(updates: list[Arrays], num_shares: int) -> tuple[Arrays, dict[str, float]]:
    """Aggregate one list of arrays per client; return (mean arrays, measurements)."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = RUN_ID, SERVER_ID, 1
    m = len(updates)
    held = dict(enumerate(updates, FIRST_CLIENT_ID))

    def client_fn(context: Context) -> Any:
        return FixedClient(held[context.node_id], NUM_EXAMPLES).to_client()

    grid = MemoryGrid(ClientApp(client_fn=client_fn, mods=[secaggplus_mod]), held)
    strategy = FedAvg(min_fit_clients=m, min_available_clients=m)
    server = LegacyContext(new_context(SERVER_ID), strategy=strategy)
    for node in held:
        server.client_manager.register(GridClientProxy(node, grid, RUN_ID))
    server.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    # An empty global model, so that broadcasting it is not charged to aggregation.
    server.state[MAIN_PARAMS_RECORD] = ArrayRecord()
    threshold = num_shares // 2 + 1
    workflow = SecAggPlusWorkflow(num_shares, threshold)

    cpu, wall = time.process_time(), time.perf_counter()
    workflow(grid, server)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall

    result = server.state[MAIN_PARAMS_RECORD]
    if not result:
        raise RuntimeError("Flower halted the round without an aggregate")
    return [np.load(io.BytesIO(array.data)) for array in result.values()], {
        "num_shares": num_shares,
        "threshold": threshold,
        "cpu_s": round(cpu, 4),
        "wall_s": round(wall, 4),
        "cpu_s_per_client": round(grid.client_cpu_s / m, 5),
        "server_and_serde_cpu_s": round(cpu - grid.client_cpu_s, 4),
        "upload_bytes_per_client": round(grid.upload_bytes / m),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("m", type=int, help="number of clients")
    parser.add_argument("d", type=int, help="parameters per client")
    parser.add_argument("num_shares", type=int, nargs="?", help="odd, or m for all")
    args = parser.parse_args()
    m, d, shares = args.m, args.d, args.num_shares
    if m < 3 or d < 1:
        parser.error("need m >= 3 and d >= 1")
    if shares is None:
        shares = min(m, 2 * round(math.log2(m)) + 1)
    if not 3 <= shares <= m or (shares % 2 == 0 and shares != m):
        parser.error("num_shares must be m, or odd and between 3 and m")

    logging.getLogger("flwr").setLevel(logging.ERROR)
    x = np.random.default_rng(0).standard_normal((m, d), dtype=np.float32)
    (mean,), stats = secure_mean([[row] for row in x], shares)
    error = float(np.abs(mean - x.mean(axis=0, dtype=np.float64)).max())
    print(json.dumps({"flwr": flwr.__version__, "m": m, "d": d, **stats, "max_abs_err": error}))


if __name__ == "__main__":
    main()
