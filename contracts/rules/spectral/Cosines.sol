// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Measurements} from "../../libraries/Measurements.sol";

/// @dev Cosines and fractions have 14 fractional bits.
uint256 constant BITS = 14;
uint256 constant FULL = 1 << BITS;

/// @param packed The cosines, in six lanes of 40 bits to a word: word k of row i is at k·m + i.
/// @param energy The sum of the squares in each row.
struct Matrix {
    uint256[] packed;
    uint256[] energy;
}

/// @notice The cosines between a cohort's directions. `Plain.sol` has each block of assembly in
/// plain Solidity, and `fl_chain/protocol/cosines.py` is the twin.
library Cosines {
    uint256 private constant ITERATIONS = 3;
    /// @dev For unit vectors, cos = 1 − |x − y|² / 2.
    uint256 private constant DISTANCE_PER_COSINE = (2 * Measurements.UNIT ** 2) >> BITS;

    function read(bytes calldata values, uint256 count) internal pure returns (Matrix memory) {
        uint256[] memory packed = new uint256[](count * ((count + 5) / 6));
        uint256[] memory energy = new uint256[](count);
        uint256[] memory row = new uint256[](count);
        for (uint256 i = 0; i < count; ++i) {
            Measurements.readDistances(values, i, row);
            energy[i] = _packRow(row, packed, i);
        }
        return Matrix(packed, energy);
    }

    /// @notice Each direction's inner product with a mix of them all. No part of the mix may
    /// exceed 1 in size.
    function times(Matrix memory self, int256[] memory mix)
        internal
        pure
        returns (int256[] memory products)
    {
        uint256[] memory words = self.packed;
        // Room for the last word's spare lanes, which the length then leaves out.
        products = new int256[](mix.length + 5);
        assembly ("memory-safe") {
            // The matrix is symmetric, so a sum of multiples of its rows gives six products a
            // word. A negative lane borrows from the next; starting each at 2^39 repays that.
            let size := shl(5, mload(mix))
            for { let out := products } lt(out, add(products, size)) {} {
                let lanes := 0x800000000080000000008000000000800000000080000000008000000000
                for { let at := size } at { at := sub(at, 32) } {
                    lanes := add(lanes, mul(mload(add(words, at)), mload(add(mix, at))))
                }
                for {} lanes { lanes := shr(40, lanes) } {
                    out := add(out, 32)
                    mstore(out, sub(and(lanes, 0xffffffffff), 0x8000000000))
                }
                words := add(words, size)
            }
            mstore(products, mload(mix))
        }
    }

    /// @notice Finds the axis along which the directions vary most, under positive weights of at
    /// most 1. It is power iteration, from the client with the most weighted energy.
    /// @return along Each direction's place along the axis, at some scale.
    /// @return reach The size of the farthest place, plus 1.
    function topAxis(Matrix memory self, int256[] memory weights)
        internal
        pure
        returns (int256[] memory along, uint256 reach, uint256 variance)
    {
        unchecked {
            (int256[] memory mix, uint256 total) = _pivot(self.energy, weights);
            along = times(self, mix);
            reach = centre(along, weights, total);
            uint256 before;
            for (uint256 step = 0; step < ITERATIONS; ++step) {
                scale(mix, along, weights, (1 << 32) / reach);
                if (step == ITERATIONS - 1) before = Math.max(positiveDot(mix, along), 1);
                variance = reach * FULL;
                along = times(self, mix);
                reach = centre(along, weights, total);
            }
            variance = (positiveDot(mix, along) * variance) / (before * total);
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

    /// @dev A mix of the pivot alone, which is the first of equals; and the weights' total.
    function _pivot(uint256[] memory energy, int256[] memory weights)
        private
        pure
        returns (int256[] memory mix, uint256 total)
    {
        unchecked {
            (uint256 pivot, uint256 most) = (0, 0);
            for (uint256 i = 0; i < weights.length; ++i) {
                uint256 weight = uint256(weights[i]);
                total += weight;
                weight *= energy[i];
                if (weight > most) (pivot, most) = (i, weight);
            }
            mix = new int256[](weights.length);
            mix[pivot] = int256(FULL);
        }
    }

    /// @dev Turns row i's squared distances into its words of `packed`, and gives its energy.
    function _packRow(uint256[] memory row, uint256[] memory word, uint256 i)
        private
        pure
        returns (uint256 energy)
    {
        uint256 divisor = DISTANCE_PER_COSINE;
        assembly ("memory-safe") {
            word := add(word, shl(5, add(i, 1)))
            let size := shl(5, mload(row))
            for { let end := add(row, size) } lt(row, end) { row := add(row, 192) } {
                // From the word's last entry back to its first, shifting each one up.
                let at := add(row, 192)
                if gt(at, end) { at := end }
                let lanes := 0
                for {} sub(at, row) { at := sub(at, 32) } {
                    let cosine := sub(0x4000, div(mload(at), divisor))
                    lanes := add(shl(40, lanes), cosine)
                    energy := add(energy, mul(cosine, cosine))
                }
                mstore(word, lanes)
                word := add(word, size)
            }
        }
    }
}
