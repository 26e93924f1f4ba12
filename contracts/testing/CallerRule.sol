// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Cohort, IRule, Verdict} from "../IRule.sol";

/// @notice A rule that always reverts, and says who called it.
contract CallerRule is IRule {
    error CalledBy(address caller);

    function judge(Cohort calldata, bytes calldata)
        external
        view
        returns (bytes memory, Verdict memory)
    {
        revert CalledBy(msg.sender);
    }

    function name() external pure returns (string memory) {
        return "caller";
    }

    function minClients(uint256) external pure returns (uint256) {
        return 1;
    }
}
