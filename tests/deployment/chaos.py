"""Sealed rounds under seeded faults: `make chaos`, or `python -m tests.deployment.chaos N SEED`.

Each bout waits for a phase, and then strikes one edge, one client and sometimes the chain. The seed
fixes the faults; where in a phase each one lands is left to the scheduler.
"""

import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from os import kill
from pathlib import Path

from fl_chain.chain.state import Phase
from tests.deployment.cluster import Cluster
from tests.deployment.oracle import wrongs

DEADLINES = {"upload": 5, "relay": 3, "resolve": 15}
# The MLP on this many inputs is too large for one request, so its uploads go as transfers.
FEATURES = 1100
PHASES = list(map(Phase, range(Phase.RECORDING, Phase.OPENING + 1)))


class Chaos:
    def __init__(self, cluster, seed):
        self.cluster, self.rng = cluster, random.Random(seed)
        self.struck, self.found = Counter(), []
        self.liars, self.signed = defaultdict(set), {}
        self.floor = cluster.wait(lambda status: status.commits).block
        self.decks = defaultdict(list)

    def draw(self, *choices):
        """As from a deck, so that even a short run meets every kind."""
        deck = self.decks[choices]
        deck += [] if deck else self.rng.sample(choices, len(choices))
        return deck.pop()

    def bout(self):
        cluster, rng = self.cluster, self.rng
        phase, seconds = self.draw(*PHASES), rng.choice([0.1, 0.5, 1, 2, 3, 7])
        edge_faults = (
            self.kill,
            self.lost_state,
            self.kill,
            self.partition,
            self.lying_edge,
            self.full_disk,
            self.rpc_outage,
        )
        client_faults = (self.kill, self.kill, self.slow_client, self.partition, self.full_disk)
        faults = [
            (self.draw(*edge_faults), rng.choice(cluster.edges)),
            (self.draw(*client_faults), rng.choice(cluster.clients)),
        ]
        if whole := self.draw(self.reorganisation, self.rpc_outage, self.broken_connections, None):
            faults.append((whole, None))
        with ExitStack() as healing:
            reached = self.reach(phase)
            for fault, name in faults:
                healing.enter_context(fault(name))
                role = name.rstrip("0123456789") if name else "all"
                self.struck[fault.__name__.replace("_", " "), role, reached.name.lower()] += 1
            time.sleep(seconds)
        commits = cluster.contract.status().commits
        cluster.wait(lambda status: status.commits > commits)
        for name, (process, _) in cluster.processes.items():
            if not process.is_alive():
                raise TimeoutError(f"{name} has exited by itself")

    def reach(self, phase):
        """A short phase may pass between two looks; after three rounds, the next will do."""
        last = self.cluster.contract.status().round + 3
        return self.cluster.wait(
            lambda s: s.phase == phase or (s.round >= last and s.phase.running)
        ).phase

    @contextmanager
    def kill(self, name):
        self.cluster.kill(name)
        yield
        self.restart(name)

    @contextmanager
    def lost_state(self, name):
        """With it go the edge's uploads, its sealing keys, its models and the rule's memory."""
        self.cluster.kill(name)
        shutil.rmtree(self.cluster.state(name))
        yield
        self.restart(name)

    @contextmanager
    def lying_edge(self, name):
        cluster = self.cluster
        first = cluster.contract.status().round
        cluster.kill(name)
        self.restart(name, lying=True)
        yield
        # Long enough for a whole round of lies, once the other faults have healed.
        begun = cluster.contract.status().round
        last = cluster.wait(lambda status: status.round > begun + 1).round
        cluster.kill(name)
        for number in range(first - 2, max(last, cluster.contract.status().round) + 1):
            self.liars[number].add(name)
        self.restart(name)

    @contextmanager
    def partition(self, name):
        lines = [line for ends, line in self.cluster.board.lines.items() if name in ends]
        with self.set(lines, self.rng.choice(["silent", "down"])):
            yield

    @contextmanager
    def rpc_outage(self, name):
        lines = self.cluster.board.lines.items()
        with self.set([v for (a, b), v in lines if b == "chain" and name in (a, None)], "down"):
            yield

    @contextmanager
    def slow_client(self, name):
        if self.rng.random() < 0.5:
            lines = self.cluster.board.lines.items()
            with self.set([line for (start, _), line in lines if start == name], "slow"):
                yield
        else:
            kill(self.cluster.pid(name), signal.SIGSTOP)
            yield
            kill(self.cluster.pid(name), signal.SIGCONT)

    @contextmanager
    def full_disk(self, name):
        """Every write past the first few bytes of a file fails."""
        pid, room = self.cluster.pid(name), self.rng.choice([0, 1000])
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (room, before[1]))
        yield
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)

    @contextmanager
    def broken_connections(self, _):
        lines = list(self.cluster.board.lines.values())
        for line in lines:
            line.breaks_after = 700_000
        self.cluster.board.cut(lines)
        yield
        for line in lines:
            line.breaks_after = None

    @contextmanager
    def reorganisation(self, _):
        """Deeper than the federation's confirmations, which are none."""
        self.note_manifests()
        room = self.cluster.contract.status().block - self.floor
        self.cluster.node.request("anvil_reorg", max(min(self.rng.randint(1, 20), room), 1), [])
        yield

    @contextmanager
    def set(self, lines, mode):
        for line in lines:
            line.mode = mode
        yield
        for line in lines:
            line.mode = "open"

    def restart(self, name, lying=False):
        since = len(self.cluster.logs[name])
        self.cluster.start(name, lying=lying)
        if not lying and all(line.mode == "open" for line in self.cluster.board.lines.values()):
            self.cluster.await_log(name, "with its state in", since)

    def note_manifests(self, rounds=3):
        contract = self.cluster.contract
        last = contract.status().round
        for number in range(max(last - rounds, 0) + 1, last + 1):
            for client, manifest in contract.round_log(number).manifest_hashes.items():
                if self.signed.setdefault((number, client), manifest) != manifest:
                    self.found.append(f"client {client} signed two manifests in round {number}")


