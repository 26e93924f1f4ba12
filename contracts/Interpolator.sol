// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IAggregation} from "./IAggregation.sol";
import {Bitmap} from "./libraries/Bitmap.sol";
import {Lagrange} from "./libraries/Lagrange.sol";
import {RawBytes} from "./libraries/RawBytes.sol";

/// @notice Checks that edges' posts agree, and reconstructs the measurements from them.
/// @dev `Federation` creates it, and keeps this arithmetic here to stay within EIP-170. It has no
/// storage and trusts its arguments, so anyone may call it and no call can affect a round.
///
/// `posted[k]` is always the hash of what edge k posted for the agreement's chunk. It is zero, or
/// beyond the end, for an edge that posted nothing.
contract Interpolator {
    using Bitmap for uint256;

    /// @dev 2t + 1, the count of posts that fix a polynomial.
    uint256 private immutable BASIS;
    /// @dev e, the count of further posts that must lie on it.
    uint256 private immutable WITNESSES;

    constructor(uint256 colluding, uint256 faulty) {
        (BASIS, WITNESSES) = (2 * colluding + 1, faulty);
    }

    /// @notice Reconstructs one chunk of the measurements, and returns it as raw bytes. Reverts
    /// unless the posts agree.
    function reconstruct(IAggregation.Agreement calldata agreed, bytes32[] calldata posted)
        external
        view
    {
        _checkAgreement(agreed, posted);
        RawBytes.reply(Lagrange.secrets(agreed.edges, agreed.shares));
    }

    /// @notice Says whether the post of `edge` lies on the polynomial that the agreeing posts fix.
    /// Reverts unless they do agree, and `edge` has posted.
    function fits(IAggregation.Agreement calldata agreed, bytes32[] calldata posted, uint256 edge)
        external
        view
        returns (bool)
    {
        _checkAgreement(agreed, posted);
        return _fits(agreed, posted, edge);
    }

    /// @dev Reverts unless 2t + 1 + e distinct edges' posts lie on one polynomial. At most e of
    /// them are wrong, so 2t + 1 honest ones lie on it, and it is the true one.
    function _checkAgreement(IAggregation.Agreement calldata agreed, bytes32[] calldata posted)
        private
        view
    {
        (uint8[] calldata edges, uint8[] calldata witnesses) = (agreed.edges, agreed.witnesses);
        if (edges.length != BASIS || agreed.shares.length != BASIS || witnesses.length != WITNESSES)
        {
            revert IAggregation.WrongEdgeCount(edges.length, witnesses.length);
        }

        uint256 seen = 0;
        for (uint256 i = 0; i < BASIS; ++i) {
            seen = _addDistinct(seen, edges[i]);
            (bytes32 given, bytes32 expected) =
                (keccak256(agreed.shares[i]), _postOf(posted, edges[i]));
            if (given != expected) revert IAggregation.WrongHash(given, expected);
        }
        for (uint256 i = 0; i < WITNESSES; ++i) {
            seen = _addDistinct(seen, witnesses[i]);
            if (!_fits(agreed, posted, witnesses[i])) {
                revert IAggregation.SharesDisagree(witnesses[i]);
            }
        }
    }

    function _fits(IAggregation.Agreement calldata agreed, bytes32[] calldata posted, uint256 edge)
        private
        view
        returns (bool)
    {
        bytes32 post = _postOf(posted, edge);
        return keccak256(Lagrange.sharesOf(agreed.edges, agreed.shares, edge)) == post;
    }

    function _postOf(bytes32[] calldata posted, uint256 edge) private pure returns (bytes32) {
        if (edge >= posted.length || posted[edge] == 0) revert IAggregation.NotPosted(edge);
        return posted[edge];
    }

    function _addDistinct(uint256 edges, uint256 edge) private pure returns (uint256) {
        if (edges.has(edge)) revert IAggregation.RepeatedEdge(edge);
        return edges | (1 << edge);
    }
}
