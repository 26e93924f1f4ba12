// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Ranks} from "../../libraries/Ranks.sol";
import {BITS, FULL, Likeness, Likenesses} from "./Likeness.sol";

/// @param agreement 2 plus each client's mean cosine with the rest of the crowd.
/// @param usual The mean of that in the crowd, and `deviation` its deviation.
struct Crowd {
    uint256[] agreement;
    uint256 usual;
    uint256 deviation;
}

/// @notice Finds the clients that stand clear of the crowd, in norm or in agreement with it.
/// @dev Oddness is in 256ths of a deviation. No value here nears 2^128.
library Screen {
    /// @dev Within the first a client rejoins the crowd; beyond the second it is flagged.
    int256 private constant REJOIN = 896;
    int256 private constant FLAG = 1152;
    /// @dev No deviation counts as less than this: 0.004 in a cosine, 0.8% in a norm.
    uint256 private constant LEAST_DEVIATION = FULL >> 8;

    /// @param trusted How many clients, at least, must stay unflagged.
    /// @return scores Each outlier's distance in deviations, with 18 decimals; 0 for the others.
    /// @return crowd The clients that the outliers were last judged against.
    function outliers(Likeness memory likeness, uint256[] memory norms, uint256 trusted)
        internal
        pure
        returns (uint256[] memory scores, Crowd memory crowd)
    {
        unchecked {
            uint256[] memory sizes = _sizes(norms);
            // Medians first, which the hostile cannot move far; then the crowd's own moments.
            int256[] memory oddness = new int256[](norms.length);
            uint256[] memory everyone = _agreement(likeness, new uint256[](0));
            _addRoughOddness(oddness, everyone, Ranks.median(everyone), trusted, 1);
            _addRoughOddness(oddness, sizes, FULL, trusted, 2);
            (oddness,) = _oddness(likeness, sizes, _oddest(oddness, norms.length - trusted));
            uint256[] memory outsiders = _oddest(oddness, norms.length - trusted);

            (oddness, crowd) = _oddness(likeness, sizes, outsiders);
            _keepBeyond(REJOIN, oddness, outsiders);
            if (outsiders.length == 0) {
                crowd.agreement = everyone;
                (crowd.usual, crowd.deviation) = _moments(everyone, outsiders);
            } else if (outsiders.length != norms.length - trusted) {
                (oddness, crowd) = _oddness(likeness, sizes, outsiders); // the crowd has grown
            }
            _keepBeyond(FLAG, oddness, outsiders);
            scores = new uint256[](norms.length);
            for (uint256 k = 0; k < outsiders.length; ++k) {
                scores[outsiders[k]] = (uint256(oddness[outsiders[k]]) * 1e18) / 256;
            }
        }
    }

    /// @dev Each norm on a scale from 0 to 2, with the median at 1.
    function _sizes(uint256[] memory norms) private pure returns (uint256[] memory sizes) {
        unchecked {
            uint256 median = Ranks.median(norms);
            sizes = new uint256[](norms.length);
            for (uint256 i = 0; i < norms.length; ++i) {
                uint256 norm = norms[i];
                sizes[i] = (2 * FULL * norm) / (norm + median);
            }
        }
    }

    function _addRoughOddness(
        int256[] memory oddness,
        uint256[] memory values,
        uint256 median,
        uint256 trusted,
        uint256 times
    ) private pure {
        uint256[] memory gaps = new uint256[](values.length);
        assembly ("memory-safe") {
            // gaps = |values − median|
            for { let at := shl(5, mload(values)) } at { at := sub(at, 32) } {
                let gap := sub(mload(add(values, at)), median)
                if slt(gap, 0) { gap := sub(0, gap) }
                mstore(add(gaps, at), gap)
            }
        }
        uint256 spread = Ranks.smallest(gaps, trusted - 1) + LEAST_DEVIATION;
        assembly ("memory-safe") {
            // oddness += times · (256 · gaps / spread)
            for { let at := shl(5, mload(gaps)) } at { at := sub(at, 32) } {
                let place := add(oddness, at)
                let more := mul(times, div(shl(8, mload(add(gaps, at))), spread))
                mstore(place, add(mload(place), more))
            }
        }
    }

    /// @dev The `count` oddest clients; of equals, the later.
    function _oddest(int256[] memory oddness, uint256 count)
        private
        pure
        returns (uint256[] memory clients)
    {
        unchecked {
            uint256[] memory ranking = new uint256[](oddness.length);
            assembly ("memory-safe") {
                // ranking[i] = (oddness[i] + 2^64) << 8 | i
                for { let at := shl(5, mload(oddness)) } at { at := sub(at, 32) } {
                    let raised := add(mload(add(oddness, at)), shl(64, 1))
                    mstore(add(ranking, at), or(shl(8, raised), sub(shr(5, at), 1)))
                }
            }
            Ranks.moveLargestToEnd(ranking, count);
            clients = new uint256[](count);
            for (uint256 k = 0; k < count; ++k) {
                clients[k] = uint8(ranking[ranking.length - 1 - k]);
            }
        }
    }

    /// @dev Drops the `outsiders` within `limit`, widened for a small crowd's poor estimates.
    function _keepBeyond(int256 limit, int256[] memory oddness, uint256[] memory outsiders)
        private
        pure
    {
        unchecked {
            int256 size = int256(oddness.length - outsiders.length);
            limit = (limit * (size + 1)) / (size - 1);
            uint256 left = 0;
            for (uint256 k = 0; k < outsiders.length; ++k) {
                if (oddness[outsiders[k]] <= limit) continue;
                outsiders[left] = outsiders[k];
                ++left;
            }
            assembly ("memory-safe") {
                mstore(outsiders, left)
            }
        }
    }

    /// @dev How far a client's norm is from the crowd's, plus how far its agreement is below. An
    /// honest client that was left out soon has a larger norm, as the model fits its data less, but
    /// it then agrees more than the others do: the two cancel, and it gets back in.
    function _oddness(Likeness memory likeness, uint256[] memory sizes, uint256[] memory outsiders)
        private
        pure
        returns (int256[] memory oddness, Crowd memory crowd)
    {
        unchecked {
            oddness = new int256[](sizes.length);
            uint256[] memory agreement = _agreement(likeness, outsiders);
            (uint256 usual, uint256 unit) = _moments(agreement, outsiders);
            crowd = Crowd(agreement, usual, unit);
            (uint256 usualSize, uint256 sizeUnit) = _moments(sizes, outsiders);
            // Where clients resemble their nearest far more than the rest, the data is skewed, and
            // honest clients may lie far out.
            uint256 least = Math.max(likeness.typicalShared + 2 * FULL, usual) - usual;
            least = Math.max(LEAST_DEVIATION, (least * least) >> BITS);
            unit = 2 ** 32 / Math.max(unit, least);
            sizeUnit = 2 ** 32 / Math.max(sizeUnit, least);
            assembly ("memory-safe") {
                for { let at := shl(5, mload(sizes)) } at { at := sub(at, 32) } {
                    let gap := sub(mload(add(sizes, at)), usualSize)
                    if slt(gap, 0) { gap := sub(0, gap) }
                    gap := add(mul(gap, sizeUnit), mul(sub(usual, mload(add(agreement, at))), unit))
                    mstore(add(oddness, at), sar(24, gap))
                }
            }
        }
    }

    /// @dev 2 plus each client's mean cosine with the rest of the crowd.
    function _agreement(Likeness memory likeness, uint256[] memory outsiders)
        private
        pure
        returns (uint256[] memory agreement)
    {
        unchecked {
            int256[] memory crowd = new int256[](likeness.shared.length);
            uint256 size = crowd.length - outsiders.length;
            assembly ("memory-safe") {
                for { let at := add(crowd, shl(5, mload(crowd))) } sub(at, crowd) {} {
                    mstore(at, 0x4000)
                    at := sub(at, 32)
                }
            }
            for (uint256 k = 0; k < outsiders.length; ++k) {
                crowd[outsiders[k]] = 0;
            }
            agreement = Likenesses.multiply(likeness, crowd);
            assembly ("memory-safe") {
                // The sums come raised by 2^25. A member has one fewer other than an outsider.
                for { let at := shl(5, mload(crowd)) } at { at := sub(at, 32) } {
                    let others := sub(size, shr(14, mload(add(crowd, at))))
                    let sum := sub(mload(add(agreement, at)), 0x2000000)
                    mstore(add(agreement, at), div(add(sum, shl(15, others)), others))
                }
            }
        }
    }

    /// @dev The mean and the deviation of all but the `outsiders`.
    function _moments(uint256[] memory values, uint256[] memory outsiders)
        private
        pure
        returns (uint256 mean, uint256 deviation)
    {
        unchecked {
            uint256 sum = 0;
            uint256 squares = 0;
            assembly ("memory-safe") {
                for { let at := shl(5, mload(values)) } at { at := sub(at, 32) } {
                    let value := mload(add(values, at))
                    sum := add(sum, value)
                    squares := add(squares, mul(value, value))
                }
            }
            for (uint256 k = 0; k < outsiders.length; ++k) {
                uint256 value = values[outsiders[k]];
                (sum, squares) = (sum - value, squares - value * value);
            }
            uint256 size = values.length - outsiders.length;
            return (sum / size, Math.sqrt(size * squares - sum * sum) / size);
        }
    }
}
