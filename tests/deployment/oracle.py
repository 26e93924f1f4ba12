"""Replays a cluster's chain in plaintext, and lists whatever is wrong with it."""

from contextlib import contextmanager

import numpy as np
import torch

from fl_chain.chain.state import Phase
from fl_chain.deployment.training import client_workload
from fl_chain.lab import twin
from fl_chain.lab.defence import Context
from fl_chain.learning.sites import local_update
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.model import Model
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.server_step import Trajectory


@contextmanager
def one_thread():
    """As the parties train."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def wrongs(cluster, liars=lambda number: ()):
    """`liars` gives the edges that may be named in a round."""
    with one_thread():
        return list(_wrongs(cluster, liars))


def _wrongs(cluster, liars):
    file, contract = cluster.file, cluster.contract
    names = {identity.address: name for name, identity in cluster.identities.items()}
    model = Model(cluster.path.with_suffix(".first.safetensors").read_bytes())
    sites, commits, trajectory = {}, 0, Trajectory(model, file.server_step)
    memory, last = Memory(), 1
    for number in range(1, contract.status().round + 1):
        past = contract.past(number)
        log, seating = contract.log(past), past.seating
        for edge in log.named:
            if (name := names[seating.edges[edge].account]) not in liars(number):
                yield f"round {number} named the honest {name}"
        if log.rejected:
            yield f"round {number} rejected an honest client"
        if past.phase == Phase.ABORTED and not log.abort_reason:
            yield f"round {number} was aborted without a reason"
        if past.phase != Phase.COMMITTED:
            continue
        updates = []
        for seat in past.cohort:
            name, id_ = names[seating.clients[seat]], seating.ids[seat]
            if name not in sites:
                settings = file.settings([{"data.source": cluster.folder / f"{name}.npz"}])
                sites[name] = client_workload(settings, file.plan.declared_schema, id_, True).sites[
                    0
                ]
            updates.append(local_update(sites[name], model, file.settings().seed, id_, commits))
        ids, sizes = zip(*((seating.ids[s], seating.sizes[s]) for s in past.cohort), strict=True)
        if any(contract.log(contract.past(n), "MemoryReset").events for n in range(last, number)):
            memory = Memory()
        notes, last = memory.notes_on(ids), number
        context = Context(
            seating.thresholds.hostile, sizes=sizes, notes=notes, course=trajectory.course
        )
        aggregate = twin.aggregate(RULES["spectral"], np.array(updates), context)
        trajectory, memory = trajectory.after(aggregate.update), memory.after(ids, aggregate.notes)
        model, commits = trajectory.model, trajectory.commits
        if model.hash != log.args("ModelCommitted")[0]["modelHash"]:
            yield f"round {number} committed another model than its cohort's updates give"
            return
