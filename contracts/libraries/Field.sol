// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice Vectors over the field of p = 2^61 − 1, packed as big-endian 8-byte words.
library Field {
    uint256 internal constant P = 2 ** 61 - 1;

    /// @dev 1 in each of a slot's four 64-bit lanes.
    uint256 private constant ONES = 1 + (1 << 64) + (1 << 128) + (1 << 192);
    uint256 private constant ABOVE_61_BITS = ONES * (7 << 61);

    /// @notice Whether every word is below p. The length must be a multiple of 8.
    function isCanonical(bytes calldata words) internal pure returns (bool) {
        uint256 seen;
        uint256 ones = ONES;
        assembly ("memory-safe") {
            // A word is below p exactly when both it and its successor fit 61 bits. A carry can
            // leave a lane only if that lane's own word already fails.
            let at := words.offset
            let tail := mod(words.length, 32)
            for { let end := add(at, sub(words.length, tail)) } lt(at, end) { at := add(at, 32) } {
                let lanes := calldataload(at)
                seen := or(seen, or(lanes, add(lanes, ones)))
            }
            // Shift out the bytes that follow the vector; with no tail, that is all 32.
            let last := shr(sub(256, shl(3, tail)), calldataload(at))
            seen := or(seen, or(last, add(last, ones)))
        }
        return seen & ABOVE_61_BITS == 0;
    }

    /// @notice The word at byte `offset` of a vector, or zero unless `chunk` holds it. `chunk` is
    /// the vector's part from byte `start` on. Offsets and lengths must be multiples of 8.
    function wordAt(bytes memory chunk, uint256 start, uint256 offset)
        internal
        pure
        returns (uint256 word)
    {
        unchecked {
            // An offset before the chunk wraps around, and so counts as one after it.
            offset -= start;
        }
        if (offset >= chunk.length) return 0;
        assembly ("memory-safe") {
            word := shr(192, mload(add(add(chunk, 32), offset)))
        }
    }

    /// @notice Σ factors[i] · vectors[i] mod p, for at most 64 canonical vectors of one length.
    function combine(bytes[] calldata vectors, uint256[] memory factors)
        internal
        pure
        returns (bytes memory sum)
    {
        sum = new bytes(vectors[0].length);
        // (calldata offset, factor) pairs, so that the inner loop decodes nothing.
        uint256[] memory terms = new uint256[](2 * vectors.length);
        for (uint256 i = 0; i < vectors.length; ++i) {
            bytes calldata vector = vectors[i];
            uint256 offset;
            assembly ("memory-safe") {
                offset := vector.offset
            }
            (terms[2 * i], terms[2 * i + 1]) = (offset, factors[i]);
        }
        _accumulate(sum, terms);
    }

    /// @dev Writes the combination to `sum`, four words a step, as two pairs of 128-bit lanes. A
    /// product takes 122 bits, which leaves room to add 64 of them. The last step may spill into
    /// the padding of `sum`, which Solidity allocates and never reads.
    function _accumulate(bytes memory sum, uint256[] memory terms) private pure {
        uint256 ones = ONES;
        assembly ("memory-safe") {
            let primes := 0x1fffffffffffffff00000000000000001fffffffffffffff
            let end := add(terms, shl(5, mload(terms)))
            for { let at := 0 } lt(at, mload(sum)) { at := add(at, 32) } {
                // The first term starts the sums, which spares a turn of the loop.
                let term := add(terms, 32)
                let low := calldataload(add(mload(term), at))
                let high := mul(and(shr(64, low), primes), mload(add(term, 32)))
                low := mul(and(low, primes), mload(add(term, 32)))
                for { term := add(term, 64) } lt(term, end) { term := add(term, 64) } {
                    let lanes := calldataload(add(mload(term), at))
                    let factor := mload(add(term, 32))
                    high := add(high, mul(and(shr(64, lanes), primes), factor))
                    low := add(low, mul(and(lanes, primes), factor))
                }
                // 2^61 ≡ 1, so add what lies above bit 61 (67 bits at most) to what lies below.
                let above := 0x7ffffffffffffffff0000000000000007ffffffffffffffff
                high := add(and(high, primes), and(shr(61, high), above))
                high := add(and(high, primes), and(shr(61, high), above))
                low := add(and(low, primes), and(shr(61, low), above))
                low := add(and(low, primes), and(shr(61, low), above))
                // Now below 2p. Subtract p where adding 1 would reach bit 61.
                let words := or(shl(64, high), low)
                words := add(words, and(shr(61, add(words, ones)), ones))
                mstore(add(add(sum, 32), at), and(words, or(shl(64, primes), primes)))
            }
        }
    }
}
