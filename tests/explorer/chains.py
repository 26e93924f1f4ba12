"""Reads the chains of the tests' federations, and alters them as a cheater would."""

import json
from contextlib import contextmanager

import numpy as np

from fl_chain.chain.node import to_hex
from fl_chain.deployment.viewing import KeysAtEdges
from fl_chain.explorer.audit import audit
from fl_chain.explorer.history import History
from fl_chain.explorer.ledger import ChainReader, Ledger, artifact
from fl_chain.explorer.unsealing import Unsealer
from fl_chain.node.transport import MemoryTransport

# Two of the eight point the other way.
UPDATES = np.random.default_rng(0).normal(1, 0.3, (8, 50)) * np.repeat([-1, 1], [2, 6])[:, None]


def is_event(log, *names):
    return log["topics"][0] in [to_hex(artifact("Federation").topic(name)) for name in names]


@contextmanager
def editing(folder):
    """Yields a run folder's transactions, and writes them back."""
    header, *entries = map(json.loads, (folder / "chain.jsonl").read_text().splitlines())
    yield entries
    (folder / "chain.jsonl").write_text("".join(json.dumps(e) + "\n" for e in (header, *entries)))


def delete(entries, number, *names):
    doomed = [
        (entry, log)
        for entry in entries
        for log in entry["logs"]
        if is_event(log, *names) and int(log["topics"][1], 16) == number
    ]
    assert doomed
    for entry, log in doomed:
        entry["logs"].remove(log)


def change_digit(text, place):
    return text[:place] + ("1" if text[place] == "0" else "0") + text[place:][1:]


def live(federation):
    return ["--rpc", federation.node.url, "--contract", federation.address]


def history_of(federation):
    return History(ChainReader(federation.contract).read())


def chain_report(folder):
    """The audit of a folder's chain alone, so that no summary can give a cheater away."""
    return audit(History(Ledger.of_folder(folder)))


def keys_of(federation, caller=None):
    """The viewing keys that a `LocalFederation`'s edges give to an identity: by default, edge 0."""
    address = (caller or federation.edges[0].identity).address
    transport = MemoryTransport(address, lambda edge: federation.edges[edge].handler)
    return KeysAtEdges(federation.contract, transport, "a viewer")


def unsealed(federation, caller=None):
    return Unsealer(keys_of(federation, caller)).unseal(history_of(federation))
