// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Roster} from "./Roster.sol";

/// @notice The steps that a federation's rounds (`IRounds`) and its tallies (`ITallies`) share.
/// They record the clients' signed manifests, seal a cohort, and reconstruct what the edges
/// measured from their shares. Here a tally counts as a round.
/// @dev A `client` is always a seat, and an `edge` an index in the round's seating. Sets of either
/// are bitmaps: member i is bit i. Norms, steps and scores have 18 decimals. A function that takes
/// a round's `number` serves only the current round, unless it says otherwise.
interface IAggregation {
    /// @notice A round's phases, in order. `Idle` comes only before the first round.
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

    /// @notice What the contract keeps of every round.
    /// @param stage The last phase that a transaction began; `phase()` is the one in force.
    /// @param seating Its members and terms, for `Roster.seated`.
    /// @param resolved The chunks of the measurements that are reconstructed.
    /// @param weighed Whether the weights were fixed.
    /// @param recorded The seats whose manifest is recorded.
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
    /// @param modelHash What the uploads are about: the committed model, or a tally's subject.
    /// @param commits How many models the edges had committed by then.
    /// @param records A running hash of the recorded manifests.
    /// @param seal Zero until the round is sealed.
    /// @param weightsHash Zero until the weights are fixed.
    /// @param seats A hash of the round's members and terms. It changes when they do.
    /// @param nextSeating The seating that the owner's latest amendment made.
    /// @param models That amendment's limit on `commits`.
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

    /// @notice A manifest's hash, with its client's EIP-712 signature in the form of EIP-2098.
    /// @param norm Zero in a sealed round, and one in a tally.
    struct SignedManifest {
        uint256 client;
        uint256 norm;
        bytes32 manifestHash;
        bytes32 r;
        bytes32 vs;
    }

    /// @notice One chunk of 2t + 1 edges' posts, and e more edges whose posts agree with them.
    struct Agreement {
        uint256 chunk;
        uint8[] edges;
        bytes[] shares;
        uint8[] witnesses;
    }

    /// @notice The constructor's first event. It has the release of the contracts.
    event Founded(uint256 version, bool isSealed);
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
    event RoundAborted(uint256 indexed round, string reason);

    error NotTheOwner(address account);
    error NotAnEdge(address account);
    error NoModel();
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
    error NothingOverdue(Phase phase);

    /// @notice Records one signed manifest for each client. Anyone may.
    /// @dev Edges race to do this. So an entry that cannot count is skipped, with its reason, and
    /// never reverts the batch.
    function record(uint256 number, SignedManifest[] calldata batch) external;

    /// @notice States which recorded uploads the calling edge holds and has verified. Each edge may
    /// once. The round is sealed as soon as no further attestation could change the cohort.
    /// @param records The status's `records`, so that the edge attests the manifests that it saw.
    /// @param uploads The seats of those uploads.
    function attest(uint256 number, bytes32 records, uint128 uploads) external;

    /// @notice Posts the calling edge's shares of the cohort's measurements. Each edge may once.
    /// @param seal The status's `seal`, so that the shares count only for their own cohort.
    function post(uint256 number, bytes32 seal, bytes calldata shares) external;

    /// @notice Reconstructs one chunk of the measurements from posts that agree. Anyone may.
    function resolve(uint256 number, Agreement calldata agreed) external;

    /// @notice Names an edge whose post is off the polynomial that the agreeing posts fix. Anyone
    /// may, for the current round or an earlier one.
    function challenge(uint256 number, Agreement calldata agreed, uint256 edge) external;

    /// @notice Moves a round past a missed deadline: seals it, or aborts it if it is sealed and has
    /// no weights. Anyone may.
    /// @dev In a training round no deadline follows the weights. A sum may be open by then, and a
    /// repeated round would open a second.
    function advance(uint256 number) external;

    /// @notice The state of the current round.
    function status() external view returns (Status memory);

    /// @notice The current round's phase. Recording ends without a transaction: at its deadline, or
    /// when every client is recorded.
    function phase() external view returns (Phase);

    /// @notice Any round, by its number. One that has not opened is all zeros.
    function getRound(uint256 number) external view returns (Round memory);

    // solhint-disable func-name-mixedcase

    /// @notice The contract that lists the members and the terms.
    function ROSTER() external view returns (Roster);

    /// @notice The `Interpolator` that the federation created.
    function INTERPOLATOR() external view returns (address);

    /// @notice Posts are hashed, resolved and challenged in chunks of this many bytes.
    function CHUNK_BYTES() external view returns (uint256);

    // solhint-enable func-name-mixedcase

    /// @notice Lists a set of seats or edges, such as a round's cohort.
    function members(uint128 bitmap) external pure returns (uint256[] memory);
}
