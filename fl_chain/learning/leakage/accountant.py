"""Keeps account of how many nats of each example a client has leaked."""

import json
from pathlib import Path

from fl_chain.errors import InputError
from fl_chain.files import write_durably
from fl_chain.learning.sites import BudgetSpent

_FORMAT = 1


class Accountant:
    """Adds up a client's leakage, and holds it within `budget` if there is one. The account is
    stored at `path`; without one it lasts as long as the process."""

    def __init__(self, path: Path | None, budget: float | None) -> None:
        self._path, self._budget = path, budget
        self.uses, self.spent = 0, 0.0
        if path and path.exists():
            try:
                stored = json.loads(path.read_bytes())
                if stored["format"] != _FORMAT:
                    raise ValueError(f"its format is {stored['format']}, so upgrade fl-chain")
                self.uses, self.spent = int(stored["uses"]), float(stored["spent"])
                if not self.spent >= 0:
                    raise ValueError(f"it says that {self.spent} nats are spent")
            except (ValueError, LookupError, TypeError, OverflowError) as error:
                raise InputError(f"cannot read {path}: {error}") from None

    def charge(self, kappa: float) -> None:
        """Records a use that leaks `kappa` nats, or raises `BudgetSpent`. Call it before the use; a
        charge is never refunded."""
        if self._budget is not None and self.spent + kappa > self._budget * (1 + 1e-9):
            raise BudgetSpent(
                f"its leakage budget of {self._budget:g} is spent: {self.uses} uses have let out "
                f"{self.spent:g} nats, and another would add {kappa:g}"
            )
        if self._path:
            stored = {"format": _FORMAT, "uses": self.uses + 1, "spent": self.spent + kappa}
            write_durably(self._path, json.dumps(stored).encode(), private=True)
        self.uses, self.spent = self.uses + 1, self.spent + kappa
