"""Federated learning that is private, poison-proof and auditable at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fl_chain.errors import FlChainError, InputError, RoundFailed

if TYPE_CHECKING:
    from fl_chain.chain.archive import restore_chain
    from fl_chain.chain.state import Phase
    from fl_chain.learning.data.schema import Schema
    from fl_chain.protocol.measurements import Measurements
    from fl_chain.simulation.federation import LocalFederation
    from fl_chain.simulation.owners import verify_watermarks
    from fl_chain.simulation.records import Run
    from fl_chain.simulation.result import RoundResult
    from fl_chain.simulation.sources import load_data
    from fl_chain.simulation.training_run import simulate

__all__ = [
    "FlChainError",
    "InputError",
    "LocalFederation",
    "Measurements",
    "Phase",
    "RoundFailed",
    "RoundResult",
    "Run",
    "Schema",
    "load_data",
    "restore_chain",
    "simulate",
    "verify_watermarks",
]

# Imported on first use: torch and numba take seconds, and `fl-chain --help` needs neither.
_MODULES = {
    "LocalFederation": "simulation.federation",
    "Measurements": "protocol.measurements",
    "Phase": "chain.state",
    "RoundResult": "simulation.result",
    "Run": "simulation.records",
    "Schema": "learning.data.schema",
    "load_data": "simulation.sources",
    "restore_chain": "chain.archive",
    "simulate": "simulation.training_run",
    "verify_watermarks": "simulation.owners",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fl_chain' has no attribute {name!r}")
    return getattr(import_module(f"fl_chain.{_MODULES[name]}"), name)
