// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IRule} from "./IRule.sol";

/// @notice The terms that no amendment can change.
/// @param colluding How many edges may pool what they see (t).
/// @param faulty How many of those may also lie or vanish (e).
/// @param maxNorm Every declared norm lies below this, with 18 decimals.
struct Charter {
    uint8 colluding;
    uint8 faulty;
    uint96 maxNorm;
    IRule rule;
}

/// @notice The terms that the owner may amend.
/// @param hostile How many of a round's clients may be hostile (f).
/// @param invited The most clients in a round. Where more are enrolled, each round's are drawn.
/// @param uploadSeconds From a round's start until edges stop taking uploads.
/// @param relaySeconds From then until recording ends, and again until attesting does.
/// @param resolveSeconds From the seal until a round without weights may be aborted.
/// @param models No round starts once this many models are committed.
struct Terms {
    uint8 hostile;
    uint8 invited;
    uint32 uploadSeconds;
    uint32 relaySeconds;
    uint32 resolveSeconds;
    uint32 models;
}

/// @notice An edge's keys.
/// @param sealingKey Its long-term X25519 key. Only version 1's rounds use it: see `announce`.
struct Edge {
    address account;
    bytes32 sealingKey;
}

/// @notice An enrolled client.
/// @param id Its number, counted from 0 in the order of enrolment. A change of key keeps it.
/// @param size How much it counts under the rule `mean`. The owner sets it, never the client.
struct Client {
    uint16 id;
    address account;
    uint32 size;
}

/// @notice The owner's change to the terms and the members. It must leave them valid.
/// @param edges All the edges, changed or not.
/// @param clients New ones, with the next ids in order, and enrolled ones with a new key or size.
/// @param removed The ids of clients that leave.
/// @param settings The parties' training settings, as JSON. The contracts never read them.
struct Amendment {
    Terms terms;
    Edge[] edges;
    Client[] clients;
    uint16[] removed;
    bytes settings;
}

/// @notice The terms and the members of one or more rounds. It never changes.
/// @param seats Where `Seats` keeps the members. A client's index there is its seat.
/// @param minClients The fewest accepted clients whose sum may be opened.
struct Seating {
    address seats;
    uint8 clients;
    uint8 edges;
    uint8 minClients;
    Terms terms;
}

/// @notice What a roster asks of the contracts that it serves. Their own interfaces import it.
interface IServed {
    // solhint-disable func-name-mixedcase
    function ROSTER() external view returns (address);
    function PREDECESSOR() external view returns (address);
    // solhint-enable func-name-mixedcase
}

/// @notice The types, events and errors of `Roster`.
interface IRoster {
    /// @notice A client, and in how many rounds it was flagged and rejected. The counts are for
    /// people to read. No rule sees them, as being an outlier is not punished.
    /// @param place Its place in the list of the enrolled, from 1. It is 0 once it is removed.
    struct Member {
        address account;
        uint32 size;
        uint24 flagged;
        uint24 rejected;
        uint16 place;
    }

    /// @notice Where a seating came from, so that a party can check it against its own file.
    /// @param amendment The one that left the enrolment from which its clients came.
    /// @param enrolled How many clients that enrolment has.
    /// @param settingsHash The start of the Keccak hash of the settings that hold for it.
    struct Origin {
        uint32 amendment;
        uint16 enrolled;
        bytes24 settingsHash;
    }

    // From these three events alone, anyone can work out every seating.
    event Chartered(Charter charter, string ruleName);
    event Serving(address federation, address watermarks);
    event Amended(uint256 indexed seating, Amendment amendment);
    event ServingTallies(address tallies);
    event Retired(address successor);

    error BadEdgeCount(uint256 edges, uint256 colluding, uint256 faulty);
    error BadClientCount(uint256 clients, uint256 hostile);
    error TooManySeeds(uint256 seeds);
    error BadMember(address account);
    error NotEnrolled(uint256 id);
    error ZeroLimit();
    error AlreadyServing(address federation);
    error AlreadyRetired(address successor);
    error WrongPredecessor(address taken, address named);
    error NotTheFederation(address account);
}
