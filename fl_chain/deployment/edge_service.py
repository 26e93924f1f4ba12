"""`fl-chain edge`: serves requests, and follows the chain until it is stopped."""

import gc
import logging
import ssl
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from fl_chain.chain.state import Phase, Status
from fl_chain.deployment.monitoring import EdgeMonitor
from fl_chain.deployment.party import Party
from fl_chain.errors import InputError, Reverted
from fl_chain.network import tls
from fl_chain.network.server import EdgeServer
from fl_chain.node.edge import Edge
from fl_chain.node.schedule import SideBySide
from fl_chain.node.shelves import Memory

logger = logging.getLogger(__name__)

_LONGEST_QUIET = 60


@dataclass(frozen=True)
class Listening:
    """Without `address`, the port of the edge's URL. With `plain`, a proxy does the TLS."""

    address: str | None = None
    certificate: Path | None = None
    key: Path | None = None
    plain: bool = False


def run_edge(party: Party, listening: Listening, state: Path | None) -> None:
    party.join()
    host, port, context = _socket(party, listening)
    schedule = SideBySide()
    with (
        party.state("edge", state) as folder,
        # Long enough to try a second peer within the relay time.
        party.transport(folder / "downloads", lambda roster: roster.deadlines.relay / 3) as link,
    ):
        confirmations = party.file.settings().confirmations
        memory = Memory.on_disk(folder)
        edge = Edge(party.identity, party.contract, link, memory, confirmations, schedule)
        monitor = EdgeMonitor(edge, party.node, folder, schedule.news)
        pacemaker, seen = _Pacemaker(edge), (-1, Phase.IDLE)
        with EdgeServer(edge, monitor, folder / "parcels").listening(host, port, context):
            logger.info(
                "%s listens on %s:%d, with its state in %s", party.account, host, port, folder
            )
            # A refusal's traceback holds a round's seeds and files until the collector runs, so
            # it runs every round; this leaves it little to look at.
            gc.freeze()
            while True:
                schedule.news.clear()
                try:
                    party.reread()
                    busy = edge.step() or pacemaker.open_round() or pacemaker.prod()
                    if (edge.status.round, edge.status.phase) != seen:
                        if edge.status.round != seen[0]:
                            link.clear_spool()
                            gc.collect()
                        seen = edge.status.round, edge.status.phase
                        logger.info("%s", _describe(edge))
                    monitor.refresh()
                except Exception as trouble:  # an edge outlives any one failure
                    busy = False
                    monitor.note(trouble)
                try:
                    edge.tidy()
                except Exception as trouble:
                    monitor.note(trouble)
                if not busy:
                    schedule.news.wait(party.poll_seconds(edge.status))


class _Pacemaker:
    """Keeps rounds and blocks coming. In a simulation, that is the simulation's work."""

    def __init__(self, edge: Edge) -> None:
        self._edge = edge
        self._block, self._since = -1, 0.0

    def open_round(self) -> bool:
        edge, status = self._edge, self._edge.status
        if status.phase.running or status.finished or not edge.stored_model(status.model_hash):
            return False
        if edge.identity.edge_keys not in edge.upcoming.edges or not self._is_settled(status):
            return False
        if not edge.has_turn(status, ("open", status.next_seating)):
            return False
        try:
            edge.contract.open_round(edge.identity)
        except Reverted as refusal:
            logger.debug("%s", refusal)
            return False
        return True

    def prod(self) -> bool:
        """Some chains make a block only for a transaction, and their clock stands still between.
        Then no deadline passes and nothing is confirmed, so send one that does nothing."""
        edge, status, now = self._edge, self._edge.status, time.monotonic()
        if status.block != self._block:
            self._block, self._since = status.block, now
        quiet = now - self._since
        if quiet < min(status.roster.deadlines.relay / 4, _LONGEST_QUIET):
            return False
        overdue = any(0 <= deadline - status.now < quiet - 1 for deadline in status.deadlines)
        if not overdue and not edge.awaiting_blocks and self._is_settled(status):
            return False
        if not edge.has_turn(status, ("prod", status.block)):
            return False
        edge.contract.node.send(edge.identity, edge.identity.address, b"")
        return True

    def _is_settled(self, status: Status) -> bool:
        """Whether the round's opening, or its end, is confirmed."""
        confirmed = self._edge.confirmed(status)
        if confirmed is None or confirmed.invitation != status.invitation:
            return False
        return confirmed.phase.running == status.phase.running


def _describe(edge: Edge) -> str:
    status = edge.status
    line = f"round {status.round}: {status.phase.name.lower()}"
    if not any(status.model_hash):
        return "waiting for the owner to publish the first model"
    if status.phase == Phase.ABORTED:
        line += f", as {edge.contract.log(status, 'RoundAborted').abort_reason}"
    elif status.phase == Phase.COMMITTED:
        line += f" model {status.commits}, {status.model_hash.hex()}"
    elif status.phase == Phase.RESOLVING:
        line += f" {len(status.cohort)} of {len(status.roster.clients)} clients"
    if edge.index is None:
        line += "; this edge has no seat in it"
    return line + ("; the federation has stopped" if status.finished else "")


def _socket(party: Party, listening: Listening) -> tuple[str, int, ssl.SSLContext | None]:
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
