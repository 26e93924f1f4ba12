// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice What a rule may know of a round: the accepted clients, in client order.
/// @param hostile How many of them may be hostile (f).
/// @param norms Each update's declared norm, with 18 decimals; positive and below 2^96.
/// @param sizes Each client's weight as the owner registered it; positive and below 2^32.
/// @param measurements The directions' squared lengths and distances; read with `Measurements`.
struct Cohort {
    uint256 hostile;
    uint256[] norms;
    uint256[] sizes;
    bytes measurements;
}

/// @param position The outlier's place in the `Cohort`.
/// @param score Why, in the rule's own measure, with 18 decimals.
struct Flag {
    uint256 position;
    uint256 score;
}

/// @notice The model moves by `step` times the `weights`-weighted mean of the unit directions.
/// @param weights One for each client, each below 2^192. Only their proportions count.
/// @param step A length with 18 decimals, below 2^96.
/// @param flags The outliers.
struct Verdict {
    uint256[] weights;
    uint256 step;
    Flag[] flags;
}

/// @notice Turns a round's public geometry into weights. The federation then applies the crowd
/// floor, so no rule can expose an update.
interface IRule {
    /// @notice A name for people and for the Python twin.
    function name() external view returns (string memory);

    /// @notice The fewest accepted clients that the rule can judge. `judge` never gets fewer than
    /// this, nor fewer than `hostile + 3`.
    function minClients(uint256 hostile) external view returns (uint256);

    /// @notice Must not revert, and must fit one transaction. A rule that needs more gas returns
    /// its work so far as `nextState`, and is called again with it.
    /// @param state Empty on a round's first call.
    /// @return nextState Empty when `verdict` is final.
    function judge(Cohort calldata cohort, bytes calldata state)
        external
        view
        returns (bytes memory nextState, Verdict memory verdict);
}
