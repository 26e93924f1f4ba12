// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Measurements} from "../../libraries/Measurements.sol";

/// @dev Cosines and fractions have 14 fractional bits.
uint256 constant BITS = 14;
uint256 constant FULL = 1 << BITS;

/// @param packed The cosines, in seven lanes of 36 bits to a word: word k of row i is at k·m + i.
/// @param nearness Each client's greatest cosine with another, plus 2.
struct Matrix {
    uint256[] packed;
    uint256[] nearness;
}

/// @param along Each direction's place along the axis, at some scale.
/// @param reach The size of the farthest place, plus 1.
/// @param weight The total of the weights under which the places have this `variance`.
struct Axis {
    int256[] along;
    uint256 reach;
    uint256 variance;
    uint256 weight;
}

/// @notice The cosines between a cohort's directions. `Plain.sol` has each block of assembly in
/// plain Solidity, and `fl_chain/protocol/cosines.py` is the twin.
library Cosines {
    uint256 private constant ITERATIONS = 3;
    /// @dev For unit vectors, cos = 1 − |x − y|² / 2. This is 2 · `Measurements.UNIT`² / `FULL`,
    /// spelled out for the assembly.
    uint256 private constant DISTANCE_PER_COSINE = 2 * 255 ** 2 * 2 ** 16;

    function read(bytes calldata values, uint256 count) internal pure returns (Matrix memory) {
        uint256[] memory packed = new uint256[](count * ((count + 6) / 7));
        uint256[] memory nearness = new uint256[](count);
        for (uint256 i = 0; i < count; ++i) {
            _readRow(Measurements.distancesToEarlier(values, i), packed, nearness);
        }
        return Matrix(packed, nearness);
    }

    /// @notice Each direction's inner product with a mix of those from `first` to before `end`. No
    /// part of the mix may exceed 1 in size.
    function times(Matrix memory self, int256[] memory mix, uint256 first, uint256 end)
        internal
        pure
        returns (int256[] memory products)
    {
        uint256[] memory words = self.packed;
        assembly ("memory-safe") {
            // With room for the last word's spare lanes.
            products := mload(0x40)
            mstore(products, mload(mix))
            let last := add(products, shl(5, mload(mix)))
            mstore(0x40, add(last, 224))
            // The matrix is symmetric, so a sum of multiples of its rows gives seven products a
            // word. A negative lane borrows from the next; starting each at 2^35 repays that, as a
            // hundred products of 28 bits stay below it.
            first := shl(5, first)
            for { let out := products } lt(out, last) { words := add(words, sub(last, products)) } {
                let lanes := 0x800000000800000000800000000800000000800000000800000000800000000
                // Two rows a step, as the loop costs as much as a product; first any odd one.
                let at := shl(5, end)
                if and(sub(at, first), 32) {
                    lanes := add(lanes, mul(mload(add(words, at)), mload(add(mix, at))))
                    at := sub(at, 32)
                }
                for {} sub(at, first) { at := sub(at, 32) } {
                    let product := mul(mload(add(words, at)), mload(add(mix, at)))
                    at := sub(at, 32)
                    product := add(product, mul(mload(add(words, at)), mload(add(mix, at))))
                    lanes := add(lanes, product)
                }
                for {} lanes { lanes := shr(36, lanes) } {
                    out := add(out, 32)
                    mstore(out, sub(and(lanes, 0xfffffffff), 0x800000000))
                }
            }
        }
    }

    /// @notice Finds the axis along which the directions vary most, under positive weights of at
    /// most 1. It is power iteration, from a trusted client that is most like some other.
    function topAxis(Matrix memory self, int256[] memory weights)
        internal
        pure
        returns (Axis memory)
    {
        unchecked {
            (uint256 first, uint256 total) = pivot(self.nearness, weights);
            int256[] memory mix = new int256[](weights.length);
            mix[first] = int256(FULL);
            int256[] memory along = times(self, mix, first, first + 1);
            (uint256 before, uint256 gain) = (1, 0);
            uint256 reach = centre(along, weights, total);
            for (uint256 step = 0; step < ITERATIONS; ++step) {
                scale(mix, along, weights, (1 << 32) / reach);
                if (step == ITERATIONS - 1) before = Math.max(positiveDot(mix, along), 1);
                gain = reach * FULL;
                along = times(self, mix, 0, mix.length);
                reach = centre(along, weights, total);
            }
            return Axis(along, reach, (positiveDot(mix, along) * gain) / (before * total), total);
        }
    }

    /// @notice Drops the last 14 bits of each value, and takes off their weighted mean.
    function centre(int256[] memory values, int256[] memory weights, uint256 total)
        internal
        pure
        returns (uint256 reach)
    {
        assembly ("memory-safe") {
            // Starting high keeps the sum positive, so that the division rounds down.
            let mean := shl(32, total)
            for { let at := shl(5, mload(values)) } at { at := sub(at, 32) } {
                mean := add(mean, mul(sar(14, mload(add(values, at))), mload(add(weights, at))))
            }
            mean := sub(div(mean, total), shl(32, 1))
            for { let at := add(values, shl(5, mload(values))) } sub(at, values) {} {
                let value := sub(sar(14, mload(at)), mean)
                mstore(at, value)
                if slt(value, 0) { value := sub(0, value) }
                if gt(value, reach) { reach := value }
                at := sub(at, 32)
            }
            reach := add(reach, 1)
        }
    }

    /// @notice Sets `out` to (`a` · `b` · `factor`) >> 32, entry by entry.
    function scale(int256[] memory out, int256[] memory a, int256[] memory b, uint256 factor)
        internal
        pure
    {
        assembly ("memory-safe") {
            for { let at := shl(5, mload(out)) } at { at := sub(at, 32) } {
                let product := mul(mload(add(a, at)), mload(add(b, at)))
                mstore(add(out, at), sar(32, mul(product, factor)))
            }
        }
    }

    /// @notice The inner product, or 0 if that is negative.
    function positiveDot(int256[] memory a, int256[] memory b) internal pure returns (uint256 sum) {
        assembly ("memory-safe") {
            for { let at := shl(5, mload(a)) } at { at := sub(at, 32) } {
                sum := add(sum, mul(mload(add(a, at)), mload(add(b, at))))
            }
            if slt(sum, 0) { sum := 0 }
        }
    }

    /// @notice The first position with the most weighted nearness, and the weights' total.
    function pivot(uint256[] memory nearness, int256[] memory weights)
        internal
        pure
        returns (uint256 position, uint256 total)
    {
        assembly ("memory-safe") {
            let most := 0
            for { let at := shl(5, mload(weights)) } at { at := sub(at, 32) } {
                let weight := mload(add(weights, at))
                total := add(total, weight)
                weight := mul(weight, mload(add(nearness, at)))
                if iszero(lt(weight, most)) {
                    most := weight
                    position := at
                }
            }
            position := sub(shr(5, position), 1)
        }
    }

    /// @dev Enters client i's cosines with itself and each earlier j, at (i, j) and at (j, i).
    function _readRow(bytes calldata distances, uint256[] memory packed, uint256[] memory nearness)
        private
        pure
    {
        assembly ("memory-safe") {
            // Offsets are 32 times a position, counted from 1 as in an array.
            let at := shl(2, distances.length)
            let first := sub(at, mod(at, 224))
            let lane := mul(36, shr(5, sub(at, first)))
            let column := add(packed, mul(div(first, 7), mload(nearness)))
            let source := sub(distances.offset, 8)
            packed := add(add(column, at), 32)
            // From j = i back to 0, shifting each cosine up, and storing them seven at a time.
            let lanes := 0x4000
            let greatest := 0
            for {} 1 { first := sub(first, 224) } {
                for {} gt(at, first) { at := sub(at, 32) } {
                    let cosine := shr(192, calldataload(add(source, shr(2, at))))
                    cosine := sub(0x4000, div(cosine, DISTANCE_PER_COSINE))
                    lanes := add(shl(36, lanes), cosine)
                    mstore(add(column, at), add(mload(add(column, at)), shl(lane, cosine)))
                    cosine := add(cosine, 0x8000)
                    if gt(cosine, greatest) { greatest := cosine }
                    if gt(cosine, mload(add(nearness, at))) { mstore(add(nearness, at), cosine) }
                }
                mstore(packed, lanes)
                if iszero(at) { break }
                packed := sub(packed, shl(5, mload(nearness)))
                lanes := 0
            }
            mstore(add(add(nearness, 32), shl(2, distances.length)), greatest)
        }
    }
}
