// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice The types, events and errors of `Federation`. Lengths and scores have 18 decimals.
interface IFederation {
    enum Phase {
        Idle,
        Recording,
        Attesting,
        Resolving,
        Filtering,
        Opening,
        Committed,
        Aborted
    }

    /// @dev Sets of clients or edges are bitmaps: member i is bit i.
    /// @param stage The last phase that a transaction began; `phase()` is the one in force.
    /// @param seating Its members and terms, for `Roster.seated`.
    /// @param resolved The chunks of the measurements that are reconstructed.
    /// @param voted The edges that voted for a model or reported a stale opening.
    struct Round {
        Phase stage;
        uint32 seating;
        uint40 openedAt;
        uint40 openedBlock;
        uint40 sealedAt;
        uint8 resolved;
        uint8 staleReports;
        bool weighed;
        uint64 attested;
        uint128 recorded;
        uint128 cohort;
        uint64 posted;
        uint64 voted;
        uint64 named;
    }

    /// @notice All that a party needs to choose its next step, from one block.
    /// @param records A running hash of the recorded manifests.
    /// @param seal Zero until the round is sealed, as `weightsHash` is until weights are fixed.
    /// @param seats A hash of the round's members and terms, to notice a change by.
    /// @param nextSeating The owner's latest amendment, and `models` its limit on commits.
    struct Status {
        uint256 number;
        Phase phase;
        uint256 blockNumber;
        uint256 timestamp;
        bytes32 modelHash;
        uint256 commits;
        bytes32 records;
        bytes32 seal;
        bytes32 weightsHash;
        bytes32 seats;
        uint256 nextSeating;
        uint256 models;
        Round round;
    }

    /// @notice A client's EIP-712 signature, in the compact form of EIP-2098.
    struct SignedManifest {
        uint256 client;
        uint256 norm;
        bytes32 manifestHash;
        bytes32 r;
        bytes32 vs;
    }

    /// @notice What one `ManifestRecorded` logged.
    struct Record {
        uint256 client;
        uint256 norm;
        bytes32 manifestHash;
    }

    /// @notice One chunk of 2t + 1 edges' posts, and e more edges whose posts agree with them.
    struct Agreement {
        uint256 chunk;
        uint8[] edges;
        bytes[] shares;
        uint8[] witnesses;
    }

    event RoundOpened(uint256 indexed round, bytes32 modelHash, uint256 uploadBy);
    event ManifestRecorded(
        uint256 indexed round, uint256 indexed client, uint256 norm, bytes32 manifestHash
    );
    event ManifestSkipped(uint256 indexed round, uint256 indexed client, string reason);
    event UploadsAttested(uint256 indexed round, uint256 indexed edge, uint256 uploads);
    event RoundSealed(uint256 indexed round, bytes32 seal, uint256[] cohort);
    event SharesPosted(uint256 indexed round, uint256 indexed edge, bytes shares);
    event DistancesReconstructed(
        uint256 indexed round, uint256 chunk, uint8[] edges, uint8[] witnesses, bytes measurements
    );
    event EdgeNamed(uint256 indexed round, uint256 indexed edge, address account, string reason);
    event FilterPaused(uint256 indexed round, bytes state);
    event ClientRejected(
        uint256 indexed round, uint256 indexed client, address account, string reason
    );
    event ClientFlagged(
        uint256 indexed round, uint256 indexed client, address account, uint256 score
    );
    /// @notice `filtering` is "off" when no client may be hostile, and "degraded" below 2f + 4
    /// accepted clients, where the crowd floor may keep hostile weight in. Flags still stand.
    event FilteringWeakened(uint256 indexed round, string filtering, uint256 accepted);
    /// @notice The model moves by `step` times the weighted mean of the clients' unit directions.
    /// @param weights One for every client of the round.
    /// @param capped Whether the crowd floor lowered the largest weights.
    event WeightsFixed(
        uint256 indexed round, bytes32 weightsHash, uint256[] weights, uint256 step, bool capped
    );
    event ModelVoted(uint256 indexed round, uint256 indexed edge, bytes32 modelHash);
    event StaleOpeningReported(uint256 indexed round, uint256 indexed edge, bytes32 weightsHash);
    /// @notice Round 0 is the owner's first model.
    event ModelCommitted(uint256 indexed round, bytes32 modelHash);
    event RoundAborted(uint256 indexed round, string reason);

    error NotTheOwner(address account);
    error ModelAlreadyPublished(bytes32 modelHash);
    error NotAnEdge(address account);
    error NoModel();
    error Stopped(uint256 commits);
    error RoundInProgress(uint256 round, Phase phase);
    error WrongRound(uint256 given, uint256 current);
    error WrongPhase(Phase current, Phase needed);
    error WrongHash(bytes32 given, bytes32 expected);
    error AlreadyDone(uint256 edge);
    error NotRecorded(uint256 uploads);
    error WrongLength(uint256 given, uint256 expected);
    error WordOutsideField();
    error ChunkAlreadyResolved(uint256 chunk);
    error WrongEdgeCount(uint256 edges, uint256 witnesses);
    error RepeatedEdge(uint256 edge);
    error NotPosted(uint256 edge);
    error SharesDisagree(uint256 edge);
    error SharesAgree(uint256 edge);
    error BadVerdict();
    error NotStale();
    error NothingOverdue(Phase phase);
}
