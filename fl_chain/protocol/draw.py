"""Chooses which of the enrolled clients a round invites: the twin of the draw in `Roster.sol`."""

from fractions import Fraction
from math import comb

from fl_chain.protocol.identity import hash_words


def draw(enrolled: int, invited: int, model_hash: bytes, number: int) -> list[int]:
    """Draws the clients of round `number` by Floyd's sampling, seeded with the model's hash. It
    returns their indices in the list of enrolled clients, in the order of their seats."""
    if invited >= enrolled:
        return list(range(enrolled))
    seed, drawn = hash_words(model_hash, number), dict[int, None]()
    for left in range(invited, 0, -1):
        last = enrolled - left
        index = int.from_bytes(hash_words(seed, left), "big") % (last + 1)
        drawn[last if index in drawn else index] = None
    return list(drawn)


def chance_of_more(enrolled: int, hostile: int, invited: int, tolerated: int) -> float:
    """Returns the probability that a draw invites more than `tolerated` hostile clients, when
    `hostile` of the enrolled ones are hostile."""
    counts = range(tolerated + 1, invited + 1)
    ways = sum(comb(hostile, k) * comb(enrolled - hostile, invited - k) for k in counts)
    return float(Fraction(ways, comb(enrolled, invited)))
