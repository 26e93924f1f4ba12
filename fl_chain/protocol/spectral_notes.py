"""What `spectral` remembers, and how that fits into words; the twin of `Notebook.sol`."""

from dataclasses import dataclass

from fl_chain.protocol.cosines import FULL

# Added to signed values, to keep them positive.
LIFT = 8 * FULL
# A full standing, and how much of it comes back each round.
CLEAN, HEALING = 256, 11
_LAST_TICK = 2**15 - 1
_MANTISSA_BITS = 13


@dataclass(frozen=True)
class Common:
    """About the federation. `clock` counts rounds from 1 to 32,767 and round again, `peak` is the
    greatest (f + 1)th largest norm so far, and `length` is that of the model's last step."""

    clock: int
    peak: int
    length: int

    @classmethod
    def unpack(cls, word: int) -> "Common":
        return cls(word % 2**15, (word >> 15) % 2**96, word >> 111)

    def pack(self) -> int:
        return self.clock | self.peak << 15 | self.length << 111

    @property
    def next_clock(self) -> int:
        return self.clock % _LAST_TICK + 1


@dataclass
class Note:
    """About one client. It `is_fresh` if the client was judged in the last round.

    `strikes` lead to a flag, and `standing` sets the weight. `lag` is by how much it has lately
    agreed less than the crowd, plus `LIFT`. `pull` is its last update's part along the last step.
    """

    is_fresh: bool
    strikes: int
    standing: int
    lag: int
    pull: int

    @classmethod
    def unpack(cls, word: int, clock: int) -> "Note":
        """Reads a note, and lets it fade for each round that the client has missed."""
        missed = (clock + _LAST_TICK - word % 2**15) % _LAST_TICK
        is_fresh = word != 0 and missed == 0
        pull = (word >> 42) % 2**_MANTISSA_BITS << (word >> 55) % 2**7
        return cls(
            is_fresh,
            strikes=max((word >> 15) % 2**5 - missed, 0),
            standing=CLEAN - max((word >> 20) % 2**8 - HEALING * missed, 0),
            lag=LIFT + (word >> 28) % 2**14 - FULL // 2 if is_fresh else LIFT,
            pull=-pull if word >> 62 else pull,
        )

    def pack(self, clock: int) -> int:
        """From the lowest bit: the clock, the strikes, the standing lost, the lag, and the pull as
        a mantissa, an exponent and a sign."""
        exponent = max(abs(self.pull).bit_length() - _MANTISSA_BITS, 0)
        pull = abs(self.pull) >> exponent | exponent << _MANTISSA_BITS | (self.pull < 0) << 20
        lag = self.lag + FULL // 2 - LIFT
        return clock | self.strikes << 15 | CLEAN - self.standing << 20 | lag << 28 | pull << 42
