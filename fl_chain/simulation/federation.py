"""A federation in one process: real shares and a real contract, on a development chain."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import numpy as np
from eth_utils.address import to_checksum_address
from numpy.typing import NDArray

from fl_chain.chain import development
from fl_chain.chain.abi import SHIPPED
from fl_chain.chain.anvil import KEPT_STATES, run_anvil
from fl_chain.chain.contract import FederationContract
from fl_chain.chain.node import Node
from fl_chain.chain.roster import Enrolment, Membership
from fl_chain.chain.round_log import RoundLog, UnsealedLog
from fl_chain.chain.state import Phase, Status
from fl_chain.errors import InputError, Refusal, RoundFailed, UnusableUpdate
from fl_chain.node.client import Client
from fl_chain.node.consent import AnyTerms
from fl_chain.node.edge import Edge
from fl_chain.node.transport import MemoryTransport
from fl_chain.protocol.draw import draw
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.memory import Memory
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import (
    Address,
    ClientId,
    Deadlines,
    Distances,
    Thresholds,
    invited_of,
)
from fl_chain.protocol.rules import DEFAULT_RULE
from fl_chain.protocol.server_step import PLAIN, ServerStep
from fl_chain.protocol.verdict import Notes
from fl_chain.simulation.arguments import as_sizes, as_vectors, private_rule
from fl_chain.simulation.result import RoundResult, RoundTrace, summarise
from fl_chain.simulation.sealed_secrets import SealedSecrets
from fl_chain.simulation.turns import Turns
from fl_chain.tallies.topics import Topics

if TYPE_CHECKING:
    from web3 import Web3

# The parties take turns on one machine, so a round needs far more time than it would across many.
# Nobody waits this long: when all are idle, the chain's clock skips ahead.
_DEADLINES = Deadlines(upload=6 * 3600, relay=3600, resolve=6 * 3600)
_FOR_GOOD = 2**40  # in seconds
_NO_UPDATE = UnusableUpdate("it had no update")


@dataclass(frozen=True)
class Parties:
    """The secret keys of everyone in a simulated federation. `clients` go by id."""

    owner: Identity
    edges: list[Identity]
    clients: list[Identity]


@dataclass(frozen=True)
class Restored:
    """A federation that is on the chain already."""

    contract: Address
    parties: Parties


class LocalFederation:
    """Private, filtered rounds on vectors of your own. docs/python.md describes the arguments.

    `aggregate` plays a whole round; `begin`, `step` and `finish` play one a phase at a time.
    """

    def __init__(
        self,
        clients: int = 20,
        edges: int = 5,
        rule: str = DEFAULT_RULE,
        *,
        distances: Distances = "public",
        invited: int | None = None,
        colluding_edges: int = 1,
        faulty_edges: int | None = None,
        hostile_clients: int | None = None,
        sizes: Sequence[int] | None = None,
        confirmations: int = 0,
        rpc: str | None = None,
        artifacts: str | Path = SHIPPED,
        restored: Restored | None = None,
        secrets: Path | None = None,
        server_step: ServerStep = PLAIN,
        topics: Topics | None = None,
    ) -> None:
        self.thresholds = Thresholds.of(
            invited_of(clients, invited), edges, colluding_edges, faulty_edges, hostile_clients
        )
        if confirmations not in range(KEPT_STATES):
            raise InputError(
                f"confirmations must be from 0 to {KEPT_STATES - 1}, not {confirmations}"
            )
        if distances not in get_args(Distances):
            raise InputError(f"distances must be public or sealed, not {distances!r}")
        self._sealed = distances == "sealed"
        self._secrets = SealedSecrets(secrets) if self._sealed and secrets else None
        # The last round whose notes have been read from the chain, and the memory after it.
        self._remembered = (0, Memory())
        self.confirmations, self._consent = confirmations, AnyTerms(server_step, topics or Topics())
        self.sizes = as_sizes(sizes, clients)
        self._artifacts = Path(artifacts)
        self._rule = private_rule(rule, self._artifacts)
        with ExitStack() as stack:
            self.anvil = None if rpc else stack.enter_context(run_anvil())
            self.node = Node(self.anvil.url if self.anvil else str(rpc))
            stack.callback(self.node.close)
            if restored:
                self._join(restored.parties, FederationContract(self.node, restored.contract))
            else:
                self._deploy()
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the embedded chain."""
        self._resources.close()

    @property
    def address(self) -> str:
        """The address of the federation's contract, with its checksum."""
        return to_checksum_address(self.contract.address)

    @cached_property
    def web3(self) -> "Web3":
        """A web3.py connection to the federation's chain, for queries of your own."""
        from web3 import Web3  # slow to import

        return Web3(Web3.HTTPProvider(self.node.url))

    def aggregate(self, updates: Sequence[Any]) -> RoundResult:
        """Plays one round. Takes a 1-D array or tensor for each client, or None for an absent
        one."""
        self.begin(updates)
        return self.finish()

    def begin(self, updates: Sequence[Any]) -> None:
        """Opens a round, in which every client uploads its update."""
        vectors, dimension = as_vectors(updates, len(self.clients))
        if (status := self.contract.status()).phase.running:
            raise RoundFailed(f"round {status.round} is not over: call finish() first")
        if self._dimension not in (0, dimension):
            self._deploy()  # a contract serves one model
        if self._dimension == 0:
            self.publish(Model.of({"sum": np.zeros(dimension, np.float32)}))
        status, sent = self.contract.status(), dict[ClientId, NDArray[Any] | UnusableUpdate]()
        for client in self.invited(status):
            if (vector := vectors[client]) is not None:
                self.clients[client].fetch_model(status)
                sent[client] = vector
        self.submit(sent)

    def invited(self, status: Status) -> list[ClientId]:
        """The clients invited to the round after `status`, in the order of their seats."""
        counts = len(self.clients), self.thresholds.clients
        return list(map(ClientId, draw(*counts, status.model_hash, status.round + 1)))

    def register(self, sizes: list[int]) -> None:
        """Has the owner amend the clients' sizes, if they differ from those on the chain."""
        roster, self.sizes = self.contract.registry, as_sizes(sizes, len(self.clients))
        membership = roster.membership()
        clients = {id_: replace(own, size=sizes[id_]) for id_, own in membership.clients.items()}
        if clients != membership.clients:
            roster.amend(self.owner, replace(membership, clients=clients))

    def notes_on(self, clients: Sequence[ClientId]) -> Notes:
        """What the rule remembers of these clients: by the contract's events, or by the edges."""
        if not self.contract.kind.sealed:
            read, memory = self._remembered
            for number in range(read + 1, self.contract.status().round + 1):
                past = self.contract.past(number)
                log = self.contract.log(past, "RoundSealed", "ClientRejected", "NotesWritten")
                memory = log.memory_after(past.seating, memory)
                if not past.phase.running:
                    self._remembered = number, memory
            return memory.notes_on(clients)
        commitment = self.contract.sealed_status(self.contract.status()).memory_hash
        held = (edge.state.memories.find(commitment) for edge in self.edges)
        return next(filter(None, held), Memory()).notes_on(clients)

    def publish(self, model: Model, *earlier: Model | None) -> None:
        """Has the owner commit the first model, if none is committed, and hands it to the edges.
        Those of a resumed run also get the `earlier` ones that they need."""
        if not any(self.contract.status().model_hash):
            self.contract.publish_model(self.owner, model)
        self._dimension = model.dimension
        for edge in self.edges:
            for held in filter(None, (*earlier, model)):
                edge.state.store_model(held)

    def submit(self, updates: Mapping[ClientId, NDArray[Any] | UnusableUpdate]) -> None:
        """Opens a round, and uploads each client's update of the model that it has fetched. A
        client with no usable update is absent."""
        self._trace = RoundTrace(len(self.node.sent))
        with self._timed("uploading"):
            leaving = set(self.contract.status().seating.ids)
            self.contract.open_round(self.owner)
            status = self.contract.status()
            for id_ in leaving - set(status.seating.ids):
                self.clients[id_].upload = None  # thousands of last uploads would add up
            for edge in self.edges:
                edge.prune()
            for id_ in status.seating.ids:
                client, update = self.clients[id_], updates.get(id_, _NO_UPDATE)
                if isinstance(update, UnusableUpdate):
                    self._trace.absence_reasons[id_] = str(update)
                    continue
                try:
                    size = client.submit(update, status).size
                    self._trace.upload_bytes = max(self._trace.upload_bytes, size)
                except (UnusableUpdate, Refusal) as reason:
                    self._trace.absence_reasons[id_] = str(reason)

    def step(self) -> Phase:
        """Lets the edges work until the round's phase changes, and returns the new one."""
        status = self.contract.status()
        if not status.phase.running:
            return status.phase
        with self._timed(status.phase.name.lower()):
            return self._turns.play_phase(status).phase

    def finish(self) -> RoundResult:
        """Plays the round to its end. Raises `RoundFailed` if it commits no model."""
        while self.step().running:
            pass
        status = self.contract.status()
        if status.phase == Phase.IDLE:
            raise RoundFailed("no round has begun: call begin(updates) first")
        openings = [edge.state.opening for edge in self.edges if edge.state.opening]
        return summarise(self.contract, status, self._log(status), openings, self._trace)

    def _log(self, status: Status) -> RoundLog:
        """A finished round's events. For a sealed one, with all that its edges have seen."""
        log, judged = self.contract.log(status), (edge.sealed_judge.last for edge in self.edges)
        for verdict in (judgement.verdict for judgement in judged if judgement):
            if verdict.key.seal == status.seal and verdict.ballot.hash == log.ballot_hash:
                if self._secrets:
                    self._secrets.keep(verdict)
                return UnsealedLog(log, verdict)
        return log

    def _deploy(self) -> None:
        owner = Identity()
        edges = [Identity() for _ in range(self.thresholds.edges)]
        clients = [Identity() for _ in self.sizes]
        development.fund(self.node, owner.address)
        enrolled = {
            ClientId(id_): Enrolment(client.address, self.sizes[id_])
            for id_, client in enumerate(clients)
        }
        membership = Membership(self.thresholds, _DEADLINES, [e.edge_keys for e in edges], enrolled)
        contract = FederationContract.deploy(
            self.node,
            owner,
            membership,
            rule=self._rule,
            artifacts=self._artifacts,
            viewing_seconds=_FOR_GOOD if self._sealed else None,
        )
        if self._consent.topics():
            contract.deploy_tallies(owner)
        self._join(Parties(owner, edges, clients), contract)

    def _join(self, parties: Parties, contract: FederationContract) -> None:
        self.parties, self.owner, self.contract = parties, parties.owner, contract
        edges, clients = parties.edges, parties.clients
        for payer in edges:
            development.fund(self.node, payer.address)
        self.edges: list[Edge] = [
            Edge(key, contract, self._link(key), None, self.confirmations, consent=self._consent)
            for key in edges
        ]
        if contract.kind.sealed:
            _ = contract.private_judge  # refuses a rule that cannot run at the edges
        for edge in self.edges:
            edge.announce_keys(edge.state.status)
            if self._secrets:
                self._secrets.restore(edge.state)
        self.clients = [Client(key, self.contract, self._link(key)) for key in clients]
        self._turns = Turns(contract, lambda: self.edges, self.confirmations)
        self._dimension, self._remembered = 0, (0, Memory())
        self._trace = RoundTrace(len(self.node.sent))

    def _link(self, party: Identity) -> MemoryTransport:
        return MemoryTransport(party.address, lambda edge: self.edges[edge].handler)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        spent = time.perf_counter() - start
        self._trace.seconds[phase] = self._trace.seconds.get(phase, 0) + spent
