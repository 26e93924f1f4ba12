"""What every party does first: open its key, reach the chain, and check the file against it."""

import json
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from eth_utils.address import to_checksum_address
from filelock import FileLock, Timeout

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.deployed import NoContract
from fl_chain.chain.live import DEFAULT_MAX_FEE, LiveNode
from fl_chain.chain.state import Status
from fl_chain.deployment.federation_file import Difference, FederationFile, describe
from fl_chain.deployment.keys import development_accounts, is_guessable, load_key
from fl_chain.errors import ChainError, InputError
from fl_chain.files import write_durably
from fl_chain.network.http_client import Endpoint, HttpClient, HttpTransport
from fl_chain.network.tls import is_loopback
from fl_chain.node.transport import Transport, fetch_model
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.model import Model
from fl_chain.protocol.parameters import Address, ClientId, Seating
from fl_chain.protocol.rules import RULES

logger = logging.getLogger(__name__)

_LOCAL_CHAINS = (1337, 31337)
_STATE_FORMAT = 1
_RETRY_SECONDS, _COMMAND_SECONDS = 1, 3600


@dataclass
class Reader:
    """Anyone with the federation's file. `rpc` is a node of its own, in place of the file's."""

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
        roster, rule = self.contract.registry, self.file.settings().rule
        found = self.file.differences(roster.membership())
        if rule in RULES and (on_chain := roster.rule().name()) != rule:
            found.append(Difference.of("rule", rule, on_chain))
        return found


@dataclass(kw_only=True)
class Party(Reader):
    key: Path
    passphrase_file: Path | None = None
    _model_bytes: int = 0
    _endpoints: dict[Address, Endpoint] = field(default_factory=dict)
    _stamp: tuple[int, int] | None = None

    @cached_property
    def identity(self) -> Identity:
        return load_key(self.key, self.passphrase_file)

    @property
    def account(self) -> str:
        return to_checksum_address(self.identity.address)

    def client_id(self) -> ClientId:
        for id_, entry in self.contract.registry.membership().clients.items():
            if entry.account == self.identity.address:
                return id_
        raise InputError(f"{self.key} is {self.account}, which is not enrolled as a client")

    def on_local_chain(self) -> bool:
        """Whether the chain is one for development, on this machine."""
        local = is_loopback(urlsplit(self.node.url).hostname or "")
        return local and self.node.chain_id in _LOCAL_CHAINS

    def refuse_public_keys(self) -> None:
        if self.on_local_chain():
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
        """Waits out an outage: a party that is restarted may come up before its node does."""
        _ = self.identity
        while True:
            try:
                status = self.contract.status()
                self.refuse_public_keys()
                if differences := self.differences():
                    raise InputError(
                        f"{self.file.path} differs from the chain, so get the current one: "
                        + describe(differences)
                    )
                return status
            except NoContract:
                raise
            except ChainError as outage:
                logger.warning("%s", outage)
                time.sleep(_RETRY_SECONDS)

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
    def edge_transport(self, status: Status) -> Iterator[Transport]:
        """For one command's calls to the file's edges, which need not have a seat yet."""
        with (
            tempfile.TemporaryDirectory() as spool,
            self.transport(Path(spool), lambda _: _COMMAND_SECONDS) as link,
        ):
            yield link.among(replace(status.seating, edges=tuple(self.file.edges)))

    def download_model(self) -> Model:
        with self.edge_transport(status := self.contract.status()) as link:
            return fetch_model(link, range(len(self.file.edges)), status.model_hash)

    @contextmanager
    def state(self, role: str, folder: Path | None) -> Iterator[Path]:
        """A folder that only this process uses, and only for this federation."""
        about = {
            "format": _STATE_FORMAT,
            "role": role,
            "chain": self.node.chain_id,
            "contract": to_checksum_address(self.contract.address),
        }
        name = f"{role}-{about['chain']}-{self.contract.address.hex()[:8]}"
        folder = folder or self.key.with_suffix(".state") / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock, path = FileLock(folder / ".lock"), folder / "state.json"
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"another process is using {folder}") from None
        try:
            if not path.exists():
                if {entry.name for entry in folder.glob("[!.]*")} - {"lost+found"}:
                    raise InputError(f"{folder} holds something else: choose an empty folder")
                write_durably(path, json.dumps(about).encode())
            if (found := path.read_text("utf-8")) != json.dumps(about):
                raise InputError(f"{folder} is the state of {found}, not of {json.dumps(about)}")
            yield folder
        finally:
            lock.release()

    def poll_seconds(self, status: Status) -> float:
        return min(max(status.seating.deadlines.relay / 40, 0.05), 2)
