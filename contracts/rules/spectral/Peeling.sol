// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {BITS, FULL, Likeness, Likenesses} from "./Likeness.sol";

/// @notice Lowers the weights along the direction of most variance, again and again, and
/// blends the stages by how little variance each left. After CAF (Allouah, Guerraoui and Stephan,
/// 2025), which keeps only the best stage: a jump that an attacker can steer.
/// @dev Weights are at most 1 and projections below 2^22, so nothing here nears 2^192. The loops
/// are assembly only to drop bounds checks, which would triple their gas; each says what it does.
library Peeling {
    uint256 private constant PASSES = 4;

    /// @param leastTotal Weights that sum to no more than this are never kept.
    function peel(Likeness memory likeness, uint256[] memory weights, uint256 leastTotal)
        internal
        pure
        returns (uint256[] memory blend)
    {
        unchecked {
            blend = new uint256[](weights.length);
            uint256 total = 0;
            for (uint256 i = 0; i < weights.length; ++i) {
                total += weights[i];
            }
            for (uint256 pass = 0; pass < PASSES; ++pass) {
                (int256[] memory along, uint256 before) = _topDirection(likeness, weights, total);
                (uint256 spread, int256 skew) = _moments(along, weights);
                // The square of the variance along that direction.
                spread = (spread << (4 * BITS)) / (1 + before * total * total) + 1;
                _addMultiple(blend, 2 ** 128 / (spread * spread * total), weights);
                if (pass == PASSES - 1) break;
                (weights, total) = _cut(weights, along, skew > 0);
                if (total <= leastTotal) break;
            }
        }
    }

    /// @dev Two steps of power iteration, from the client with the most weighted energy.
    /// @return along Each client's projection on the direction.
    /// @return before The weighted sum of squares of the vector that the last step started from.
    function _topDirection(Likeness memory likeness, uint256[] memory weights, uint256 total)
        private
        pure
        returns (int256[] memory along, uint256 before)
    {
        along = new int256[](weights.length);
        uint256[] memory lifted = _pivotRow(likeness, weights, along);
        uint256 largest = _centre(along, lifted, weights, total);
        for (uint256 step = 0; step < 2; ++step) {
            uint256 factor = (FULL << 24) / (1 + largest);
            assembly ("memory-safe") {
                // Scales `along` to a largest size of 1, sums its weighted squares, and weighs it.
                before := 0
                for { let at := shl(5, mload(weights)) } at { at := sub(at, 32) } {
                    let value := sar(24, mul(mload(add(along, at)), factor))
                    let weighed := mul(value, mload(add(weights, at)))
                    before := add(before, mul(value, weighed))
                    mstore(add(along, at), sar(14, weighed))
                }
            }
            largest = _centre(along, Likenesses.multiply(likeness, along), weights, total);
        }
    }

    /// @dev Sets `mix` to the pivot alone, and gives its cosines.
    function _pivotRow(Likeness memory likeness, uint256[] memory weights, int256[] memory mix)
        private
        pure
        returns (uint256[] memory row)
    {
        uint256[] memory energy = likeness.energy;
        int256[][] memory cosines = likeness.cosines;
        assembly ("memory-safe") {
            // argmax(energy · weights), the first of equals
            let most := 0
            let pivot := 0
            for { let at := shl(5, mload(weights)) } at { at := sub(at, 32) } {
                let value := mul(mload(add(energy, at)), mload(add(weights, at)))
                if iszero(lt(value, most)) {
                    most := value
                    pivot := at
                }
            }
            mstore(add(mix, pivot), 0x4000)
            row := mload(add(cosines, pivot))
        }
    }

    /// @dev Replaces a mix of clients by each client's inner product with it, less the weighted
    /// mean of those, rounded down. `others` holds the products but for each client's own part.
    function _centre(
        int256[] memory mix,
        uint256[] memory others,
        uint256[] memory weights,
        uint256 total
    ) private pure returns (uint256 largest) {
        assembly ("memory-safe") {
            // Starting high keeps the sum positive.
            let mean := shl(25, total)
            for { let at := shl(5, mload(mix)) } at { at := sub(at, 32) } {
                let value := add(mload(add(mix, at)), mload(add(others, at)))
                mstore(add(mix, at), value)
                mean := add(mean, mul(value, mload(add(weights, at))))
            }
            mean := sub(div(mean, total), shl(25, 1))
            for { let at := add(mix, shl(5, mload(mix))) } sub(at, mix) { at := sub(at, 32) } {
                let value := sub(mload(at), mean)
                mstore(at, value)
                // One comparison, unsigned, tells whether |value| exceeds `largest`.
                if gt(add(value, largest), add(largest, largest)) {
                    largest := value
                    if slt(value, 0) { largest := sub(0, value) }
                }
            }
        }
    }

    function _addMultiple(uint256[] memory sum, uint256 factor, uint256[] memory values)
        private
        pure
    {
        assembly ("memory-safe") {
            for { let at := shl(5, mload(sum)) } at { at := sub(at, 32) } {
                mstore(add(sum, at), add(mload(add(sum, at)), mul(factor, mload(add(values, at)))))
            }
        }
    }

    /// @dev The weighted sums of squares and of cubes.
    function _moments(int256[] memory along, uint256[] memory weights)
        private
        pure
        returns (uint256 squares, int256 cubes)
    {
        assembly ("memory-safe") {
            for { let at := shl(5, mload(along)) } at { at := sub(at, 32) } {
                let value := mload(add(along, at))
                let square := mul(mul(value, value), mload(add(weights, at)))
                squares := add(squares, square)
                cubes := add(cubes, mul(square, value))
            }
        }
    }

    /// @dev Multiplies each weight by 1 − cut / (the deepest cut of any client with weight). A cut
    /// is the squared projection; four times that on the longer tail, where a minority lies.
    function _cut(uint256[] memory weights, int256[] memory along, bool tailIsPositive)
        private
        pure
        returns (uint256[] memory lowered, uint256 total)
    {
        lowered = new uint256[](weights.length);
        assembly ("memory-safe") {
            let deepest := 0
            for { let at := shl(5, mload(along)) } at { at := sub(at, 32) } {
                let value := mload(add(along, at))
                let cut := shl(shl(1, eq(sgt(value, 0), tailIsPositive)), mul(value, value))
                mstore(add(lowered, at), cut)
                if and(gt(cut, deepest), gt(mload(add(weights, at)), 0)) { deepest := cut }
            }
            deepest := add(deepest, 1)
            for { let at := shl(5, mload(along)) } at { at := sub(at, 32) } {
                // A cut beyond the deepest wraps, but only where the weight is already 0.
                let left := sub(deepest, mload(add(lowered, at)))
                let weight := div(mul(mload(add(weights, at)), left), deepest)
                mstore(add(lowered, at), weight)
                total := add(total, weight)
            }
        }
    }
}
