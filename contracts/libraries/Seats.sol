// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice Stores a seating's members as a contract's code. That never changes, and one cold access
/// reads it all, where storage charges for every slot.
/// @dev After a STOP byte come two words for each edge (its account and its sealing key), then one
/// for each seat (its client's id, size and account, from bits 192, 160 and 0).
library Seats {
    error SeatsNotWritten();

    /// @notice Stores `words`, and gives the address to read them from.
    function write(uint256[] memory words) internal returns (address seats) {
        // PUSH2 length, DUP1, PUSH1 10, PUSH0, CODECOPY, PUSH0, RETURN: deploys what follows it.
        bytes memory code = abi.encodePacked(
            hex"61", uint16(32 * words.length + 1), hex"80600a5f395ff3", hex"00", words
        );
        assembly ("memory-safe") {
            seats := create(0, add(code, 32), mload(code))
        }
        if (seats == address(0)) revert SeatsNotWritten();
    }

    function wordAt(address seats, uint256 place) internal view returns (uint256 word) {
        assembly ("memory-safe") {
            extcodecopy(seats, 0, add(shl(5, place), 1), 32)
            word := mload(0)
        }
    }

    /// @notice How many words are stored.
    function length(address seats) internal view returns (uint256) {
        return seats.code.length / 32;
    }

    function edgeAccount(address seats, uint256 edge) internal view returns (address) {
        unchecked {
            return accountIn(wordAt(seats, 2 * edge));
        }
    }

    /// @notice The id, size and account of the client in `seat`, in a seating with `edges` edges.
    function clientWord(address seats, uint256 edges, uint256 seat)
        internal
        view
        returns (uint256)
    {
        unchecked {
            return wordAt(seats, 2 * edges + seat);
        }
    }

    function pack(uint256 id, uint32 size, address account) internal pure returns (uint256) {
        return (id << 192) | (uint256(size) << 160) | uint160(account);
    }

    function accountIn(uint256 word) internal pure returns (address) {
        return address(uint160(word));
    }

    function sizeIn(uint256 word) internal pure returns (uint32) {
        return uint32(word >> 160);
    }

    function idIn(uint256 word) internal pure returns (uint16) {
        return uint16(word >> 192);
    }
}
