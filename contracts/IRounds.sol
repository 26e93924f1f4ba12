// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IAggregation} from "./IAggregation.sol";

/// @notice The rounds of one federation, public (`IFederation`) or sealed (`ISealedFederation`).
/// Each records the clients' signed manifests, reconstructs the distances between their updates
/// from the edges' shares, has a rule weigh them, and commits the next model's hash.
interface IRounds is IAggregation {
    /// @notice This contract goes on from its predecessor's last round, and with its model.
    event TookOver(uint256 indexed round, address predecessor, uint256 commits, bytes32 modelHash);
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

    error NotTheSuccessor(address predecessor);
    error ModelAlreadyPublished(bytes32 modelHash);
    error Stopped(uint256 commits);
    error NotStale();

    /// @notice Commits the first model. Only the owner may, and only once.
    /// @param firstModel The model's SHA-256.
    /// @param length Its length in bytes.
    function publishModel(bytes32 firstModel, uint256 length) external;

    /// @notice Starts the next round. The owner may, or any edge of that round, once the last one
    /// has ended and unless the owner's limit on models is reached.
    /// @dev Where clients are drawn, the seed comes from the committed model, which no party
    /// controls after the first: see `Roster.seat`.
    function openRound() external;

    /// @notice Votes for the model that the calling edge got from the opened sum. Each edge may
    /// once. Of e + 1 equal votes one is honest, so they commit the model.
    /// @param weightsHash The hash of the weights whose sum the edge opened.
    function vote(uint256 number, bytes32 weightsHash, bytes32 nextModel) external;

    /// @notice Reports, in place of a vote, that the calling edge opened the sum of weights that a
    /// reorganisation has since replaced. An edge never opens a second sum, so e + 1 such reports
    /// abort the round.
    function reportStaleOpening(uint256 number, bytes32 openedWeights) external;

    /// @notice Which contract this is. Those of version 1 lack this function, and are public.
    function kind() external pure returns (uint256 version, bool isSealed);

    /// @notice Whether the edges committed `model` in round `number`, which may be any round.
    function committed(uint256 number, bytes32 model) external view returns (bool);

    /// @notice The SHA-256 of the only model that clients may train on.
    function modelHash() external view returns (bytes32);

    /// @notice The first model's length, so that no party need download more to check a hash.
    function modelBytes() external view returns (uint256);

    /// @notice The federation that this one took over from, or zero.
    // solhint-disable-next-line func-name-mixedcase
    function PREDECESSOR() external view returns (address);

    /// @notice Reads one client's row from an edge's post or from the reconstructed measurements.
    /// @param count The size of the cohort.
    /// @param position The client's position in it.
    function unpack(bytes calldata values, uint256 count, uint256 position)
        external
        pure
        returns (uint256 squaredNorm, bool proofHolds, uint256[] memory squaredDistances);
}
