// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Cohort, Flag, IRule, Verdict} from "../IRule.sol";
import {Ranks} from "../libraries/Ranks.sol";
import {Measurements} from "../libraries/Measurements.sol";

/// @notice Multi-Krum (Blanchard, El Mhamdi, Guerraoui and Stainer, 2017). An update's score is the
/// sum of its m − f − 2 smallest squared distances; the m − f lowest, and never fewer than f + 3,
/// are averaged. The others are flagged with their root-mean-square distance to those neighbours.
/// No update counts as longer than twice the (f + 1)th largest norm.
contract MultiKrum is IRule {
    /// @dev A score stays below 2^247, so its position fits beneath it and breaks ties.
    uint256 private constant POSITION_BITS = 7;

    function name() external pure returns (string memory) {
        return "multi-krum";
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
        uint256 kept = Math.max(count - cohort.hostile, cohort.hostile + 3);
        uint256[] memory ranking = _scores(cohort);
        Ranks.moveLargestToEnd(ranking, count - kept);

        uint256 longest = 2 * Ranks.smallest(cohort.norms, count - cohort.hostile - 1);
        verdict.weights = new uint256[](count);
        verdict.flags = new Flag[](count - kept);
        for (uint256 rank = 0; rank < count; ++rank) {
            uint256 position = ranking[rank] % (1 << POSITION_BITS);
            if (rank < kept) {
                verdict.weights[position] = Math.min(cohort.norms[position], longest);
                verdict.step += verdict.weights[position];
            } else {
                uint256 mean = (ranking[rank] >> POSITION_BITS) / (count - cohort.hostile - 2);
                verdict.flags[rank - kept] = Flag(position, Math.sqrt(mean) / Measurements.UNIT);
            }
        }
        verdict.step /= kept;
        return (nextState, verdict);
    }

    function _scores(Cohort calldata cohort) private pure returns (uint256[] memory scores) {
        uint256[] memory norms = cohort.norms;
        bytes calldata values = cohort.measurements;
        uint256[] memory lengths = new uint256[](norms.length);
        for (uint256 i = 0; i < norms.length; ++i) {
            lengths[i] = Measurements.squaredNorm(values, i);
        }
        scores = new uint256[](norms.length);
        uint256[] memory row = new uint256[](norms.length);
        for (uint256 i = 0; i < norms.length; ++i) {
            Measurements.readDistances(values, i, row);
            _scaleByNorms(row, i, norms, lengths);
            // The row's own zero is among the summed, so this leaves m − f − 2 neighbours.
            scores[i] = (Ranks.sumWithoutLargest(row, cohort.hostile + 1) << POSITION_BITS) | i;
        }
    }

    /// @dev From distances between directions to distances between updates:
    /// |a·x − b·y|² = a·b·|x − y|² + (a − b)·(a·|x|² − b·|y|²). The second term may be negative,
    /// but the whole lies in [0, 2^240), so arithmetic modulo 2^256 gets it exactly.
    function _scaleByNorms(
        uint256[] memory row,
        uint256 i,
        uint256[] memory norms,
        uint256[] memory lengths
    ) private pure {
        uint256 a = norms[i];
        uint256 own = a * lengths[i];
        assembly ("memory-safe") {
            for { let at := shl(5, mload(row)) } at { at := sub(at, 32) } {
                let b := mload(add(norms, at))
                let other := mul(b, mload(add(lengths, at)))
                let place := add(row, at)
                mstore(place, add(mul(mul(a, b), mload(place)), mul(sub(a, b), sub(own, other))))
            }
        }
    }
}
