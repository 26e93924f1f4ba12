// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice Selection with a binary heap: unlike quickselect, no input makes it slow.
library Heap {
    /// @notice Reorders `values` so that its last `count` places hold the largest, ascending.
    /// `count` must not exceed the length.
    function moveLargestToEnd(uint256[] memory values, uint256 count) internal pure {
        assembly ("memory-safe") {
            // Places are byte offsets from `base`, the first at 32: the children of `place` are
            // then at 2·place and 2·place + 32. Lets `value` sink from `place` to where it belongs.
            function sink(base, place, last, value) {
                for { let child := shl(1, place) } iszero(gt(child, last)) {} {
                    let larger := mload(add(base, child))
                    if lt(child, last) {
                        let sibling := mload(add(add(base, child), 32))
                        if gt(sibling, larger) {
                            larger := sibling
                            child := add(child, 32)
                        }
                    }
                    if iszero(gt(larger, value)) { break }
                    mstore(add(base, place), larger)
                    place := child
                    child := shl(1, child)
                }
                mstore(add(base, place), value)
            }
            let last := shl(5, mload(values))
            for { let place := shl(5, shr(6, last)) } place { place := sub(place, 32) } {
                sink(values, place, last, mload(add(values, place)))
            }
            // Swap the root with the heap's last value, and shrink the heap past it.
            for {} count { count := sub(count, 1) } {
                let value := mload(add(values, last))
                let root := mload(add(values, 32))
                sink(values, 32, sub(last, 32), value)
                mstore(add(values, last), root)
                last := sub(last, 32)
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
        twin = new uint256[](values.length);
        assembly ("memory-safe") {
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
