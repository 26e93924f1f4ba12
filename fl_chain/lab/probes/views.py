"""All that a probing attacker is given: what it knows beforehand, and what each round shows it.

These hold values only, and no reference to an honest site or update. So an attack cannot reach
more than its party would see.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_chain.learning.learner import Learner
from fl_chain.learning.sites import Site
from fl_chain.protocol.encoding import UNIT, Floats
from fl_chain.protocol.measurements import Measurements
from fl_chain.protocol.parameters import ClientId
from fl_chain.protocol.weighing import Filtering

# Values in the layout of an update, in single or double precision.
Vector = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Records:
    """Some examples, as one tensor of inputs and one of targets."""

    inputs: Tensor
    targets: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> "Records":
        return cls(torch.cat([p.inputs for p in parts]), torch.cat([p.targets for p in parts]))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Records":
        return Records(self.inputs[rows], self.targets[rows])


@dataclass(frozen=True)
class StandIn:
    """A site that the attacker makes from its own records, to learn how honest sites behave."""

    site: Site
    records: Records


@dataclass(frozen=True)
class Knowledge:
    """What the attackers know before the first round.

    `sought` are the records whose holders they want to name, among the honest `sites`. `similar`
    are records like those, which no honest site and no stand-in holds. `classes` is 0 where the
    records have none.
    """

    attackers: list[ClientId]
    sites: list[ClientId]
    learner: Learner
    sought: Records
    similar: Records
    stand_ins: list[StandIn]
    classes: int


@dataclass(frozen=True)
class SealedView:
    """What a sealed round shows to hostile clients.

    `change` is the aggregate: the next model less the last, with the server's rate and momentum
    taken off, as any client can do. It is None after an abort. The attackers' own
    `weight_fractions` and the `step` are not published, but are granted here in full, as a client
    may be able to work them out from the next model. `weights_by_size` are those that the rule
    gives where no update stands out, which anyone can work out from the registered sizes.
    """

    cohort: list[ClientId]
    flagged: list[ClientId]
    rejected: list[ClientId]
    filtering: Filtering
    change: Vector | None
    weight_fractions: Floats
    step: float
    weights_by_size: dict[ClientId, float]


@dataclass(frozen=True)
class PublicView:
    """What a public round shows to anyone, and a sealed one to an edge. `measurements` go by
    position in the cohort."""

    sealed: SealedView
    measurements: Measurements
    norms: dict[ClientId, int]
    scores: dict[ClientId, int]
    weight_fractions: dict[ClientId, float]

    def inner_products(self, client: ClientId) -> dict[ClientId, int]:
        """The exact inner product of one client's direction with each in the cohort."""
        cohort, squares = self.sealed.cohort, self.measurements.squared_norms.astype(np.int64)
        position = cohort.index(client)
        distances = self.measurements.squared_distances[position].astype(np.int64)
        products = (squares + squares[position] - distances) // 2
        return dict(zip(cohort, products.tolist(), strict=True))

    def cosines(self, client: ClientId) -> dict[ClientId, float]:
        return {other: value / UNIT**2 for other, value in self.inner_products(client).items()}
