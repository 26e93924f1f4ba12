"""`fl-chain edge`: serves requests, and follows the chain until it is stopped."""

import gc
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from fl_chain.chain.state import Phase
from fl_chain.deployment.chain_driver import ChainDriver
from fl_chain.deployment.consent import FileConsent
from fl_chain.deployment.monitoring import EdgeMonitor
from fl_chain.deployment.party import Party
from fl_chain.errors import InputError
from fl_chain.network import tls
from fl_chain.network.server import EdgeServer
from fl_chain.node.edge import Edge
from fl_chain.node.scheduler import ThreadedScheduler
from fl_chain.node.storage import Storage
from fl_chain.node.tally_edge import TallyEdge

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    """How an edge listens. Without `address`, it takes the port of its URL. With `plain`, a proxy
    does the TLS; with `certificate` and `key`, those replace the edge's own."""

    address: str | None = None
    certificate: Path | None = None
    key: Path | None = None
    plain: bool = False


def run_edge(party: Party, listening: Listening, state: Path | None) -> None:
    """Runs an edge until the process is stopped. `state` overrides its default folder."""
    while True:
        _serve(party, listening, state)


def _serve(party: Party, listening: Listening, state: Path | None) -> None:
    """Serves one set of contracts, until the party's file names their successors."""
    party.join()
    host, port, context = _socket(party, listening)
    scheduler = ThreadedScheduler()
    with (
        party.state("edge", state) as folder,
        # Long enough to try a second peer within the relay time.
        party.transport(folder / "downloads", lambda seating: seating.deadlines.relay / 3) as link,
    ):
        storage, consent = Storage.on_disk(folder), FileConsent(party, folder)
        edge = Edge(
            party.identity, party.contract, link, storage, party.finality, scheduler, consent
        )
        monitor = EdgeMonitor(edge.state, party.node, folder, scheduler.wake)
        driver, seen = ChainDriver(edge), (-1, Phase.IDLE)
        tallied = edge.tallies.state.stage if edge.tallies else None
        with EdgeServer(edge.handler, monitor, folder / "parcels").listening(host, port, context):
            logger.info(
                "%s listens on %s:%d, with its state in %s", party.account, host, port, folder
            )
            # A refusal's traceback holds a round's seeds and files until the collector runs, so
            # the loop collects every round. Freezing what exists now keeps that quick.
            gc.freeze()
            while True:
                scheduler.wake.clear()
                party.reread()
                if party.follow_upgrade():
                    return
                try:
                    edge.wait_for(party.finality)
                    busy = driver.step()
                    if (edge.state.status.round, edge.state.status.phase) != seen:
                        if edge.state.status.round != seen[0]:
                            link.clear_spool()
                            gc.collect()
                        seen = edge.state.status.round, edge.state.status.phase
                        logger.info("%s", _describe(edge))
                    if (tallies := edge.active_tallies) and tallies.state.stage != tallied:
                        tallied = tallies.state.stage
                        logger.info("%s", _describe_tally(tallies, edge.has_stopped))
                    monitor.refresh()
                except Exception as trouble:  # an edge outlives any one failure
                    busy = False
                    monitor.note(trouble)
                try:
                    edge.prune()
                except Exception as trouble:
                    monitor.note(trouble)
                if not busy:
                    scheduler.wake.wait(party.poll_seconds(edge.state.status))


def _describe(edge: Edge) -> str:
    status = edge.state.status
    line = f"round {status.round}: {status.phase.name.lower()}"
    if not any(status.model_hash):
        return "waiting for the owner to publish the first model"
    if status.phase == Phase.ABORTED:
        line += f", as {edge.contract.log(status, 'RoundAborted').abort_reason}"
    elif status.phase == Phase.COMMITTED:
        line += f" model {status.commits}, {status.model_hash.hex()}"
    elif status.phase == Phase.RESOLVING:
        line += f" {len(status.cohort)} of {len(status.seating.clients)} clients"
    if edge.state.index is None:
        line += "; this edge has no part in it"
    return line + ("; the federation has stopped" if status.finished else "")


def _describe_tally(edge: TallyEdge, has_stopped: bool) -> str:
    status = edge.state.status
    line = f"{status.name}: {status.phase.name.lower()}"
    if status.phase == Phase.ABORTED:
        line += f", as {edge.contract.log(status, 'RoundAborted').abort_reason}"
    elif status.phase == Phase.COMMITTED:
        for commits, found in edge.contract.validations(status, status.opened_block).items():
            line += f"; model {commits}: validation: {found}"
    return line + "; the federation has stopped early" * has_stopped


def _socket(party: Party, listening: Listening) -> tuple[str, int, ssl.SSLContext | None]:
    """The host, the port and the TLS context to listen with, checked against the edge's entry."""
    entries = [edge for edge in party.file.plan.edge if edge.account == party.identity.address]
    if not entries:
        raise InputError(
            f"{party.key} is {party.account}, which {party.file.path} lists as no edge"
        )
    (entry,), url = entries, urlsplit(entries[0].url)
    if entry.sealing_key != party.identity.edge_keys.sealing_key:
        raise InputError(f"{entry.name}'s sealing_key is not that of {party.key}")
    plain = listening.plain or url.scheme == "http"
    host = str(url.hostname) if tls.is_loopback(str(url.hostname)) else "0.0.0.0"
    host, port = "127.0.0.1" if listening.plain else host, url.port or (80 if plain else 443)
    if listening.address:
        named, _, digits = listening.address.rpartition(":")
        if not digits.isdecimal() or int(digits) > 65_535:
            raise InputError(f"--listen is HOST:PORT or PORT, not {listening.address!r}")
        host, port = named.strip("[]") or host, int(digits)
    if plain:
        if not tls.is_loopback(host):
            raise InputError(f"plain HTTP is only for loopback, not {host}")
        return host, port, None
    if listening.certificate:
        return host, port, tls.context_from(listening.certificate, listening.key)
    if entry.certificate != tls.fingerprint(party.identity):
        raise InputError(f"{entry.name} does not list this key's certificate: give --certificate")
    return host, port, tls.own_context(party.identity)
