// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Ranks} from "./Ranks.sol";

/// @notice Limits how uneven the weights may be, so that no update stands out in the sum.
/// @dev With w₁ ≥ w₂ ≥ …, the weights after the first f + 1 must total at least 2·w₁. Then
/// whichever f clients are hostile, the others' weights total three times their largest.
library CrowdFloor {
    /// @dev The largest integer weight. With finer ones, lattice decoding could take a sum of three
    /// updates apart.
    uint256 internal constant MAX_WEIGHT = 2 ** 12;

    /// @notice Turns proportions into integer weights that meet the floor, in place. There must be
    /// at least `hostile + 3` of them, each below 2^192.
    /// @return met False when fewer than `hostile + 3` are positive; `weights` is then unusable.
    /// @return capped Whether the largest had to be lowered.
    function enforce(uint256[] memory weights, uint256 hostile)
        internal
        pure
        returns (bool met, bool capped)
    {
        uint256 largest;
        (largest, capped) = _cap(weights, hostile);
        if (largest == 0) return (false, false);
        unchecked {
            for (uint256 i = 0; i < weights.length; ++i) {
                weights[i] = (2 * MAX_WEIGHT * weights[i] + largest) / (2 * largest);
            }
        }
        (, bool cappedAfterRounding) = _cap(weights, hostile);
        return (true, capped || cappedAfterRounding);
    }

    /// @dev Lowers the largest weights to the greatest common cap that meets the floor.
    /// Let u be the largest weight after the first f + 1, and `rest` the sum of those after
    /// it. A cap c ≥ u needs u + rest ≥ 2c; a cap c < u lowers u too, and needs rest ≥ c.
    function _cap(uint256[] memory weights, uint256 hostile)
        private
        pure
        returns (uint256 largest, bool capped)
    {
        uint256 count = weights.length;
        uint256 total = 0;
        unchecked {
            for (uint256 i = 0; i < count; ++i) {
                uint256 weight = weights[i];
                total += weight;
                if (weight > largest) largest = weight;
            }
        }
        // The usual case: with such a total, the floor holds however the weights rank.
        if (total >= (hostile + 3) * largest) return (largest, false);

        uint256[] memory ranked = Ranks.copy(weights);
        uint256 rest = Ranks.sumWithoutLargest(ranked, hostile + 2);
        uint256 cap = Math.min((ranked[count - hostile - 2] + rest) / 2, rest);
        if (largest <= cap) return (largest, false);
        for (uint256 i = 0; i < count; ++i) {
            if (weights[i] > cap) weights[i] = cap;
        }
        return (cap, true);
    }
}
