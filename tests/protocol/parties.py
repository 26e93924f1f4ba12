"""Keys and a roster for the protocol's pure steps, which need no chain."""

import numpy as np

from fl_chain.protocol.boxes import SealingKey
from fl_chain.protocol.encoding import DEFAULT_MAX_NORM, ONE
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import PUBLIC, Deadlines, Seating, Thresholds
from fl_chain.protocol.seeds import Seeds
from fl_chain.protocol.upload import Invitation, deal
from fl_chain.sharing.field import embed


class Parties:
    """`keys` are the edges' sealing keys for the round."""

    def __init__(self, clients=4, edges=5, t=1, e=None, kind=PUBLIC):
        self.thresholds = Thresholds.of(clients, edges, t, e)
        self.clients = [Identity() for _ in range(clients)]
        self.edges = [Identity() for _ in range(edges)]
        self.keys = [SealingKey() for _ in range(edges)]
        self.seating = Seating(
            chain_id=7,
            contract=b"\x0c" * 20,
            thresholds=self.thresholds,
            deadlines=Deadlines(),
            max_norm=DEFAULT_MAX_NORM,
            edges=tuple(edge.edge_keys for edge in self.edges),
            clients=tuple(client.address for client in self.clients),
            ids=tuple(range(clients)),
            sizes=(1,) * clients,
            kind=kind,
        )
        self.invitation = Invitation(self.seating, 3, b"\x01" * 32, 1000)

    def draw(self, client):
        return Seeds.draw(self.seating.context(3, client), self.seating.coalitions)

    def deal(self, client=0, direction=(1, -2, 3), seeds=None, invitation=None, **changes):
        keys = [key.public for key in self.keys]
        return deal(
            invitation or self.invitation,
            client,
            self.clients[client],
            direction=embed(np.array(direction)),
            seeds=seeds or self.draw(client),
            **{"norm": ONE, "timestamp": 1000, "sealing_keys": keys} | changes,
        )
