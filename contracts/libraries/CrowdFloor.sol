// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Ranks} from "./Ranks.sol";

/// @notice Limits how uneven the weights may be, so that no update stands out in the sum.
/// @dev With w₁ ≥ w₂ ≥ …, the squares of the weights after the first f + 1 must total at least
/// 2·w₁². Then whichever f clients are hostile, the sum of the others' unrelated updates has a
/// cosine of at most 0.58 with any one of them.
library CrowdFloor {
    /// @dev The largest integer weight. With finer ones, lattice decoding could take a sum of three
    /// updates apart.
    uint256 internal constant MAX_WEIGHT = 2 ** 12;
    /// @dev A hundred squares of this many bits, and one of four more, fit a word.
    uint256 private constant SQUARED_BITS = 120;

    /// @notice Turns proportions into integer weights that meet the floor, in place. There must be
    /// at least `hostile + 3` of them, each below 2^192.
    /// @return met False when fewer than `hostile + 3` are positive; `weights` is then unusable.
    /// @return capped The positions that had to be lowered, as a bitmap.
    function enforce(uint256[] memory weights, uint256 hostile)
        internal
        pure
        returns (bool met, uint256 capped)
    {
        uint256 largest;
        (largest, capped) = _cap(weights, hostile);
        if (largest == 0) return (false, 0);
        unchecked {
            for (uint256 i = 0; i < weights.length; ++i) {
                weights[i] = (2 * MAX_WEIGHT * weights[i] + largest) / (2 * largest);
            }
        }
        (, uint256 cappedAfterRounding) = _cap(weights, hostile);
        return (true, capped | cappedAfterRounding);
    }

    /// @dev Lowers the largest weights to the greatest common cap that meets the floor.
    function _cap(uint256[] memory weights, uint256 hostile)
        private
        pure
        returns (uint256 largest, uint256 capped)
    {
        unchecked {
            uint256 squares = 0;
            for (uint256 i = 0; i < weights.length; ++i) {
                uint256 weight = weights[i];
                squares += weight * weight;
                if (weight > largest) largest = weight;
            }
            // The usual case: with such a total, the floor holds however the weights rank.
            bool exact = largest >> SQUARED_BITS == 0;
            if (exact && squares >= (hostile + 3) * largest * largest) return (largest, 0);
        }
        (uint256 cap, uint256 shift) = _greatestCap(weights, hostile);
        if (largest >> shift <= cap) return (largest, 0);
        cap <<= shift;
        for (uint256 i = 0; i < weights.length; ++i) {
            if (weights[i] > cap) (weights[i], capped) = (cap, capped | (1 << i));
        }
        return (cap, capped);
    }

    /// @dev Let u be the largest weight after the first f + 1, and `rest` the sum of the squares of
    /// those after it. A cap c ≥ u needs u² + rest ≥ 2c²; a cap c < u lowers u too, and needs
    /// rest ≥ c². The cap is given without its last `shift` bits, so that nothing overflows.
    function _greatestCap(uint256[] memory weights, uint256 hostile)
        private
        pure
        returns (uint256 cap, uint256 shift)
    {
        uint256[] memory ranked = Ranks.copy(weights);
        Ranks.moveLargestToEnd(ranked, hostile + 2);
        uint256 count = ranked.length - hostile - 2;
        unchecked {
            uint256 anyBits = 0;
            for (uint256 i = 0; i < count; ++i) {
                anyBits |= ranked[i];
            }
            if (anyBits >> SQUARED_BITS != 0) shift = Math.log2(anyBits) + 1 - SQUARED_BITS;
            uint256 rest = 0;
            for (uint256 i = 0; i < count; ++i) {
                uint256 weight = ranked[i] >> shift;
                rest += weight * weight;
            }
            // From this size on u² exceeds `rest`, and then u itself does not matter.
            uint256 u = Math.min(ranked[count] >> shift, 1 << (SQUARED_BITS + 4));
            cap = Math.sqrt(Math.min((u * u + rest) / 2, rest));
        }
    }
}
