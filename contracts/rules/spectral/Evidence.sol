// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Ranks} from "../../libraries/Ranks.sol";
import {BITS, Cosines, FULL, Matrix} from "./Cosines.sol";
import {LIFT, Note, excess, greatest, least, magnitude} from "./Notebook.sol";

uint256 constant ONE = 1e18;

/// @notice One round's findings, by position.
/// @param scores With 18 decimals. Above 1, a client is flagged.
/// @param kept The fraction of its weight that this round leaves a client.
struct Findings {
    uint256 hostile;
    Matrix cosines;
    int256[] headings;
    Note[] notes;
    uint256[] scores;
    uint256[] kept;
}

/// @notice The tests that `Spectral` puts each update to, in their order.
library Evidence {
    using Cosines for Matrix;

    /// @dev What a round can add to a client's strikes, the most that go unflagged, and the most
    /// that it can have.
    uint256 private constant ODD_ROUND = 5;
    uint256 private constant ALLOWED_STRIKES = 9;
    uint256 private constant MOST_STRIKES = 20;
    /// @dev A bloc lies this many times as far out along an axis as the crowd does.
    uint256 private constant BLOC_DISTANCE = 8;
    /// @dev So many clients' worth of variance along one axis is let be. One unusual site has less.
    uint256 private constant FREE_VARIANCE = (3 * FULL) / 2;

    /// @notice Scores above 1 those who lie far out along the axis of most variance, if they are at
    /// least three and the others vary less without them.
    function findBloc(Findings memory self) internal pure {
        unchecked {
            uint256 count = self.notes.length;
            int256[] memory weights = new int256[](count);
            for (uint256 i = 0; i < count; ++i) {
                weights[i] = int256(FULL);
            }
            (int256[] memory along, uint256 reach, uint256 variance) = self.cosines.topAxis(weights);
            uint256[] memory gaps = _gaps(along, reach);
            (uint256 limit,) = _crowd(gaps, self.hostile);
            limit = BLOC_DISTANCE * (limit + 1);
            uint256 members = 0;
            for (uint256 i = 0; i < count; ++i) {
                if (gaps[i] > limit) (weights[i], members) = (1, members + 1);
            }
            if (members < 3) return;
            (,, uint256 remaining) = self.cosines.topAxis(weights);
            if (variance <= remaining + FULL / 1024) return;
            for (uint256 i = 0; i < count; ++i) {
                if (gaps[i] > limit) _raise(self.scores, i, (ONE * gaps[i]) / limit);
            }
        }
    }

    /// @notice Sets what is `kept`, by a cut along the axis on which the trusted vary most. The
    /// farther out a client lies, and the more variance there is, the deeper the cut.
    /// @return weights With which each client counts when the others are judged.
    function trim(Findings memory self) internal pure returns (int256[] memory weights) {
        unchecked {
            (Note[] memory notes, uint256[] memory kept) = (self.notes, self.kept);
            weights = new int256[](kept.length);
            uint256 free = 0;
            for (uint256 i = 0; i < kept.length; ++i) {
                Note memory note = notes[i];
                uint256 trust = (note.standing * note.standing * note.standing) >> (24 - BITS);
                if (self.scores[i] > ONE || note.strikes > ALLOWED_STRIKES) trust = 1;
                weights[i] = int256(trust);
                free += trust;
            }
            (int256[] memory along, uint256 reach, uint256 variance) = self.cosines.topAxis(weights);
            uint256 depth = excess(variance, (FREE_VARIANCE * FULL) / free);
            depth = (depth << (32 + BITS)) / ((variance + 1) * reach);
            for (uint256 i = 0; i < kept.length; ++i) {
                uint256 left = kept[i] = FULL - ((depth * magnitude(along[i])) >> 32);
                weights[i] = int256(greatest((uint256(weights[i]) * left) >> BITS, 1));
            }
        }
    }

    /// @notice Raises the scores of those who oppose the others now, and lowers what is kept by
    /// those who have agreed less than the others for a while.
    function weighDissent(Findings memory self, int256[] memory weights) internal pure {
        unchecked {
            uint256[] memory lags = _dissent(self.cosines, weights);
            (uint256 usual, uint256 deviation) = _crowd(lags, self.hostile);
            uint256 consensus = excess(2 * FULL, usual);
            uint256 limit = 3 * deviation + (2 * consensus) / 3 + FULL / lags.length;
            for (uint256 i = 0; i < lags.length; ++i) {
                uint256 lag = LIFT + lags[i] - usual;
                if (lag > LIFT) _raise(self.scores, i, (ONE * (lag - LIFT)) / limit);
                Note memory note = self.notes[i];
                lags[i] = note.isFresh ? (4 * note.lag + lag) / 5 : lag;
                lag = least(greatest(lag, LIFT - FULL / 4), LIFT + FULL / 4);
                note.lag = (4 * note.lag + lag) / 5;
            }

            (usual, deviation) = _crowd(lags, self.hostile);
            limit = (2 * deviation + consensus / 2 + FULL / (3 * lags.length)) ** 4;
            // So that one unusual site loses nothing.
            uint256 runnerUp = Ranks.smallest(lags, lags.length - 2);
            for (uint256 i = 0; i < lags.length; ++i) {
                uint256 lag = excess(least(lags[i], runnerUp), usual);
                if (lag != 0) self.kept[i] = (self.kept[i] * limit) / (limit + lag ** 4);
            }
        }
    }

    /// @notice Gives strikes for a flagrant round and for a loss that curves the wrong way, takes
    /// one off, and raises the scores of those who have too many.
    function countStrikes(Findings memory self, uint256[] memory norms) internal pure {
        unchecked {
            // Those of clients that are not fresh stay 0, and so rank below the others.
            uint256[] memory curvatures = new uint256[](norms.length);
            uint256 fresh = 0;
            for (uint256 i = 0; i < norms.length; ++i) {
                Note memory note = self.notes[i];
                if (!note.isFresh) continue;
                int256 before = int256(least((magnitude(note.pull) * FULL) / norms[i], LIFT / 2));
                curvatures[i] =
                    uint256(int256(LIFT) + (note.pull > 0 ? before : -before) - self.headings[i]);
                ++fresh;
            }
            uint256 usual =
                fresh == 0 ? LIFT : Ranks.smallest(curvatures, norms.length - fresh + fresh / 2);
            uint256 unit = magnitude(int256(usual - LIFT)) + FULL / 100;
            usual = least(usual, LIFT);
            for (uint256 i = 0; i < norms.length; ++i) {
                Note memory note = self.notes[i];
                uint256 earned = note.isFresh ? (12 * excess(usual, curvatures[i])) / unit : 0;
                if (earned > ODD_ROUND || self.scores[i] > ONE) earned = ODD_ROUND;
                note.strikes = least(excess(note.strikes + earned, 1), MOST_STRIKES);
                if (note.strikes != 0) _raise(self.scores, i, (ONE * note.strikes) / ALLOWED_STRIKES);
            }
        }
    }

    /// @dev Each place's distance from the median place.
    function _gaps(int256[] memory along, uint256 reach)
        private
        pure
        returns (uint256[] memory gaps)
    {
        unchecked {
            gaps = new uint256[](along.length);
            for (uint256 i = 0; i < gaps.length; ++i) {
                gaps[i] = uint256(along[i]) + reach;
            }
            uint256 middle = Ranks.median(gaps);
            for (uint256 i = 0; i < gaps.length; ++i) {
                uint256 place = gaps[i];
                gaps[i] = place > middle ? place - middle : middle - place;
            }
        }
    }

    /// @dev For each client, 2 less its mean cosine with the others.
    function _dissent(Matrix memory cosines, int256[] memory weights)
        private
        pure
        returns (uint256[] memory dissent)
    {
        unchecked {
            int256[] memory products = cosines.times(weights, 0, weights.length);
            uint256 total = 0;
            for (uint256 i = 0; i < weights.length; ++i) {
                total += uint256(weights[i]);
            }
            dissent = new uint256[](weights.length);
            for (uint256 i = 0; i < weights.length; ++i) {
                uint256 own = uint256(weights[i]);
                dissent[i] = (FULL * (2 * total - own) - uint256(products[i])) / (total - own);
            }
        }
    }

    /// @dev The mean and the standard deviation of all but the f largest values.
    function _crowd(uint256[] memory values, uint256 hostile)
        private
        pure
        returns (uint256 mean, uint256 deviation)
    {
        unchecked {
            uint256[] memory ranked = Ranks.copy(values);
            uint256 total = Ranks.sumWithoutLargest(ranked, hostile);
            (uint256 count, uint256 squares) = (ranked.length - hostile, 0);
            for (uint256 i = 0; i < count; ++i) {
                uint256 value = ranked[i];
                squares += value * value;
            }
            return (total / count, Math.sqrt(count * squares - total * total) / count);
        }
    }

    function _raise(uint256[] memory scores, uint256 i, uint256 score) private pure {
        if (score > scores[i]) scores[i] = score;
    }
}
