"""Times each of an edge's kernels beside the primitive that it is built on or competes with, in ns
for one word of a share. Prints one JSON line."""

import json
import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from blake3 import blake3

from fl_chain.protocol.messages import check_words
from fl_chain.sharing.field import CHUNK, P
from fl_chain.sharing.gram import Gram
from fl_chain.sharing.lanes import LANES
from fl_chain.sharing.prg import SPARE_WORDS, Stream, digest
from fl_chain.sharing.proof import PROJECTIONS, Projector
from fl_chain.sharing.shamir import Share

_CHUNKS = 128


def rate(work: Callable[[], object], words: int) -> float:
    """Returns the CPU time of `work` in ns a word: the best of five runs, after a warm-up."""
    work()
    timings = []
    for _ in range(5):
        start = time.process_time()
        work()
        timings.append(time.process_time() - start)
    return min(timings) / words * 1e9


def table() -> list[list[str]]:
    count, rng = CHUNK * _CHUNKS, np.random.default_rng(0)
    words = rng.integers(P, size=count, dtype=np.uint64)
    data, total, stream = words.tobytes(), np.zeros(CHUNK, np.uint64), Stream(os.urandom(32))
    row = np.empty(CHUNK + SPARE_WORDS, np.uint64).data.cast("B")

    def cipher() -> None:
        for _ in range(_CHUNKS):
            stream.fill(row, CHUNK)

    def share() -> None:
        derived = Share(data, 0, {(edge,): stream for edge in range(1, 5)})
        for _ in range(_CHUNKS):
            derived.add_next(total)

    def check() -> None:
        check_words(data, count, "it")
        digest("it", data)

    aes = rate(cipher, count)
    rows = [
        ("checking an upload", rate(check, count), "BLAKE3", rate(lambda: blake3(data), count)),
        ("deriving a share", rate(share, count), "AES-256, 32 bytes", 4 * aes),
        (
            "projecting it",
            rate(lambda: Projector(stream, count).add(words), count),
            "AES-256, 13 bytes for four words",
            aes * (PROJECTIONS // 8 + 1) / (8 * LANES),
        ),
    ]
    for clients in (20, 100):
        gram, block = Gram(clients), words[: clients * CHUNK].reshape(clients, -1)
        limbs = rng.random((3 * clients, CHUNK))
        ours = rate(partial(gram.add, block), block.size)
        blas = rate(partial(np.matmul, limbs, limbs.T), block.size)
        rows.append((f"the Gram matrix of {clients}", ours, "BLAS, on three limbs", blas))
    body = ([name, f"{ours:.1f}", limit, f"{least:.1f}"] for name, ours, limit, least in rows)
    return [["kernel", "ns a word", "stands on", "ns a word"], *body]


if __name__ == "__main__":
    print(json.dumps({"table": table()}))
