// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";

/// @notice Where edges publish their sealing keys: on the roster for rounds, and on `Tallies` for
/// tallies.
abstract contract KeyAnnouncements {
    /// @notice The block of a `KeysAnnounced`, and the start of the hash of its round and keys.
    struct Announcement {
        uint64 blockNumber;
        bytes24 hash;
    }

    mapping(address edge => Announcement) private _announcements;

    event KeysAnnounced(address indexed edge, uint256 firstRound, bytes32[] keys);

    /// @notice Publishes the caller's sealing keys, one for each round from `firstRound` on, in
    /// place of its earlier ones. Anyone may, but only an edge's are ever read.
    /// @dev The keys are in the event alone, as storage would cost more.
    function announce(uint256 firstRound, bytes32[] calldata keys) external {
        bytes24 hash = bytes24(keccak256(abi.encodePacked(firstRound, keys)));
        _announcements[msg.sender] = Announcement(SafeCast.toUint64(block.number), hash);
        emit KeysAnnounced(msg.sender, firstRound, keys);
    }

    /// @notice Where to find each account's latest `KeysAnnounced`.
    function announcements(address[] calldata edges)
        external
        view
        returns (Announcement[] memory found)
    {
        found = new Announcement[](edges.length);
        for (uint256 i = 0; i < edges.length; ++i) {
            found[i] = _announcements[edges[i]];
        }
    }
}
