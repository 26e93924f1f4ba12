"""An edge's health and its Prometheus metrics. Both hold only what the chain shows anyway."""

import logging
import shutil
import threading
import time
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from fl_chain.chain.live import LiveNode
from fl_chain.errors import ChainError, OutOfEther
from fl_chain.node.edge_state import EdgeState

logger = logging.getLogger(__name__)

_BALANCE_SECONDS = 30
_PROBLEM_SECONDS = 30


class EdgeMonitor:
    """Keeps an edge's health and metrics. It sets `wake` whenever a request may have given the edge
    something to do."""

    def __init__(
        self, edge: EdgeState, node: LiveNode, folder: Path, wake: threading.Event
    ) -> None:
        self._edge, self._node, self._wake = edge, node, wake
        self._problems: dict[str, float] = {}
        self._balance, self._balance_at = 0, -float("inf")
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "fl_chain_requests",
            "Requests, by kind and status",
            ["kind", "status"],
            registry=registry,
        )
        gauges = {
            "round": ("The current round", lambda: edge.status.round),
            "phase": ("Its phase, from 0 (idle) to 7 (aborted)", lambda: edge.status.phase),
            "models": ("Models committed", lambda: edge.status.commits),
            "block": ("The latest block seen", lambda: edge.status.block),
            "uploads": ("Uploads on the disk", lambda: len(edge.storage.uploads.list_keys())),
            "balance_ether": ("The account's balance", lambda: self._balance / 10**18),
            "gas_used": ("Gas used since the start", lambda: node.gas_used),
            "disk_free_bytes": ("Beside the state", lambda: shutil.disk_usage(folder).free),
            "problems": ("As /health lists them", lambda: len(self.health()["problems"])),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"fl_chain_{name}", meaning, registry=registry).set_function(read)

    def health(self) -> dict[str, Any]:
        now, status = time.monotonic(), self._edge.status
        problems = [text for text, until in list(self._problems.items()) if now < until]
        return {"round": status.round, "phase": status.phase.name.lower(), "problems": problems}

    def metrics(self) -> bytes:
        return generate_latest(self._registry)

    def answered(self, name: str, status: int, trouble: Exception | None) -> None:
        self._requests.labels(name, status).inc()
        if trouble:
            self.note(trouble)
        if status == 200 and name in ("submit", "relay", "put-model"):
            self._wake.set()

    def note(self, trouble: Exception) -> None:
        """Lists a failure in the health for a while. Anyone may read that, so only the log gets the
        details."""
        if isinstance(trouble, OutOfEther):
            problem = "its account is out of ether"
        elif isinstance(trouble, ChainError):
            problem = "the chain does not answer, or does not take its transactions"
        elif isinstance(trouble, OSError):
            problem = "it cannot write to its disk"
        else:
            logger.error("unexpected failure", exc_info=trouble)
            problem = "it failed unexpectedly"
        logger.warning("%s: %s", problem, trouble)
        self._problems[problem] = time.monotonic() + _PROBLEM_SECONDS

    def refresh(self) -> None:
        """Reads the account's balance again, if the last reading is old."""
        if time.monotonic() > self._balance_at + _BALANCE_SECONDS:
            self._balance = self._node.balance(self._edge.identity.address)
            self._balance_at = time.monotonic()
