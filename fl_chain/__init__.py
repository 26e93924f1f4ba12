"""Federated learning that is private, poison-resistant and auditable at once.

`simulate` trains a model, `load_data` reads files for it, and `LocalFederation` plays single
rounds on vectors. docs/python.md describes every name here.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fl_chain.errors import FlChainError, InputError, RoundFailed

if TYPE_CHECKING:
    from fl_chain.chain.archive import restore_chain
    from fl_chain.chain.state import Phase
    from fl_chain.lab.defence import Aggregate, Context
    from fl_chain.lab.view import View
    from fl_chain.learning.data.schema import Schema
    from fl_chain.prediction.saved import predict
    from fl_chain.protocol.measurements import Measurements
    from fl_chain.protocol.verdict import Cohort, Verdict
    from fl_chain.simulation.federation import LocalFederation
    from fl_chain.simulation.records import RoundRecord, Run
    from fl_chain.simulation.result import RoundResult
    from fl_chain.simulation.training_run import simulate
    from fl_chain.simulation.watermarks import verify_watermarks
    from fl_chain.training.datasets import Datasets, load_data

__all__ = [
    "Aggregate",
    "Cohort",
    "Context",
    "Datasets",
    "FlChainError",
    "InputError",
    "LocalFederation",
    "Measurements",
    "Phase",
    "RoundFailed",
    "RoundRecord",
    "RoundResult",
    "Run",
    "Schema",
    "Verdict",
    "View",
    "load_data",
    "predict",
    "restore_chain",
    "simulate",
    "verify_watermarks",
]

# Imported on first use: torch and numba take seconds, and `fl-chain --help` needs neither.
_MODULES = {
    "Aggregate": "lab.defence",
    "Cohort": "protocol.verdict",
    "Context": "lab.defence",
    "Datasets": "training.datasets",
    "LocalFederation": "simulation.federation",
    "Measurements": "protocol.measurements",
    "Phase": "chain.state",
    "RoundRecord": "simulation.records",
    "RoundResult": "simulation.result",
    "Run": "simulation.records",
    "Schema": "learning.data.schema",
    "Verdict": "protocol.verdict",
    "View": "lab.view",
    "load_data": "training.datasets",
    "predict": "prediction.saved",
    "restore_chain": "chain.archive",
    "simulate": "simulation.training_run",
    "verify_watermarks": "simulation.watermarks",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fl_chain' has no attribute {name!r}")
    return getattr(import_module(f"fl_chain.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
