// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Roster} from "./Roster.sol";

/// @notice The rounds of one federation, public (`IFederation`) or sealed (`ISealedFederation`).
/// Each records the clients' signed manifests, reconstructs the distances between their updates
/// from the edges' shares, has a rule weigh them, and commits the next model's hash.
/// @dev A `client` is always a seat, and an `edge` an index in the round's seating. Sets of either
/// are bitmaps: member i is bit i. Norms, steps and scores have 18 decimals. A function that takes
/// a round's `number` serves only the current round, unless it says otherwise.
interface IRounds {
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
    /// @param norm Zero in a sealed round.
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

    /// @notice The constructor's first event: what `kind` returns.
    event Founded(uint256 version, bool isSealed);
    /// @notice This contract goes on from its predecessor's last round, and with its model.
    event TookOver(uint256 indexed round, address predecessor, uint256 commits, bytes32 modelHash);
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
    event ClientRejected(
        uint256 indexed round, uint256 indexed client, address account, string reason
    );
    /// @param score Zero in a sealed round.
    event ClientFlagged(
        uint256 indexed round, uint256 indexed client, address account, uint256 score
    );
    /// @notice Warns that this round may not keep hostile weight out. Its flags still stand.
    /// @param filtering "off" when f = 0. "degraded" below 2f + 4 accepted clients, where the crowd
    /// floor may keep hostile weight in.
    event FilteringWeakened(uint256 indexed round, string filtering, uint256 accepted);
    event ModelVoted(uint256 indexed round, uint256 indexed edge, bytes32 modelHash);
    event StaleOpeningReported(uint256 indexed round, uint256 indexed edge, bytes32 weightsHash);
    /// @notice Names the model to train on next. Round 0 is the owner's first model.
    event ModelCommitted(uint256 indexed round, bytes32 modelHash);
    event RoundAborted(uint256 indexed round, string reason);

    error NotTheOwner(address account);
    error NotTheSuccessor(address predecessor);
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
    error NotStale();
    error NothingOverdue(Phase phase);

    /// @notice Commits the first model. Only the owner may, and only once.
    /// @param firstModel The model's SHA-256.
    /// @param length Its length in bytes.
    function publishModel(bytes32 firstModel, uint256 length) external;

    /// @notice Starts the next round. The owner may, or any edge of that round, once the last one
    /// has ended and unless the owner's limit on models is reached.
    /// @dev Where clients are drawn, the seed comes from the committed model, which no party
    /// controls after the first: see `Roster.seat`.
    function openRound() external;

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

    /// @notice Votes for the model that the calling edge got from the opened sum. Each edge may
    /// once. Of e + 1 equal votes one is honest, so they commit the model.
    /// @param weightsHash The hash of the weights whose sum the edge opened.
    function vote(uint256 number, bytes32 weightsHash, bytes32 nextModel) external;

    /// @notice Reports, in place of a vote, that the calling edge opened the sum of weights that a
    /// reorganisation has since replaced. An edge never opens a second sum, so e + 1 such reports
    /// abort the round.
    function reportStaleOpening(uint256 number, bytes32 openedWeights) external;

    /// @notice Moves a round past a missed deadline: seals it, or aborts it if it is sealed and has
    /// no weights. Anyone may.
    /// @dev No deadline follows the weights. A sum may be open by then, and a repeated round would
    /// open a second.
    function advance(uint256 number) external;

    /// @notice Which contract this is. Those of version 1 lack this function, and are public.
    function kind() external pure returns (uint256 version, bool isSealed);

    /// @notice The state of the current round.
    function status() external view returns (Status memory);

    /// @notice The current round's phase. Recording ends without a transaction: at its deadline, or
    /// when every client is recorded.
    function phase() external view returns (Phase);

    /// @notice Any round, by its number. One that has not opened is all zeros.
    function getRound(uint256 number) external view returns (Round memory);

    /// @notice Whether the edges committed `model` in round `number`, which may be any round.
    function committed(uint256 number, bytes32 model) external view returns (bool);

    /// @notice The SHA-256 of the only model that clients may train on.
    function modelHash() external view returns (bytes32);

    /// @notice The first model's length, so that no party need download more to check a hash.
    function modelBytes() external view returns (uint256);

    // solhint-disable func-name-mixedcase

    /// @notice The contract that lists the members and the terms.
    function ROSTER() external view returns (Roster);

    /// @notice The federation that this one took over from, or zero.
    function PREDECESSOR() external view returns (address);

    /// @notice The `Interpolator` that this contract created.
    function INTERPOLATOR() external view returns (address);

    /// @notice Posts are hashed, resolved and challenged in chunks of this many bytes.
    function CHUNK_BYTES() external view returns (uint256);

    // solhint-enable func-name-mixedcase

    /// @notice Lists a set of seats or edges, such as a round's cohort.
    function members(uint128 bitmap) external pure returns (uint256[] memory);

    /// @notice Reads one client's row from an edge's post or from the reconstructed measurements.
    /// @param count The size of the cohort.
    /// @param position The client's position in it.
    function unpack(bytes calldata values, uint256 count, uint256 position)
        external
        pure
        returns (uint256 squaredNorm, bool proofHolds, uint256[] memory squaredDistances);
}
