// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {FULL} from "./Cosines.sol";

/// @dev Added to signed values, to keep them positive.
uint256 constant LIFT = 8 * FULL;
/// @dev A full standing, and how much of it comes back each round.
uint256 constant CLEAN = 256;
uint256 constant HEALING = 11;

/// @param clock Counts rounds from 1 to 32,767, and round again.
/// @param peak The greatest (f + 1)th largest norm so far.
/// @param length Of the model's last step.
struct Common {
    uint256 clock;
    uint256 peak;
    uint256 length;
}

/// @notice One client: what is remembered of it, up to `pull`, and then this round's findings.
/// @param isFresh Whether it was judged in the last round.
/// @param strikes Too many lead to a flag.
/// @param standing Sets its weight.
/// @param lag By how much it has lately agreed less than the crowd, plus `LIFT`.
/// @param pull Its last update's part along the last step.
/// @param steadiness What evidence counts by: less for few rows.
/// @param score With 18 decimals. Above 1, it is flagged.
/// @param kept The fraction of its weight that this round leaves it.
struct Client {
    bool isFresh;
    uint256 strikes;
    uint256 standing;
    uint256 lag;
    int256 pull;
    uint256 norm;
    uint256 size;
    int256 heading;
    uint256 steadiness;
    uint256 score;
    uint256 kept;
}

/// @notice What `Spectral` remembers, and how that fits into words.
/// `fl_chain/protocol/spectral_notes.py` is the twin.
library Notebook {
    uint256 private constant LAST_TICK = 2 ** 15 - 1;
    uint256 private constant MANTISSA_BITS = 13;

    function unpack(uint256 word) internal pure returns (Common memory) {
        return Common(word % 2 ** 15, uint96(word >> 15), word >> 111);
    }

    /// @notice Also moves the clock on.
    function pack(Common memory self) internal pure returns (uint256) {
        self.clock = (self.clock % LAST_TICK) + 1;
        return self.clock | (self.peak << 15) | (self.length << 111);
    }

    /// @notice Reads a note, and lets it fade for each round that the client has missed.
    function unpack(Client memory self, uint256 word, uint256 clock) internal pure {
        unchecked {
            uint256 missed = (clock + LAST_TICK - (word % 2 ** 15)) % LAST_TICK;
            self.isFresh = word != 0 && missed == 0;
            self.strikes = excess((word >> 15) % 2 ** 5, missed);
            self.standing = CLEAN - excess(uint8(word >> 20), HEALING * missed);
            self.lag = self.isFresh ? LIFT + ((word >> 28) % 2 ** 14) - FULL / 2 : LIFT;
            int256 pull = int256(((word >> 42) % 2 ** MANTISSA_BITS) << ((word >> 55) % 2 ** 7));
            self.pull = word >> 62 == 0 ? pull : -pull;
        }
    }

    /// @notice From the lowest bit: the clock, the strikes, the standing lost, the lag, and the
    /// pull as a mantissa, an exponent and a sign.
    function pack(Client memory self, uint256 clock) internal pure returns (uint256) {
        unchecked {
            uint256 pull = magnitude(self.pull);
            uint256 exponent = excess(Math.log2(pull) + 1, MANTISSA_BITS);
            pull = (pull >> exponent) | (exponent << MANTISSA_BITS);
            if (self.pull < 0) pull |= 1 << 20;
            uint256 word = clock | (self.strikes << 15) | ((CLEAN - self.standing) << 20);
            return word | ((self.lag + FULL / 2 - LIFT) << 28) | (pull << 42);
        }
    }
}

/// @dev How far `value` is above `limit`; 0 if it is not.
function excess(uint256 value, uint256 limit) pure returns (uint256) {
    unchecked {
        return value > limit ? value - limit : 0;
    }
}

/// @dev OpenZeppelin's `min`, `max` and `abs` avoid a branch, at the price of more gas.
function least(uint256 a, uint256 b) pure returns (uint256) {
    return a < b ? a : b;
}

function greatest(uint256 a, uint256 b) pure returns (uint256) {
    return a > b ? a : b;
}

function magnitude(int256 value) pure returns (uint256) {
    unchecked {
        return uint256(value < 0 ? -value : value);
    }
}
