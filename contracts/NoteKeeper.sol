// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IFederation} from "./IFederation.sol";
import {IRemembering, Notes} from "./IRemembering.sol";

/// @notice Stores what a public federation's rule remembers, by client id.
abstract contract NoteKeeper {
    /// @dev Each word has its top bit set, from deployment on for a first round's clients, as
    /// overwriting a slot costs less than filling an empty one.
    uint256 private constant USED = 1 << 255;
    uint256 private constant NOTE_LIMIT = 1 << 63;

    /// @notice Whether the rule is an `IRemembering`.
    bool public immutable REMEMBERS;

    uint256 private _common = USED;
    /// @dev Four clients' notes share a word.
    uint256[2 ** 14] private _notes;

    constructor(address rule, uint256 clients) {
        (bool answered, bytes memory answer) =
            rule.staticcall(abi.encodeCall(IRemembering.remembers, ()));
        REMEMBERS = answered && keccak256(answer) == keccak256(abi.encode(true));
        for (uint256 word = 0; REMEMBERS && 4 * word < clients; ++word) {
            _notes[word] = USED;
        }
    }

    /// @notice What the rule remembers, of the federation and of the clients with these ids.
    function notesOf(uint256[] memory ids) public view returns (Notes memory notes) {
        uint256[] memory found = new uint256[](ids.length);
        for (uint256 i = 0; i < ids.length; ++i) {
            uint256 id = ids[i];
            found[i] = (_notes[id >> 2] >> ((id & 3) << 6)) & (2 ** 63 - 1);
        }
        return Notes(_common % USED, found);
    }

    /// @dev Reverts if the notes break `IRemembering`'s limits.
    function _keep(uint256[] memory ids, Notes memory notes) internal {
        uint256[] memory written = notes.clients;
        uint256 anyBits = 0;
        if (written.length != ids.length) revert IFederation.BadVerdict();
        for (uint256 i = 0; i < ids.length; ++i) {
            (uint256 id, uint256 note) = (ids[i], written[i]);
            (uint256 shift, uint256 word) = ((id & 3) << 6, _notes[id >> 2]);
            _notes[id >> 2] = (word & ~((2 ** 64 - 1) << shift)) | (note << shift) | USED;
            anyBits |= note;
        }
        if (anyBits >= NOTE_LIMIT || notes.common >= USED) revert IFederation.BadVerdict();
        _common = notes.common | USED;
    }
}
