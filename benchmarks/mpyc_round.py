"""Times only a round's Gram matrix and sum, in MPyC with five parties. Prints one JSON line.

Usage: mpyc_round.py CLIENTS PARAMETERS -M5 -T1 --no-log
"""

import asyncio
import json
import sys
import time
from functools import partial
from typing import Any

import numpy as np
from mpyc.runtime import mpc


async def main(clients: int, dimension: int) -> None:
    field = mpc.SecFld(2**61 - 1)
    updates = np.random.default_rng(0).integers(2**16, size=(clients, dimension))
    loop: Any = asyncio.get_running_loop()  # MPyC would listen on every interface
    loop.create_server = partial(loop.create_server, host="127.0.0.1")
    await mpc.start()
    start = time.process_time()
    shares = mpc.input(field.array(updates), senders=0)
    gram, total = await mpc.output(shares @ shares.T), await mpc.output(shares.sum(axis=0))
    spent = await mpc.transfer(time.process_time() - start)
    await mpc.shutdown()
    assert (int(gram[0, 1]), int(total[0])) == (updates[0] @ updates[1], updates[:, 0].sum())
    if mpc.pid == 0:
        print(json.dumps({"cpu_s": sum(spent)}))


if __name__ == "__main__":
    mpc.run(main(int(sys.argv[1]), int(sys.argv[2])))
