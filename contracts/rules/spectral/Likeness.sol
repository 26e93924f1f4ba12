// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Ranks} from "../../libraries/Ranks.sol";
import {Measurements} from "../../libraries/Measurements.sol";

/// @dev The spectral rule's numbers have 14 fractional bits.
uint256 constant BITS = 14;
uint256 constant FULL = 1 << BITS;

/// @notice How alike the clients' directions are.
/// @param cosines Of each pair, with 0 on the diagonal.
/// @param shared The squared length of the part of a direction that others share, judged by the
/// nearest of them. The rest may be noise, added to hide behind.
/// @param lowShared The (f + 1)th smallest of those. Copying a client raises two, so f copiers can
/// move the median, but not this.
/// @param echoes How many clients a client stands for: the sum, over itself and those it agrees
/// with, of the eighth power of the cosine between the shared parts alone.
/// @param energy The sum of its squared cosines.
/// @param packed `cosines`, six to a word: word k of row i is at k·m + i.
struct Likeness {
    int256[][] cosines;
    uint256[] shared;
    uint256 typicalShared;
    uint256 lowShared;
    uint256[] echoes;
    uint256[] energy;
    uint256[] packed;
}

library Likenesses {
    /// @dev For unit vectors, cos = 1 − |x − y|² / 2.
    uint256 private constant DISTANCE_PER_COSINE = (2 * Measurements.UNIT ** 2) >> BITS;
    /// @dev 2^39 in each of six 40-bit lanes.
    uint256 private constant LANE_MIDDLES =
        0x800000000080000000008000000000800000000080000000008000000000;

    function measure(bytes calldata values, uint256 count, uint256 trusted)
        internal
        pure
        returns (Likeness memory self)
    {
        self.cosines = _cosines(values, count);
        self.shared = new uint256[](count);
        self.echoes = new uint256[](count);
        self.energy = new uint256[](count);
        unchecked {
            self.packed = new uint256[](count * ((count + 5) / 6));
            uint256[] memory inverses = new uint256[](count);
            for (uint256 i = 0; i < count; ++i) {
                _survey(self, i);
                inverses[i] = (1 << 24) / self.shared[i];
                _addEchoes(self, inverses, i);
            }
            for (uint256 i = 0; i < count; ++i) {
                self.echoes[i] = FULL + (self.echoes[i] >> (3 * BITS));
            }
        }
        self.typicalShared = Ranks.median(self.shared);
        self.lowShared = Ranks.smallest(self.shared, count - trusted);
    }

    /// @notice (`cosines` · `mix` + 2^39) >> BITS. No value of `mix` may exceed 1 in size.
    function multiply(Likeness memory self, int256[] memory mix)
        internal
        pure
        returns (uint256[] memory lifted)
    {
        uint256[] memory words = self.packed;
        // Room for the last word's spare lanes, which the length then leaves out.
        lifted = new uint256[](mix.length + 5);
        assembly ("memory-safe") {
            // The matrix is symmetric, so a sum of multiples of its rows gives six products a
            // word. A negative lane borrows from the next; starting each at 2^39 repays that, as
            // 100 products of 28 bits stay below 2^35.
            let size := shl(5, mload(mix))
            let end := add(lifted, size)
            for { let out := lifted } lt(out, end) { out := add(out, 192) } {
                let lanes := LANE_MIDDLES
                // Two rows a step, as the loop costs as much as a product; first any odd one.
                let at := size
                if and(at, 32) {
                    lanes := add(lanes, mul(mload(add(words, at)), mload(add(mix, at))))
                    at := sub(at, 32)
                }
                for {} at { at := sub(at, 32) } {
                    let first := mul(mload(add(words, at)), mload(add(mix, at)))
                    at := sub(at, 32)
                    lanes := add(add(first, mul(mload(add(words, at)), mload(add(mix, at)))), lanes)
                }
                mstore(add(out, 32), and(shr(14, lanes), 0x3ffffff))
                mstore(add(out, 64), and(shr(54, lanes), 0x3ffffff))
                mstore(add(out, 96), and(shr(94, lanes), 0x3ffffff))
                mstore(add(out, 128), and(shr(134, lanes), 0x3ffffff))
                mstore(add(out, 160), and(shr(174, lanes), 0x3ffffff))
                mstore(add(out, 192), and(shr(214, lanes), 0x3ffffff))
                words := add(words, size)
            }
            mstore(lifted, mload(mix))
        }
    }

    function _cosines(bytes calldata values, uint256 count)
        private
        pure
        returns (int256[][] memory cosines)
    {
        cosines = new int256[][](count);
        uint256 divisor = DISTANCE_PER_COSINE;
        for (uint256 i = 0; i < count; ++i) {
            int256[] memory row = cosines[i] = new int256[](count);
            bytes calldata distances = Measurements.distancesToEarlier(values, i);
            assembly ("memory-safe") {
                // cosines[i][j] = cosines[j][i] = 1 − distances[j] / divisor
                let column := shl(5, add(i, 1))
                let beforeFirst := sub(distances.offset, 8)
                for { let at := shl(5, i) } at { at := sub(at, 32) } {
                    let distance := shr(192, calldataload(add(beforeFirst, shr(2, at))))
                    let cosine := sub(0x4000, div(distance, divisor))
                    mstore(add(row, at), cosine)
                    mstore(add(mload(add(cosines, at)), column), cosine)
                }
            }
        }
    }

    /// @dev In one pass, packs row i and finds its energy and its extremes.
    function _survey(Likeness memory self, uint256 i) private pure {
        int256[] memory row = self.cosines[i];
        uint256[] memory word = self.packed;
        uint256 energy;
        int256 highest;
        int256 lowest;
        assembly ("memory-safe") {
            word := add(word, shl(5, add(i, 1)))
            let size := shl(5, mload(row))
            for { let end := add(row, size) } lt(row, end) { row := add(row, 192) } {
                // From the word's last entry back to its first, shifting each one up.
                let at := add(row, 192)
                if gt(at, end) { at := end }
                let lanes := 0
                for {} sub(at, row) { at := sub(at, 32) } {
                    let cosine := mload(at)
                    lanes := add(shl(40, lanes), cosine)
                    energy := add(energy, mul(cosine, cosine))
                    // Unsigned, so one comparison tells that it lies outside the range so far.
                    if gt(sub(cosine, lowest), sub(highest, lowest)) {
                        switch sgt(cosine, 0)
                        case 1 { highest := cosine }
                        default { lowest := cosine }
                    }
                }
                mstore(word, lanes)
                word := add(word, size)
            }
        }
        self.energy[i] = energy;
        // A client that resembles nobody may still oppose someone.
        unchecked {
            self.shared[i] = Math.max(uint256(highest), (3 * uint256(-lowest)) / 10) + 2;
        }
    }

    /// @dev Adds (cos² / (shared_i · shared_j))⁴ to both clients, for each j < i that agrees.
    function _addEchoes(Likeness memory self, uint256[] memory inverses, uint256 i) private pure {
        int256[] memory row = self.cosines[i];
        uint256[] memory echoes = self.echoes;
        uint256 own = inverses[i];
        uint256 sum;
        assembly ("memory-safe") {
            for { let at := shl(5, i) } at { at := sub(at, 32) } {
                let echo := mload(add(row, at))
                if sgt(echo, 0) {
                    echo := shr(34, mul(mul(mul(echo, echo), own), mload(add(inverses, at))))
                    echo := mul(echo, echo)
                    echo := mul(echo, echo)
                    sum := add(sum, echo)
                    mstore(add(echoes, at), add(mload(add(echoes, at)), echo))
                }
            }
        }
        echoes[i] = sum;
    }
}
