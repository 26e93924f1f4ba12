// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice Hoare's selection. Its pivots follow from the values' hash, so that no client can
/// arrange for poor ones.
library Ranks {
    /// @notice Reorders `values` so that its last `count` places hold the largest, the least of
    /// them first. `count` must not exceed the length.
    function moveLargestToEnd(uint256[] memory values, uint256 count) internal pure {
        if (count == 0) return;
        assembly ("memory-safe") {
            // Leaves at most `pivot` up to `down`, at least that from `up` on, and equals between.
            function partition(first, last, pivot) -> up, down {
                up := first
                down := last
                for {} iszero(gt(up, down)) {} {
                    for {} lt(mload(up), pivot) {} { up := add(up, 32) }
                    for {} gt(mload(down), pivot) {} { down := sub(down, 32) }
                    if gt(up, down) { break }
                    let larger := mload(up)
                    mstore(up, mload(down))
                    mstore(down, larger)
                    up := add(up, 32)
                    down := sub(down, 32)
                }
            }
            let first := add(values, 32)
            let last := add(values, shl(5, mload(values)))
            let wanted := sub(add(last, 32), shl(5, count))
            let chance := keccak256(first, sub(last, values))
            for {} lt(first, last) { chance := mul(chance, 0x9e3779b97f4a7c15) } {
                let place := mod(shl(5, shr(128, chance)), add(sub(last, first), 32))
                let up, down := partition(first, last, mload(add(first, place)))
                if lt(down, wanted) { first := up }
                if lt(wanted, up) { last := down }
            }
        }
    }

    /// @notice The value at `rank` in ascending order, from 0. Leaves `values` as it is.
    function smallest(uint256[] memory values, uint256 rank) internal pure returns (uint256) {
        uint256[] memory ranked = copy(values);
        moveLargestToEnd(ranked, values.length - rank);
        return ranked[rank];
    }

    /// @notice The upper one, of an even count.
    function median(uint256[] memory values) internal pure returns (uint256) {
        return smallest(values, values.length / 2);
    }

    function copy(uint256[] memory values) internal pure returns (uint256[] memory twin) {
        assembly ("memory-safe") {
            twin := mload(0x40)
            mstore(twin, mload(values))
            mstore(0x40, add(twin, shl(5, add(mload(values), 1))))
            for { let at := shl(5, mload(values)) } at { at := sub(at, 32) } {
                mstore(add(twin, at), mload(add(values, at)))
            }
        }
    }

    /// @notice The sum of all but the `count` largest, which `moveLargestToEnd` sets aside.
    /// The sum must fit 256 bits.
    function sumWithoutLargest(uint256[] memory values, uint256 count)
        internal
        pure
        returns (uint256 sum)
    {
        moveLargestToEnd(values, count);
        assembly ("memory-safe") {
            let at := add(values, shl(5, sub(mload(values), count)))
            for {} gt(at, values) { at := sub(at, 32) } { sum := add(sum, mload(at)) }
        }
    }
}
