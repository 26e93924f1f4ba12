// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Cohort, IRule, Verdict} from "./IRule.sol";

/// @notice What a rule remembers. The federation keeps it, and gives it no meaning. Each part is
/// zero until the rule first writes it.
/// @param common About the whole federation; below 2^255.
/// @param clients About each client of the `Cohort`; below 2^63. It waits for one that is away.
struct Notes {
    uint256 common;
    uint256[] clients;
}

/// @notice How the model has been moving.
/// @param headings Each direction's inner product with that of the model's last step. Both have
/// the length `Measurements.UNIT`. All are zero before the first step.
/// @param most The largest share of the last step that the edges add to this round's aggregate.
/// @param slope They add no more than this times the aggregate's own part along the last step.
/// Both have 14 fractional bits.
struct Course {
    int256[] headings;
    uint256 most;
    uint256 slope;
}

/// @notice A rule with a memory. A federation calls `judgeWithNotes` in place of `judge`.
interface IRemembering is IRule {
    /// @notice Must return true. A federation asks once, when it is deployed.
    function remembers() external pure returns (bool);

    /// @notice Must not revert, and must fit one transaction. `next` replaces `notes`, unless the
    /// round is aborted for lack of weights.
    function judgeWithNotes(Cohort calldata cohort, Course calldata course, Notes calldata notes)
        external
        view
        returns (Verdict memory verdict, Notes memory next);
}
