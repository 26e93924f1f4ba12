"""Moves a federation on in smaller steps than its own."""

from dataclasses import replace

from fl_chain.node.edge import Edge
from fl_chain.node.storage import MemoryStore


def step_to(federation, phase):
    while federation.step() < phase:
        pass


def settle(edges):
    """Lets these edges work until none has anything left to do, even by standing in."""
    idle = 0
    while idle < 4:
        idle = 0 if sum(edge.step() for edge in edges) else idle + 1


def restart(federation, k, *lost, storage=None, consent=None):
    """Starts an edge anew, with the stores named in `lost` emptied."""
    old = federation.edges[k]
    storage = replace(storage or old.state.storage, **{name: MemoryStore() for name in lost})
    federation.edges[k] = Edge(old.identity, old.contract, old.transport, storage, consent=consent)
    return federation.edges[k]
