"""The schedules of the learning rate. Each maps a round, from 1 to `rounds`, to a factor of
`train.rate`. None reaches zero, as a round that moves nothing has no update to send."""

from collections.abc import Callable
from math import cos, pi

Schedule = Callable[[int, int], float]


def cosine(number: int, rounds: int) -> float:
    return (1 + cos(pi * (number - 1) / rounds)) / 2


def linear(number: int, rounds: int) -> float:
    return 1 - (number - 1) / rounds


SCHEDULES: dict[str, Schedule] = {"cosine": cosine, "linear": linear}
