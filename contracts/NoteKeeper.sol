// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IFederation} from "./IFederation.sol";
import {IRemembering, Notes} from "./IRemembering.sol";

/// @notice Stores what a public federation's rule remembers, by client id.
abstract contract NoteKeeper {
    /// @dev Each word has its top bit set, from deployment on for a first round's clients, as
    /// overwriting a slot costs less than filling an empty one.
    uint256 private constant COMMON_USED = 1 << 255;
    uint64 private constant NOTE_USED = 1 << 63;

    /// @notice Whether the rule is an `IRemembering`.
    bool public immutable REMEMBERS;

    uint256 private _common = COMMON_USED;
    uint64[2 ** 16] private _notes;

    constructor(address rule, uint256 clients) {
        (bool answered, bytes memory answer) =
            rule.staticcall(abi.encodeCall(IRemembering.remembers, ()));
        REMEMBERS = answered && keccak256(answer) == keccak256(abi.encode(true));
        for (uint256 id = 0; REMEMBERS && id < clients; id += 4) {
            _notes[id] = NOTE_USED;
        }
    }

    /// @notice What the rule remembers, of the federation and of the clients with these ids.
    function notesOf(uint256[] memory ids) public view returns (Notes memory notes) {
        uint256[] memory found = new uint256[](ids.length);
        for (uint256 i = 0; i < ids.length; ++i) {
            found[i] = _notes[ids[i]] & ~NOTE_USED;
        }
        return Notes(_common % COMMON_USED, found);
    }

    /// @dev Reverts if the notes break `IRemembering`'s limits.
    function _keep(uint256[] memory ids, Notes memory notes) internal {
        uint256[] memory written = notes.clients;
        uint256 anyBits = 0;
        if (written.length != ids.length) revert IFederation.BadVerdict();
        for (uint256 i = 0; i < ids.length; ++i) {
            uint256 note = written[i];
            anyBits |= note;
            _notes[ids[i]] = uint64(note) | NOTE_USED;
        }
        if (anyBits >= NOTE_USED || notes.common >= COMMON_USED) revert IFederation.BadVerdict();
        _common = notes.common | COMMON_USED;
    }
}
