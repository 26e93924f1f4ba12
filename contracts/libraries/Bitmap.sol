// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice Sets of seats or edges: member i is bit i.
library Bitmap {
    function has(uint256 set, uint256 member) internal pure returns (bool) {
        return (set >> member) & 1 == 1;
    }

    /// @notice The set of the members from 0 to `total` − 1.
    function everyone(uint256 total) internal pure returns (uint256) {
        return (1 << total) - 1;
    }

    /// @notice Counts the members, of which there must be fewer than 256.
    /// @dev Sums the bits in pairs, nibbles and bytes, then sums the bytes.
    function count(uint256 set) internal pure returns (uint256) {
        unchecked {
            set -= (set >> 1) & (type(uint256).max / 3);
            set = (set & (type(uint256).max / 5)) + ((set >> 2) & (type(uint256).max / 5));
            set = (set + (set >> 4)) & (type(uint256).max / 17);
            return (set * (type(uint256).max / 255)) >> 248;
        }
    }

    /// @notice Lists the members, in ascending order.
    function members(uint256 set) internal pure returns (uint256[] memory list) {
        list = new uint256[](count(set));
        uint256 found = 0;
        unchecked {
            for (uint256 member = 0; set != 0; (++member, set >>= 1)) {
                if (set & 1 == 0) continue;
                list[found] = member;
                ++found;
            }
        }
    }
}
