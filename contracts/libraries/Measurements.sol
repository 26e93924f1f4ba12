// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice The layout of what edges measure, as shares and once reconstructed: 8-byte words, a row
/// for each client. Row i holds |x_i|², two validity values, then |x_i − x_j|² for each j < i.
/// After the rows come each client's heading, and one word on the momentum; see `Course`. A rule's
/// `Cohort` has the rows alone.
library Measurements {
    /// @dev An honest direction has this length, up to rounding.
    uint256 internal constant UNIT = 2 ** 23 - 2 ** 15;
    uint256 private constant MIN_SQUARED_NORM = (2 ** 23 - 2 ** 16) ** 2;
    uint256 private constant MAX_SQUARED_NORM = (2 ** 23) ** 2;
    uint256 private constant P = 2 ** 61 - 1;

    /// @notice The bytes of a whole post: the rows, the headings and the momentum.
    function postSize(uint256 clients) internal pure returns (uint256) {
        unchecked {
            return size(clients) + 8 * clients + 8;
        }
    }

    /// @notice Client i's heading, in a whole post of `clients` rows.
    function heading(bytes calldata values, uint256 clients, uint256 i)
        internal
        pure
        returns (int256)
    {
        unchecked {
            uint256 word = uint64(bytes8(values[size(clients) + 8 * i:]));
            return int256(word > P / 2 ? word - P : word);
        }
    }

    /// @notice `Course.most` and `Course.slope`, from a whole post.
    function momentum(bytes calldata values) internal pure returns (uint16 most, uint24 slope) {
        uint256 word = uint64(bytes8(values[values.length - 8:]));
        return (uint16(word), uint24(word >> 16));
    }

    /// @notice The bytes that `clients` rows take, which is also where the next row starts.
    function size(uint256 clients) internal pure returns (uint256) {
        unchecked {
            return 4 * clients * (clients + 5);
        }
    }

    function squaredNorm(bytes calldata values, uint256 i) internal pure returns (uint256) {
        return uint64(bytes8(values[size(i):]));
    }

    function proofHolds(bytes calldata values, uint256 i) internal pure returns (bool) {
        return bytes16(values[size(i) + 8:]) == 0;
    }

    /// @notice The words |x_i − x_j|² for each j < i.
    function distancesToEarlier(bytes calldata values, uint256 i)
        internal
        pure
        returns (bytes calldata)
    {
        unchecked {
            return values[size(i) + 24:size(i + 1)];
        }
    }

    /// @notice Why client i must be rejected; empty if it is sound.
    function fault(bytes calldata values, uint256 i) internal pure returns (string memory) {
        if (!proofHolds(values, i)) return "wrap-around proof failed";
        uint256 squared = squaredNorm(values, i);
        if (squared < MIN_SQUARED_NORM) return "direction too short";
        return squared > MAX_SQUARED_NORM ? "direction too long" : "";
    }

    /// @notice Fills `row[j]` with |x_i − x_j|² for every j. `row` has one place for each client.
    function readDistances(bytes calldata values, uint256 i, uint256[] memory row) internal pure {
        uint256 start = size(i);
        assembly ("memory-safe") {
            let out := add(row, 32)
            let own := add(out, shl(5, i))
            // Earlier clients are side by side in row i.
            let at := add(add(values.offset, start), 24)
            for {} lt(out, own) { out := add(out, 32) } {
                mstore(out, shr(192, calldataload(at)))
                at := add(at, 8)
            }
            mstore(own, 0)
            // Later clients are in column i of their own rows, each a word longer than the last.
            let stride := add(24, shl(3, i))
            let end := add(row, shl(5, mload(row)))
            for {} iszero(gt(add(out, 32), end)) {} {
                out := add(out, 32)
                at := add(at, stride)
                stride := add(stride, 8)
                mstore(out, shr(192, calldataload(at)))
            }
        }
    }

    /// @notice The measurements of the clients at `positions` (ascending) alone.
    function keep(bytes calldata values, uint256[] memory positions)
        internal
        pure
        returns (bytes memory kept)
    {
        if (size(positions.length) == values.length) return values;
        kept = new bytes(size(positions.length));
        assembly ("memory-safe") {
            let out := add(kept, 32)
            let first := add(positions, 32)
            let end := add(first, shl(5, mload(positions)))
            for { let i := first } lt(i, end) { i := add(i, 32) } {
                let row := add(values.offset, shl(2, mul(mload(i), add(mload(i), 5))))
                calldatacopy(out, row, 24)
                out := add(out, 24)
                for { let j := first } lt(j, i) { j := add(j, 32) } {
                    calldatacopy(out, add(add(row, 24), shl(3, mload(j))), 8)
                    out := add(out, 8)
                }
            }
        }
    }
}