def run(faults, seed, folder):
    """Prints a report, and gives what was wrong."""
    with Cluster(folder, FEATURES, wired=True, deadlines=DEADLINES) as cluster:
        chaos = Chaos(cluster.deploy().start_all(), seed)
        try:
            while chaos.struck.total() < faults:
                chaos.bout()
        except TimeoutError as hang:
            chaos.found.append(f"a hang: {hang}")
        for name in list(cluster.processes):
            cluster.kill(name)
        last = cluster.contract.status().round
        chaos.note_manifests(last)
        found = chaos.found + wrongs(cluster, chaos.liars.__getitem__)
        found += [
            f"{name}: {line}"
            for name, log in cluster.logs.items()
            for line in log
            if "Traceback" in line
        ]
        logs = [cluster.contract.round_log(number) for number in range(1, last + 1)]
        if found:
            kept = Path(tempfile.mkdtemp(prefix="fl-chain-chaos-logs-"))
            for name, lines in cluster.logs.items():
                (kept / f"{name}.log").write_text("\n".join(lines))
            print(f"the parties' logs are in {kept}")

    for kind in sorted({key[:2] for key in chaos.struck}):
        phases = [p.name.lower() for p in PHASES]
        counts = ", ".join(f"{chaos.struck[*kind, phase]} {phase}" for phase in phases)
        print(f"{kind[0]} ({kind[1]}): {counts}")
    endings = Counter(
        f"aborted, as {log.abort_reason}" if log.abort_reason else "committed" for log in logs[:-1]
    )
    for ending, count in endings.most_common():
        print(f"{count} rounds {ending}")
    resets = sum(len(log.args("MemoryReset")) for log in logs)
    print(f"{sum(len(log.named) for log in logs)} lies named, {resets} resets of the memory")
    print(*found, sep="\n", end="\n" * bool(found))
    print(f"{chaos.struck.total()} faults, {len(found)} wrong")
    return found


if __name__ == "__main__":
    faults, seed = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory(prefix="fl-chain-chaos-") as folder:
        sys.exit(bool(run(faults, seed, folder)))
