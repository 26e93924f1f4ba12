// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IRounds} from "./IRounds.sol";

/// @notice A sealed federation: `IRounds` on padded distances. Each edge takes the pads off and
/// runs the rule itself, and e + 1 equal votes fix the verdict. The chain shows who was rejected
/// and flagged, and only commitments to the rest.
interface ISealedFederation is IRounds {
    /// @notice An edge's verdict. Clients whose proofs failed are in none of its sets: the contract
    /// has rejected those itself.
    /// @param tooShort The seats rejected for their direction's length, as are `tooLong`.
    /// @param weightsHash A salted commitment to the weights, the step and the scores. Zero asks to
    /// abort the round.
    /// @param nextMemory A salted commitment to the rule's memory after this round.
    struct Ballot {
        uint128 tooShort;
        uint128 tooLong;
        uint128 flagged;
        bytes32 weightsHash;
        bytes32 nextMemory;
    }

    /// @notice What an edge needs beyond `status`.
    /// @param memoryHash The commitment to the rule's memory. Zero stands for an empty memory.
    /// @param previousModel The model that the last committed round trained on.
    /// @param judged The edges that have voted on the current round's verdict.
    /// @param resetVotes The edges that have asked, since that round ended, to reset the memory.
    struct SealedStatus {
        bytes32 memoryHash;
        bytes32 previousModel;
        uint64 judged;
        uint64 resetVotes;
    }

    event VerdictVoted(uint256 indexed round, uint256 indexed edge, bytes32 ballotHash);
    /// @notice Ends the vote. `ClientRejected` and `ClientFlagged` give the ballot's sets.
    event VerdictFixed(
        uint256 indexed round,
        bytes32 ballotHash,
        bytes32 weightsHash,
        bytes32 memoryHash,
        bytes32 nextMemory
    );
    event MemoryResetVoted(uint256 indexed round, uint256 indexed edge);
    event MemoryReset(uint256 indexed round);

    error BadBallot();

    /// @notice Votes for the verdict that the calling edge worked out. Each edge may once. With the
    /// vote that makes e + 1 equal ones, every edge that voted otherwise is named.
    /// @dev The three hashes say what the edge judged, and the call reverts if any is not the
    /// round's. So a reorganisation cannot make an honest edge's vote a wrong one.
    /// @param inputs The status's `seats`, chained with the hash of each reconstructed chunk.
    function voteVerdict(
        uint256 number,
        bytes32 seal,
        bytes32 memoryHash,
        bytes32 inputs,
        Ballot calldata ballot
    ) external;

    /// @notice Asks, between rounds, to empty a memory that the edges have lost. Each edge may once
    /// after each round, and e + 1 such votes empty it.
    function voteReset(uint256 number, bytes32 memoryHash) external;

    function sealedStatus() external view returns (SealedStatus memory);

    /// @notice For how long edges keep a round's viewing key.
    // solhint-disable-next-line func-name-mixedcase
    function VIEWING_SECONDS() external view returns (uint256);
}
