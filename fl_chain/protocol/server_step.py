"""The server's step: turns a round's aggregate into the next model, with a rate and momentum.

It needs only the last two committed models. Every operation is correctly rounded and done in a
fixed order, so all edges get the same bytes.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import sqrt

import numpy as np

from fl_chain.errors import UnusableUpdate
from fl_chain.protocol.encoding import UNIT, Floats
from fl_chain.protocol.model import Model
from fl_chain.sharing.field import Integers

# The first steps are by far the longest, and more of them overshoots. So momentum begins with the
# third, and takes this many to reach its full strength.
_WARM_UP_STEPS = 5


@dataclass(frozen=True)
class ServerStep:
    """The settings `server.*`. With these defaults, a step is just the aggregate."""

    momentum: float = 0.0
    rate: float = 1.0
    forget_step: int | None = None

    def needs_previous(self, commits: int) -> bool:
        """Whether the step after this many commits carries on the last one."""
        return self.momentum > 0 and commits > 1 and commits != self.forget_step


PLAIN = ServerStep()


@dataclass(frozen=True)
class Course:
    """How the model has been moving, as edges measure it for the rule.

    `direction` is the last step's, encoded like an update's; None if there was none. That step
    began at the model with `previous_hash`. `momentum` packs `slope` and `most`, as
    `IRemembering.sol` has them.
    """

    direction: Integers | None = field(default=None, repr=False)
    previous_hash: bytes = b""
    momentum: int = 0


@dataclass(frozen=True)
class Trajectory:
    """Where training stands: the last committed `model`, and how it moves on. `previous` is the
    model before it. Left out, there is no last step to measure along or to carry on."""

    model: Model
    step: ServerStep = PLAIN
    commits: int = 0
    previous: Model | None = None

    def after(self, aggregate: Floats) -> "Trajectory":
        """Returns where training stands once a round with this aggregate has committed."""
        with np.errstate(over="ignore", invalid="ignore"):  # `moved_by` clips what overflows
            moved = self.model.moved_by(self._update(aggregate), paced_by=aggregate)
        return Trajectory(moved, self.step, self.commits + 1, self.model)

    @cached_property
    def course(self) -> Course:
        if self.previous is None or self.commits == self.step.forget_step:
            return Course()
        most, direction = self._most, None
        slope = min(int(most / (1 - self.step.momentum) * 2**14), 2**24 - 1)
        with suppress(UnusableUpdate), np.errstate(over="ignore"):  # a step beyond any float
            last = self.previous.update_to(self.model.tensors)
            if 0 < (squared := _inner(last, last)) < np.inf:
                last *= UNIT / sqrt(squared)
                direction = np.rint(last, out=last).astype(np.int64)
        return Course(direction, self.previous.hash, slope << 16 | int(most * 2**14))

    @property
    def _most(self) -> float:
        """The largest share of the last step that the next may carry on."""
        return self.step.momentum * min(max(self.commits - 1, 0) / _WARM_UP_STEPS, 1.0)

    def _update(self, aggregate: Floats) -> Floats:
        """The aggregate with the rate and the momentum, which running statistics do not get."""
        if self.step == PLAIN:
            return aggregate
        update, spans = aggregate.astype(np.float64), self.model.weight_spans
        for span in spans.values():
            update[span] *= self.step.rate
        if self.step.needs_previous(self.commits) and (share := self._share(update)):
            for name, span in spans.items():
                update[span] = self._carried(name, update[span], share)
        return update

    def _share(self, update: Floats) -> float:
        """How much of the last step to add to `update`: from none of it to `momentum`.

        On a steady slope, an update repeats 1 - momentum of a heavy ball's last step. Where it
        repeats less, the slope is running out or is mostly noise, and the share falls with it.
        """
        along = length = 0.0
        for name, span in self.model.weight_spans.items():
            last = self._last_step(name)
            along += _inner(update[span], last)
            length += _inner(last, last)
        if not (along > 0 and 0 < length < np.inf):
            return 0.0
        return self._most * min(along / length / (1 - self.step.momentum), 1.0)

    def _carried(self, name: str, update: Floats, share: float) -> Floats:
        """Adds a share of the last step to one tensor's update."""
        carried, values = update + share * self._last_step(name), _values(self.model, name)
        # A model's file does not tell weights from buffers, and some of those, such as a layer's
        # own running variance, must stay positive.
        if (values >= 0).all() and (values + update >= 0).all():
            return np.where(values + carried > 0, carried, update)
        return carried

    def _last_step(self, name: str) -> Floats:
        assert self.previous is not None, "the step `needs_previous`"
        return _values(self.model, name) - _values(self.previous, name)


def _values(model: Model, name: str) -> Floats:
    return model.tensors[name].ravel().astype(np.float64)


def _inner(left: Floats, right: Floats) -> float:
    """An inner product that adds from left to right. `@` and `sum` pick their order by machine."""
    return float(np.cumsum(left * right)[-1]) if left.size else 0.0
