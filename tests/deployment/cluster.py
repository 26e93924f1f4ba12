"""A deployed federation on this machine: every party is a process that runs the real command."""

import json
import multiprocessing
import os
import socket
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import tomlkit
from eth_account import Account

from fl_chain.chain.anvil import run_anvil
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.development import fund
from fl_chain.chain.node import Node
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.deployment.keys import PASSPHRASE_VARIABLE
from fl_chain.deployment.members import card_of
from fl_chain.protocol.identity import Identity
from tests.deployment.lines import Switchboard

# Forked from a process that has done the imports, a party starts in a fraction of a second.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.deployment.preloaded"])


def command(arguments, folder, output, lying=False):
    from fl_chain.cli import main
    from fl_chain.deployment import edge_service
    from tests.promises.hostile import LyingEdge, turn

    for descriptor in (1, 2):  # a pipe, which a limit on the size of files does not touch
        os.dup2(output.fileno(), descriptor)
    os.chdir(folder)
    os.environ[PASSPHRASE_VARIABLE] = "test"
    if lying:
        honest = edge_service.Edge
        edge_service.Edge = lambda *arguments: turn(honest(*arguments), LyingEdge)
    sys.argv = ["fl-chain", *map(str, arguments)]
    main()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def write_key(path, identity):
    keystore = Account.encrypt(identity.signing_secret, "test", kdf="pbkdf2", iterations=1)
    path.touch(0o600)
    path.write_text(json.dumps(keystore))


class Programs:
    """Runs `fl-chain` commands as named processes in one folder, and kills those left at the end.
    To wait for the chain, it needs a `contract`."""

    wired = False

    is_reproducible = True

    def __init__(self, folder):
        self.folder, self.path = Path(folder), Path(folder, "federation.toml")
        self.ports, self.processes, self.logs = {}, {}, {}
        self._stack = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for name in list(self.processes):
            self.kill(name)
        self._stack.close()
        for name, lines in self.logs.items() if kind else ():
            print(f"--- {name}", *lines[-15:], sep="\n")

    def reserve_url(self, name):
        # Bound but not listening, so that the edge can take the port and no line can.
        held = self._stack.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        self.ports[name] = held.getsockname()[1]
        return f"https://127.0.0.1:{self.ports[name]}"

    def start(self, name, *options, lying=False):
        path = f"{name}.toml" if self.wired else self.path
        role = ["edge"] if name.startswith("edge") else ["client", "--data", f"{name}.npz"]
        role += ["--reproducible"] * (name.startswith("client") and self.is_reproducible)
        self.spawn(name, [*role, path, "--key", f"{name}.json", *options], lying)

    def kill(self, name):
        process, reader = self.processes.pop(name)
        process.kill()
        process.join()
        reader.join()

    def pid(self, name):
        return self.processes[name][0].pid

    def finish(self, name, seconds=120):
        """Waits for a process to end by itself, and gives its exit status."""
        process, _ = self.processes[name]
        process.join(seconds)
        status = process.exitcode
        self.kill(name)
        return status

    def run(self, *arguments, fails=False):
        self.logs.pop("command", None)
        self.spawn("command", arguments)
        status, output = self.finish("command"), "\n".join(self.logs["command"])
        assert status == fails, output
        return output

    def owner(self, action, *arguments, fails=False):
        return self.run("owner", action, self.path, *arguments, "--key", "owner.json", fails=fails)

    def wait(self, condition, seconds=90):
        """Gives the first status that meets the condition."""
        deadline = time.monotonic() + seconds
        while not condition(status := self.contract.status()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"still in round {status.round}, {status.phase.name}")
            time.sleep(0.04)
        return status

    def await_log(self, name, text, since=0):
        self.wait(lambda _: any(text in line for line in self.logs[name][since:]))

    def state(self, name):
        return next((self.folder / f"{name}.state").iterdir())

    def spawn(self, name, arguments, lying=False):
        reading, writing = PROCESSES.Pipe(duplex=False)
        process = PROCESSES.Process(
            target=command, args=(arguments, self.folder, writing, lying), daemon=True
        )
        process.start()
        writing.close()
        lines = self.logs.setdefault(name, [])

        def read():
            with reading, open(reading.fileno(), errors="replace", closefd=False) as stream:
                for line in stream:
                    lines.append(line.rstrip())

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        self.processes[name] = process, reader


class Cluster(Programs):
    """With `wired`, each party reaches the chain and each edge through a line of its own."""

    def __init__(self, folder, features=4, wired=False, anvil_options=(), **settings):
        super().__init__(folder)
        self.features, self.wired, self.identities = features, wired, {}
        self.anvil = self._stack.enter_context(run_anvil(*anvil_options))
        self.node = Node(self.anvil.url)
        self.is_reproducible = "--chain-id" not in anvil_options
        self.board = Switchboard()
        self._stack.callback(self.board.close)
        self.edges = [f"edge{n}" for n in range(5)]
        self.clients = [f"client{n}" for n in range(6)]
        self.add_party("owner")
        cards = [self.add_party(name) for name in self.edges + self.clients]
        table = {
            "rounds": 10**6,
            "deadlines": {"upload": 600, "relay": 4, "resolve": 600},
            **settings,
            "chain": {"rpc": self.anvil.url},
            "schema": {"classes": ["0", "1"], "shape": [features]},
            **{role: [e for c in cards for e in c.get(role, [])] for role in ("edge", "client")},
        }
        self.path.write_text("# Our consortium\n" + tomlkit.dumps(table))

    def add_party(self, name):
        """Writes its key, its card and its data."""
        self.identities[name] = identity = Identity()
        write_key(self.folder / f"{name}.json", identity)
        url = None
        if name.startswith("client"):
            rng = np.random.default_rng(int(name[6]))
            labels = np.arange(64) % 2
            inputs = rng.normal(size=(64, self.features)) + labels[:, None]
            np.savez(self.folder / f"{name}.npz", x=inputs / self.features**0.5, y=labels)
        else:
            fund(self.node, identity.address)
        if name.startswith("edge"):
            url = self.reserve_url(name)
        card = card_of(identity, name, url, auditor=name.startswith("auditor"))
        (self.folder / f"{name}.card.toml").write_text(tomlkit.dumps(card))
        return card

    def deploy(self):
        self.run("deploy", self.path, "--key", "owner.json")
        self.contract = FederationContract(self.node, self.file.plan.chain.contract)
        for name in self.edges + self.clients if self.wired else ():
            table = tomlkit.parse(self.path.read_text())
            line = self.board.add((name, "chain"), int(self.anvil.url.rpartition(":")[2]))
            table["chain"]["rpc"] = f"http://127.0.0.1:{line.port}"
            for edge in table["edge"]:
                if edge["name"] != name:
                    line = self.board.add((name, edge["name"]), self.ports[edge["name"]])
                    edge["url"] = f"https://127.0.0.1:{line.port}"
            (self.folder / f"{name}.toml").write_text(tomlkit.dumps(table))
        return self

    def start_all(self):
        for name in self.edges + self.clients:
            self.start(name)
        for name in self.edges:
            self.await_log(name, "listens on")
        self.owner("publish")
        return self

    @property
    def file(self):
        return FederationFile.load(self.path)
