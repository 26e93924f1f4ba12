// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Cohort, IRule, Verdict} from "../IRule.sol";

/// @notice A rule that pauses twice, then gives the verdict that a test set, or equal weights.
contract ScriptedRule is IRule {
    bytes private _verdict;

    function script(Verdict calldata verdict) external {
        _verdict = abi.encode(verdict);
    }

    function judge(Cohort calldata cohort, bytes calldata state)
        external
        view
        returns (bytes memory nextState, Verdict memory verdict)
    {
        if (state.length < 2) return (abi.encodePacked(state, "."), verdict);
        if (_verdict.length != 0) return ("", abi.decode(_verdict, (Verdict)));
        verdict.weights = cohort.sizes;
        verdict.step = cohort.norms[0];
    }

    function name() external pure returns (string memory) {
        return "scripted";
    }

    function minClients(uint256) external pure returns (uint256) {
        return 1;
    }
}
