"""An edge's memory and disk over many rounds: `python -m tests.deployment.soak ROUNDS`."""

import sys
import tempfile
from dataclasses import dataclass

import psutil

from tests.deployment.chaos import FEATURES
from tests.deployment.cluster import Cluster
from tests.deployment.oracle import wrongs


@dataclass
class Use:
    round: int
    memory_mb: float
    disk_mb: float
    files: int
    descriptors: int


def run(rounds, folder, samples=2):
    """Each sample is the most that one edge used in the round that it names."""
    uses = []
    with Cluster(folder, FEATURES, rounds=rounds) as cluster:
        cluster.deploy().start_all()
        edge = psutil.Process(cluster.pid("edge0"))
        for sample in range(1, samples + 1):
            number = rounds * sample // samples
            cluster.wait(lambda s, n=number: s.round >= n and any(s.seal), 30 * rounds)
            sizes = [size(path) for path in cluster.state("edge0").rglob("*") if path.is_file()]
            memory = edge.memory_info().rss
            uses.append(
                Use(
                    number,
                    memory // 10**5 / 10,
                    sum(sizes) // 10**5 / 10,
                    len(sizes),
                    edge.num_fds(),
                )
            )
        for name in cluster.clients:
            assert cluster.finish(name) == 0
        cluster.wait(lambda _: not list(cluster.folder.glob("edge*.state/*/uploads/*")))
        assert wrongs(cluster) == []
    return uses


def size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="fl-chain-soak-") as folder:
        print(*run(int(sys.argv[1]), folder, samples=10), sep="\n")
