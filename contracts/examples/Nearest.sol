// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Cohort, IRule, Verdict} from "../IRule.sol";
import {Ranks} from "../libraries/Ranks.sol";
import {Measurements} from "../libraries/Measurements.sol";

/// @notice An example of a rule: averages the directions nearest to all the others, and steps by
/// the median norm. `examples/nearest_rule.py` is its twin.
contract Nearest is IRule {
    function name() external pure returns (string memory) {
        return "nearest";
    }

    function minClients(uint256 hostile) external pure returns (uint256) {
        return 2 * hostile + 1;
    }

    function judge(Cohort calldata cohort, bytes calldata)
        external
        pure
        returns (bytes memory nextState, Verdict memory verdict)
    {
        uint256 count = cohort.norms.length;
        uint256[] memory row = new uint256[](count);
        uint256[] memory totals = new uint256[](count);
        for (uint256 i = 0; i < count; ++i) {
            Measurements.readDistances(cohort.measurements, i, row);
            totals[i] = Ranks.sumWithoutLargest(row, 0);
        }
        uint256 kept = Math.max(count - cohort.hostile, cohort.hostile + 3);
        uint256 limit = Ranks.smallest(totals, kept - 1);
        verdict.weights = new uint256[](count);
        for (uint256 i = 0; i < count; ++i) {
            if (totals[i] <= limit) verdict.weights[i] = 1;
        }
        verdict.step = Ranks.median(cohort.norms);
        return (nextState, verdict);
    }
}
