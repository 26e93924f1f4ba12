"""Keeps account of a client's privacy budget, and decides how much noise each round needs."""

import json
from dataclasses import dataclass
from math import inf, sqrt
from pathlib import Path

from fl_chain.errors import InputError
from fl_chain.files import write_durably
from fl_chain.learning.privacy import renyi
from fl_chain.learning.privacy.renyi import Steps
from fl_chain.learning.sites import BudgetSpent
from fl_chain.sharing.prg import digest

_FORMAT = 1
# A plan has room for this fraction more rounds, so that an abort near the end does not strand it.
_SPARE_ROUNDS = 0.05
# No round gets less than this fraction of an even part of the budget. Without a floor, a client
# would never stop, but send ever more noise.
_LEAST_PART = 0.25


@dataclass(frozen=True)
class Outlook:
    """The rounds that a budget must last for: the run has `rounds` in all, `left` of them are to
    come, counting the present one, and each invites the client with this `chance`."""

    rounds: int
    left: int
    chance: float = 1

    def uses(self, left: int) -> float:
        """Estimates how often a client that is invited now trains in `left` rounds. Where clients
        are drawn, it allows for one standard deviation more than the mean."""
        later = max(left - 1, 0) * self.chance
        spare = _SPARE_ROUNDS * self.rounds * self.chance
        return 1 + later + sqrt(later * (1 - self.chance)) + spare


class PrivacyAccount:
    """Records every step of DP-SGD on a client's data, and holds their total within (ε, δ).

    The account is stored at `path`; without one it lasts as long as the process. `history` lists
    the steps, and `rounds` counts the charges.

    A round's noise depends on what happened before, such as aborts and draws. Adding up costs stays
    sound under such choices if the order is fixed beforehand (Feldman and Zrnic, 2021), so the
    first charge fixes it for good.
    """

    def __init__(self, path: Path | None, epsilon: float, delta: float) -> None:
        self.epsilon, self.delta, self._path = epsilon, delta, path
        self.history: list[Steps] = []
        self.rounds = 0
        self._order: float | None = None
        if renyi.allowance(epsilon, delta, renyi.ORDERS[-1]) <= 0:
            raise InputError(f"no noise gives privacy.epsilon={epsilon:g} at δ={delta:g}: raise it")
        if path and path.exists():
            self._read(path)

    @property
    def spent(self) -> float:
        """The ε that the steps so far have spent."""
        return renyi.epsilon_of(self.history, self.delta)

    def charge(self, sample_rate: float, steps: int, outlook: Outlook) -> float:
        """Pays for one round's steps, and returns the noise multiplier that they must use.

        The round gets an even part of what is left of the budget, or `BudgetSpent` is raised. The
        charge is on the disk when this returns, and is never refunded.
        """
        planned = outlook.uses(outlook.rounds)
        order = self._order or renyi.best_order(
            self.epsilon, self.delta, sample_rate, planned * steps
        )
        whole = renyi.allowance(self.epsilon, self.delta, order)
        left = whole - renyi.cost(self.history, order)
        part = max(left / outlook.uses(outlook.left), _LEAST_PART * whole / planned)
        noise = renyi.least_noise(part / steps, sample_rate, order) if 0 < part <= left else inf
        if noise == inf:
            raise BudgetSpent(
                f"its privacy budget is spent: {self.rounds} rounds have used ε = {self.spent:.2f} "
                f"of {self.epsilon:g}, and only a larger privacy.epsilon lets it train again"
            )
        history = [*self.history]
        if history and history[-1][:2] == (noise, sample_rate):
            steps += history.pop().steps
        history.append(Steps(noise, sample_rate, steps))
        if self._path:
            stored = {"format": _FORMAT, "order": order, "rounds": self.rounds + 1}
            self._write(self._path, {**stored, "history": history})
        self.history, self.rounds, self._order = history, self.rounds + 1, order
        return noise

    def check_covers(self, rounds: int, remedy: str) -> None:
        """Refuses an account that was lost or put back from an old copy. `rounds` counts those in
        which the client is known, from elsewhere, to have sent an update."""
        if self.rounds < rounds:
            raise InputError(
                f"the privacy account {self._path} covers {self.rounds} rounds, but its client has "
                f"taken part in {rounds}: restore the latest account, or {remedy}"
            )

    @staticmethod
    def _write(path: Path, stored: dict[str, object]) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        document = json.dumps({**stored, "checksum": _checksum(stored)})
        write_durably(path, document.encode(), private=True)

    def _read(self, path: Path) -> None:
        try:
            stored = dict(json.loads(path.read_bytes()))
            if stored["format"] != _FORMAT:
                raise InputError(f"{path} has format {stored['format']!r}, so upgrade fl-chain")
            if stored.pop("checksum") != _checksum(stored):
                raise ValueError("its checksum is wrong")
            self.history = [Steps(*entry) for entry in stored["history"]]
            self.rounds, self._order = stored["rounds"], stored["order"]
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"the privacy account {path} is damaged ({error}): restore its latest copy"
            ) from None


def _checksum(stored: dict[str, object]) -> str:
    return digest("privacy account", json.dumps(stored, sort_keys=True).encode()).hex()
