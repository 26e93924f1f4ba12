"""Tells owners and clients beforehand what weights the registered sizes will give."""

from collections.abc import Iterator

import numpy as np

from fl_chain.deployment.federation_file import FederationFile
from fl_chain.protocol.encoding import ONE, UNIT
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.parameters import Address, ClientId, Seat
from fl_chain.protocol.rules import RULES
from fl_chain.protocol.weighing import Terms, Weights, weigh
from fl_chain.sharing.proof import VALIDITY_VALUES

_RULES_BY_SIZE = ("spectral", "mean")


def weights_by_size(file: FederationFile) -> dict[Address, str]:
    """Says what each client gets in a round where all take part, with updates of one length. It is
    empty where the sizes are equal, the rule does not go by them, or clients are drawn."""
    settings, clients = file.settings(), file.plan.client
    sizes, counts = [client.size for client in clients], settings.thresholds
    if len(set(sizes)) == 1 or settings.rule not in _RULES_BY_SIZE or counts.clients < len(sizes):
        return {}
    weights, said = _weigh(str(settings.rule), sizes, counts.hostile), {}
    for seat, (client, fraction) in enumerate(zip(clients, weights.fractions, strict=True)):
        why = ", as the crowd floor caps it" * (seat in weights.capped)
        part = client.size / sum(sizes)
        said[client.account] = f"{part:.1%} of the total size and {fraction:.1%} of the weight{why}"
    return said


def describe_sizes(file: FederationFile) -> Iterator[str]:
    """Lines for the owner, on what the sizes in its file mean."""
    clients, settings = file.plan.client, file.settings()
    if said := weights_by_size(file):
        yield "if all clients take part, with updates of one length:"
        yield from (f"  {client.name} has {said[client.account]}" for client in clients)
    elif settings.rule in _RULES_BY_SIZE and len({client.size for client in clients}) == 1:
        yield "all clients count alike: where their data differs in size, set each one's `size`"


def _weigh(rule: str, sizes: list[int], hostile: int) -> Weights:
    """Runs the rule on directions at right angles to one another, of which none stands out."""
    count = len(sizes)
    measurements = Measurements(
        np.full(count, UNIT**2, np.uint64),
        np.zeros((count, VALIDITY_VALUES), np.uint64),
        np.uint64(2 * UNIT**2) * ~np.eye(count, dtype=np.bool_),
    )
    seats = list(map(Seat, range(count)))
    terms = Terms(hostile, list(map(ClientId, seats)), sizes)
    weights = weigh(RULES[rule], terms, dict.fromkeys(seats, ONE), seats, measurements).weights
    assert weights, "nobody is flagged, so the floor can be met"
    return weights
