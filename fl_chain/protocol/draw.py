"""Which of the enrolled clients a round invites: the twin of the draw in `Roster.sol`."""

from fractions import Fraction
from math import comb

from fl_chain.protocol.identity import hash_words


def draw(enrolled: int, invited: int, model_hash: bytes, number: int) -> list[int]:
    """Their places among the enrolled, in the order of their seats."""
    if invited >= enrolled:
        return list(range(enrolled))
    seed, places = hash_words(model_hash, number), dict[int, None]()
    for left in range(invited, 0, -1):
        last = enrolled - left
        place = int.from_bytes(hash_words(seed, left), "big") % (last + 1)
        places[last if place in places else place] = None
    return list(places)


def chance_of_more(enrolled: int, hostile: int, invited: int, tolerated: int) -> float:
    """That a draw holds more than `tolerated` of the `hostile` clients."""
    counts = range(tolerated + 1, invited + 1)
    ways = sum(comb(hostile, k) * comb(enrolled - hostile, invited - k) for k in counts)
    return float(Fraction(ways, comb(enrolled, invited)))
