"""The two ways to tally a model's scores: through the protocol, and in plaintext."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from fl_chain.chain.state import Status
from fl_chain.chain.tallies import TalliesContract
from fl_chain.node.edge import Edge
from fl_chain.node.tally_client import TallyClient
from fl_chain.node.tally_edge import TallyEdge
from fl_chain.node.transport import TallyTransport
from fl_chain.protocol.parameters import ClientId, Thresholds
from fl_chain.simulation.federation import LocalFederation
from fl_chain.simulation.turns import Turns
from fl_chain.tallies.form import Answer, Form, Totals, fewest_sites, pooled_among
from fl_chain.tallies.topics import Topics
from fl_chain.tallies.validation import FORM, Validation, conclude

# Each invited site's answer, or None where it declines. A site that is left out is absent.
Answers = Mapping[ClientId, Answer | None]
# Tallies the answers on the last committed model. None if too few sites answered.
TallyScores = Callable[[Answers], Validation | None]


class LocalTallies:
    """Plays the tallies of a `LocalFederation` that was given some topics."""

    def __init__(self, federation: LocalFederation) -> None:
        contract = federation.contract.tallies
        assert contract is not None
        self._federation = federation
        self.contract: TalliesContract = contract
        self.clients = [
            TallyClient(own.identity, contract, TallyTransport(own.transport, own.contract.address))
            for own in federation.clients
        ]
        self._turns = Turns(contract, lambda: self.edges, federation.confirmations)
        for edge in self.edges:
            edge.announce_keys(edge.state.status)

    @property
    def edges(self) -> list[TallyEdge]:
        return list(map(_tallies_of, self._federation.edges))

    def scores(self, answers: Answers) -> Validation | None:
        self.contract.ask_for_scores(self._federation.owner)
        status = self.play(FORM, answers)
        return self.contract.validations(status, status.opened_block).get(status.commits)

    def play(self, form: Form, answers: Answers) -> Status:
        """Has the sites answer the tally that has just begun, and plays it to its end."""
        status = self.contract.status()
        for id_ in filter(answers.__contains__, status.seating.ids):
            self.clients[id_].submit(form, partial(answers.get, id_), status)
            self.clients[id_].upload = None  # thousands of last uploads would add up
        while status.phase.running:
            status = self._turns.play_phase(status)
        for edge in self.edges:
            edge.prune()
        return status


class PlaintextTallies:
    """Sums the answers themselves, and decides as edges do. `panel` is an earlier run's, if any."""

    def __init__(
        self, thresholds: Thresholds, topics: Topics, panel: Sequence[ClientId] = ()
    ) -> None:
        self._thresholds, self._topics, self.panel = thresholds, topics, list(panel)

    def scores(self, answers: Answers) -> Validation | None:
        given = {id_: answer for id_, answer in answers.items() if answer}
        if len(given) < fewest_sites(self._thresholds):
            return None
        is_first, self.panel = not self.panel, self.panel or list(given)
        pooled = [given[id_] for id_ in pooled_among(given, self.panel, self._thresholds)]
        totals = Totals.plain(FORM, list(given.values()), pooled)
        return conclude(totals, self._thresholds.hostile, is_first, self._topics.own_score)


def _tallies_of(edge: Edge) -> TallyEdge:
    assert edge.tallies is not None
    return edge.tallies
