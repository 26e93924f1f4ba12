// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice Passes long byte strings between contracts as they are, without ABI encoding.
/// @dev Shanghai has no instruction to copy memory, so Solidity's own calls and returns copy a word
/// at a time. For the measurements of 20 clients, each such copy costs about 5,000 gas.
library RawBytes {
    /// @notice Static-calls `target` with `request`, and gives all that it returned. A revert is
    /// passed on as it is. An account without code returns nothing.
    function read(address target, bytes memory request)
        internal
        view
        returns (bytes memory answer)
    {
        assembly ("memory-safe") {
            let succeeded := staticcall(gas(), target, add(request, 32), mload(request), 0, 0)
            // Copy what came back to free memory, after a word for its length.
            answer := mload(0x40)
            mstore(answer, returndatasize())
            returndatacopy(add(answer, 32), 0, returndatasize())
            if iszero(succeeded) { revert(add(answer, 32), returndatasize()) }
            // Allocate the length and the bytes, rounded up to whole words.
            mstore(0x40, add(answer, and(add(returndatasize(), 63), not(31))))
        }
    }

    /// @notice Ends the current external call, which returns exactly `answer`.
    function reply(bytes memory answer) internal pure {
        assembly ("memory-safe") {
            return(add(answer, 32), mload(answer))
        }
    }
}
