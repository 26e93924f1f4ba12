// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IRounds} from "./IRounds.sol";

/// @notice A public federation: `IRounds`, with the verdict worked out on the chain.
interface IFederation is IRounds {
    /// @notice What one `ManifestRecorded` logged.
    struct Record {
        uint256 client;
        uint256 norm;
        bytes32 manifestHash;
    }

    event FilterPaused(uint256 indexed round, bytes state);
    /// @notice The model moves by `step` times the weighted mean of the clients' unit directions.
    /// @param weights One for each seat.
    /// @param capped Whether the crowd floor lowered the largest weights.
    event WeightsFixed(
        uint256 indexed round, bytes32 weightsHash, uint256[] weights, uint256 step, bool capped
    );

    /// @notice Comes with a `WeightsFixed` that is `capped`.
    /// @param clients The seats whose weights the crowd floor lowered.
    event WeightsCapped(uint256 indexed round, uint256[] clients);
    /// @notice What an `IRemembering` rule has written.
    /// @param notes `Notes.common`, and then a word for each accepted client.
    event NotesWritten(uint256 indexed round, bytes notes);

    error BadVerdict();

    /// @notice Rejects the clients whose proof failed, has the rule weigh the others, and fixes the
    /// weights under the crowd floor. Anyone may. If the rule pauses, call again with its state.
    /// @dev The contract keeps only the hashes of these arguments, as storage would cost more.
    /// @param records What each `ManifestRecorded` logged, in order.
    /// @param measurements What `DistancesReconstructed` logged, with the chunks in order.
    /// @param state Empty, or what the round's latest `FilterPaused` logged.
    function filter(
        uint256 number,
        Record[] calldata records,
        bytes calldata measurements,
        bytes calldata state
    ) external;

    /// @notice The `Weigher` that this contract created.
    // solhint-disable-next-line func-name-mixedcase
    function WEIGHER() external view returns (address);
}
