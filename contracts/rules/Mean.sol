// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Cohort, IRule, Verdict} from "../IRule.sol";

/// @notice FedAvg, by the sizes that the owner registered. It filters nothing.
contract Mean is IRule {
    function name() external pure returns (string memory) {
        return "mean";
    }

    function minClients(uint256) external pure returns (uint256) {
        return 1;
    }

    function judge(Cohort calldata cohort, bytes calldata)
        external
        pure
        returns (bytes memory nextState, Verdict memory verdict)
    {
        uint256[] calldata sizes = cohort.sizes;
        uint256[] calldata norms = cohort.norms;
        verdict.weights = new uint256[](sizes.length);
        uint256 totalSize = 0;
        for (uint256 i = 0; i < sizes.length; ++i) {
            verdict.weights[i] = sizes[i] * norms[i];
            verdict.step += verdict.weights[i];
            totalSize += sizes[i];
        }
        verdict.step /= totalSize;
        return (nextState, verdict);
    }
}
