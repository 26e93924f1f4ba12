// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Cohort, Flag, IRule, Verdict} from "../IRule.sol";
import {Ranks} from "../libraries/Ranks.sol";
import {BITS, FULL, Likeness, Likenesses} from "./spectral/Likeness.sol";
import {Peeling} from "./spectral/Peeling.sol";
import {Crowd, Screen} from "./spectral/Screen.sol";

/// @notice The default rule; docs/filter.md says why it works. It flags clear outliers, discounts
/// noise, copies and disagreement, peels weight off the directions in which a minority pulls, and
/// steps by the median norm. `fl_chain/protocol/spectral.py` is its twin.
contract Spectral is IRule {
    /// @dev A client that stands for this many times the usual number of clients is flagged.
    uint256 private constant CLONE_RATIO = 3;
    /// @dev Below this skew the data counts as even.
    uint256 private constant EVEN_SKEW = FULL / 4;

    function name() external pure returns (string memory) {
        return "spectral";
    }

    function minClients(uint256 hostile) external pure returns (uint256) {
        return 2 * hostile + 1;
    }

    function judge(Cohort calldata cohort, bytes calldata)
        external
        pure
        returns (bytes memory nextState, Verdict memory verdict)
    {
        uint256[] memory norms = cohort.norms;
        uint256 hostile = cohort.hostile;
        uint256 trusted = Math.max(norms.length - hostile, hostile + 3);
        Likeness memory likeness = Likenesses.measure(cohort.measurements, norms.length, trusted);
        (uint256[] memory scores, Crowd memory crowd) = Screen.outliers(likeness, norms, trusted);
        (uint256[] memory weights, uint256 flagged) = _discount(likeness, crowd, scores, trusted);
        // Above f + 2½, the crowd floor lowers no weight by more than half.
        uint256 leastTotal = Math.max(2 * (norms.length - 2 * hostile), 2 * hostile + 5) * FULL / 2;
        verdict.weights = Peeling.peel(likeness, weights, leastTotal);
        (verdict.flags, verdict.step) = _report(scores, flagged, norms);
        return (nextState, verdict);
    }

    /// @dev Starting weights: less for private noise, for copies, and for an agreement more than
    /// one deviation below the crowd's. Adds plain copies to `scores`.
    function _discount(
        Likeness memory likeness,
        Crowd memory crowd,
        uint256[] memory scores,
        uint256 trusted
    ) private pure returns (uint256[] memory weights, uint256 flagged) {
        unchecked {
            (uint256 enough, uint256 deviation) = _tolerances(likeness, crowd);
            uint256 usual = Ranks.smallest(likeness.echoes, trusted - 1);
            weights = new uint256[](scores.length);
            for (uint256 i = 0; i < scores.length; ++i) {
                if (scores[i] != 0) ++flagged;
            }
            for (uint256 i = 0; i < scores.length; ++i) {
                if (scores[i] != 0) continue;
                uint256 echoes = likeness.echoes[i];
                if (echoes >= CLONE_RATIO * usual && scores.length - flagged > trusted) {
                    scores[i] = (echoes * 1e18) / usual;
                    ++flagged;
                    continue;
                }
                uint256 weight = FULL * Math.min(likeness.shared[i], enough);
                weight = (weight * Math.min(echoes, usual) ** 2) / (enough * echoes * echoes);
                if (crowd.agreement[i] + deviation < crowd.usual) {
                    weight = (weight * deviation ** 2) / (crowd.usual - crowd.agreement[i]) ** 2;
                }
                weights[i] = weight == 0 ? 1 : weight;
            }
        }
    }

    /// @dev How much a client must share with its nearest to keep its whole weight, and the
    /// deviation of the agreements, which skewed data widens.
    function _tolerances(Likeness memory likeness, Crowd memory crowd)
        private
        pure
        returns (uint256 enough, uint256 deviation)
    {
        unchecked {
            uint256 skew = Math.saturatingSub(likeness.lowShared + 2 * FULL, crowd.usual);
            enough = (likeness.typicalShared * 6) / 10;
            if (skew < EVEN_SKEW) enough = Math.min(enough, likeness.lowShared);
            deviation = Math.max(crowd.deviation, ((skew * skew) >> BITS) / 3) + 1;
        }
    }

    /// @dev The flags, and the median norm of the other clients.
    function _report(uint256[] memory scores, uint256 flagged, uint256[] memory norms)
        private
        pure
        returns (Flag[] memory flags, uint256 step)
    {
        unchecked {
            flags = new Flag[](flagged);
            uint256[] memory unflagged = new uint256[](norms.length - flagged);
            uint256 found = 0;
            for (uint256 i = 0; i < norms.length; ++i) {
                if (scores[i] == 0) {
                    unflagged[i - found] = norms[i];
                } else {
                    flags[found] = Flag(i, scores[i]);
                    ++found;
                }
            }
            step = Ranks.median(unflagged);
        }
    }
}
