"""What every party does first: open its key, reach the chain, and check the file against it."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from eth_utils.address import to_checksum_address

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.deployed import NoContract
from fl_chain.chain.finality import Confirmations, Finality
from fl_chain.chain.live import DEFAULT_MAX_FEE, LiveNode
from fl_chain.chain.state import Status
from fl_chain.deployment.differences import Difference, describe, differences
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.deployment.finality import choose_finality, warn_of_short_deadlines
from fl_chain.deployment.keys import development_accounts, is_guessable, load_key
from fl_chain.deployment.state_folder import default_folder, locked_state
from fl_chain.errors import ChainError, InputError
from fl_chain.network.http_client import Endpoint, HttpClient, HttpTransport
from fl_chain.network.tls import is_loopback
from fl_chain.node.transport import Transport, fetch_base, fetch_model
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.model import Model, Pin
from fl_chain.protocol.parameters import Address, ClientId, Seating
from fl_chain.sharing.blobs import Blob

logger = logging.getLogger(__name__)

_LOCAL_CHAINS = (1337, 31337)
_RETRY_SECONDS, _COMMAND_SECONDS = 1, 3600


@dataclass
class Reader:
    """Reads a federation's chain, which takes its file and no key. `rpc` replaces the file's RPC
    node."""

    file: FederationFile
    rpc: str | None = None
    max_fee: int = DEFAULT_MAX_FEE

    @cached_property
    def node(self) -> LiveNode:
        patience = min(max(self.file.deadlines.relay / 6, 1), 60)
        return LiveNode(self.rpc or self.file.plan.chain.rpc, patience, self.max_fee)

    @cached_property
    def contract(self) -> FederationContract:
        chain = self.file.plan.chain
        if chain.contract is None:
            raise InputError(f"{self.file.path} names no contract: the owner must deploy it first")
        self.check_chain()
        return FederationContract(self.node, chain.contract)

    def check_chain(self) -> None:
        if (wanted := self.file.plan.chain.id) not in (None, self.node.chain_id):
            raise InputError(
                f"chain.id is {wanted} in the file but {self.node.chain_id} at the node"
            )

    def differences(self) -> list[Difference]:
        """Every way in which the file differs from the chain."""
        found, contract = differences(self.file, self.contract), self.contract
        if contract.successor() and not contract.status().phase.running:
            found.append(Difference("chain.contract", "its contracts have been replaced for good"))
        return found


@dataclass(kw_only=True)
class Party(Reader):
    """A `Reader` with a key: the owner, an edge or a client."""

    key: Path
    passphrase_file: Path | None = None
    _model_bytes: int = 0
    _endpoints: dict[Address, Endpoint] = field(default_factory=dict)
    _stamp: tuple[int, int] | None = None
    _finalities: dict[Confirmations | None, Finality] = field(default_factory=dict)

    @cached_property
    def identity(self) -> Identity:
        return load_key(self.key, self.passphrase_file)

    @property
    def account(self) -> str:
        return to_checksum_address(self.identity.address)

    @property
    def is_on_local_chain(self) -> bool:
        """Whether the chain is a development one on this machine."""
        local = is_loopback(urlsplit(self.node.url).hostname or "")
        return local and self.node.chain_id in _LOCAL_CHAINS

    @property
    def finality(self) -> Finality:
        """When this party takes a block to be final. It follows a replaced file."""
        if (written := self.file.confirmations) not in self._finalities:
            chosen = choose_finality(self.file, self.node, local=self.is_on_local_chain)
            logger.info("a block counts as final %s", chosen)
            self._finalities[written] = chosen
        return self._finalities[written]

    def check_finality(self) -> None:
        """Refuses a file that leaves unknown when blocks are final, and warns of deadlines that are
        too short to wait for that."""
        warn_of_short_deadlines(self.file, self.node, self.finality)

    def check_tallies(self) -> None:
        """Refuses a file that asks for tallies where the contracts have none."""
        if self.file.topics and self.contract.tallies is None:
            raise InputError(
                "these contracts have no tallies, which validation, stop.* and [columns] need: "
                "give that setting to `fl-chain owner upgrade --set`"
            )

    def client_id(self) -> ClientId:
        for id_, entry in self.contract.registry.membership().clients.items():
            if entry.account == self.identity.address:
                return id_
        raise InputError(f"{self.key} is {self.account}, which is not enrolled as a client")

    def refuse_public_keys(self) -> None:
        """Refuses a well-known key of any member, or a guessable one of its own, unless the chain
        is a local development one."""
        if self.is_on_local_chain:
            return
        public = {self.identity.address, *self.file.names} & development_accounts()
        if is_guessable(self.identity):
            public.add(self.identity.address)
        for account in sorted(public):
            raise InputError(
                f"anyone can know the key of {to_checksum_address(account)}, so it is refused on "
                f"chain {self.node.chain_id}: `fl-chain keygen` makes a secret one"
            )

    def join(self) -> Status:
        """Unlocks the key, checks the file against the chain, and returns the status.

        It waits out an outage: a party that is restarted may come up before its RPC node does.
        """
        _ = self.identity
        while True:
            try:
                status = self.contract.status()
                self.refuse_public_keys()
                if found := self.differences():
                    raise InputError(
                        f"{self.file.path} differs from the chain, so get the current one: "
                        + describe(found)
                    )
                self.check_tallies()
                self.check_finality()
                if len(self.contract.lineage) > 1 and not self.is_final(status):
                    raise ChainError("waiting until the move to the new contracts is final")
                return status
            except NoContract:
                raise
            except ChainError as outage:
                logger.warning("%s", outage)
                time.sleep(_RETRY_SECONDS)

    def is_final(self, status: Status) -> bool:
        """Whether the contracts' deployment is."""
        return self.contract.confirmed(status, self.finality) is not None

    def follow_upgrade(self) -> bool:
        """Turns to new contracts if a replaced file names some, and says so. It must then join."""
        if self.file.plan.chain.contract == self.contract.address:
            return False
        logger.info("%s names other contracts now, so this party moves to those", self.file.path)
        del self.contract
        return True

    def reread(self) -> None:
        """Takes up a file that its operator has replaced, so that no restart is needed."""
        try:
            found = self.file.path.stat()
            if (stamp := (found.st_mtime_ns, found.st_size)) != self._stamp:
                self._stamp, self.file = stamp, FederationFile.load(self.file.path)
        except (InputError, OSError) as error:
            logger.warning("keeping the federation's file as it was: %s", error)
        # Edges that have left stay known: they may still be finishing a round.
        self._endpoints.update(self.file.endpoints)

    @contextmanager
    def transport(
        self, spool: Path, seconds: Callable[[Seating], float]
    ) -> Iterator[HttpTransport]:
        """Yields a transport to the edges. Downloads gather in `spool`, which is emptied first, and
        `seconds` gives a request's time limit."""

        def model_bytes() -> int:
            self._model_bytes = self._model_bytes or self.contract.model_bytes()
            return self._model_bytes

        self._endpoints.update(self.file.endpoints)
        with closing(HttpClient()) as http_client:
            link = HttpTransport(
                http_client, self.identity, self._endpoints, model_bytes, seconds, spool
            )
            link.clear_spool()
            yield link

    @contextmanager
    def command_transport(self, seconds: float) -> Iterator[HttpTransport]:
        """Yields a transport for one command, which has no state folder to download into."""
        with (
            tempfile.TemporaryDirectory() as spool,
            self.transport(Path(spool), lambda _: seconds) as link,
        ):
            yield link

    @contextmanager
    def edge_transport(self, status: Status) -> Iterator[Transport]:
        """Yields a transport for one command's calls to the file's edges, which need not be in a
        round's seating yet."""
        with self.command_transport(_COMMAND_SECONDS) as link:
            yield link.among(replace(status.seating, edges=tuple(self.file.edges)))

    def download_model(self) -> Model:
        with self.edge_transport(status := self.contract.status()) as link:
            return fetch_model(link, range(len(self.file.edges)), status.model_hash)

    def download_base(self, pin: Pin) -> Blob:
        with self.edge_transport(self.contract.status()) as link:
            return fetch_base(link, range(len(self.file.edges)), pin)

    def state(self, role: str, folder: Path | None) -> AbstractContextManager[Path]:
        """Locks the party's state folder, which by default lies beside its key."""
        return locked_state(
            folder or default_folder(self.key, role, self.contract), role, self.contract
        )

    def poll_seconds(self, status: Status) -> float:
        return min(max(status.seating.deadlines.relay / 40, 0.05), 2)
