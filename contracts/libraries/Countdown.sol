// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice A counter for each of up to 127 seats, all of which count down from `start` to zero.
/// @dev The counters are binary: `digits[k]` is the set of seats whose counter has bit k. So a
/// step takes a few operations however many seats there are, and a `start` below 4 takes one
/// storage slot. Every call must give the same `start`, from 1 to 7.
library Countdown {
    /// @dev A bit above every seat's. It keeps the slots from ever being zero, as overwriting a
    /// slot costs a quarter of filling an empty one.
    uint128 private constant FILLER = 1 << 127;

    /// @notice Sets every counter to `start`.
    function reset(uint128[3] storage digits, uint256 start) internal {
        for (uint256 k = 0; start >> k != 0; ++k) {
            digits[k] = (start >> k) & 1 == 1 ? type(uint128).max : FILLER;
        }
    }

    /// @notice Takes one off the counter of each of `seats`. A counter at zero stays there.
    function step(uint128[3] storage digits, uint256 start, uint128 seats) internal {
        uint128 borrow = seats & ~finished(digits, start);
        for (uint256 k = 0; start >> k != 0; ++k) {
            uint128 digit = digits[k] ^ borrow;
            digits[k] = digit;
            // A bit that went from 0 to 1 borrows from the next.
            borrow &= digit;
        }
    }

    /// @notice The seats whose counter has reached zero.
    function finished(uint128[3] storage digits, uint256 start)
        internal
        view
        returns (uint128 seats)
    {
        for (uint256 k = 0; start >> k != 0; ++k) {
            seats |= digits[k];
        }
        return ~seats;
    }
}
