// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Ranks} from "../../libraries/Ranks.sol";
import {Axis, BITS, Cosines, FULL, Matrix} from "./Cosines.sol";
import {Client, LIFT, excess, greatest, least, magnitude} from "./Notebook.sol";

uint256 constant ONE = 1e18;

/// @notice The tests that `Spectral` puts each update to, in their order.
library Evidence {
    using Cosines for Matrix;

    /// @dev What a round can add to a client's strikes, the most that go unflagged, and the most
    /// that it can have.
    uint256 private constant ODD_ROUND = 5;
    uint256 private constant ALLOWED_STRIKES = 9;
    uint256 private constant MOST_STRIKES = 20;
    /// @dev A bloc lies this many times as far out along an axis as the crowd does.
    uint256 private constant BLOC_DISTANCE = 5;
    /// @dev So many clients' worth of variance along one axis is let be. One unusual site has less.
    uint256 private constant FREE_VARIANCE = (3 * FULL) / 2;

    /// @notice Looks along the axes of most variance. It scores any bloc, and sets what each client
    /// keeps: the farther out it lies among the trusted, and the more they vary, the less.
    /// @return weights With which each client counts when the others are judged.
    function trim(Client[] memory clients, Matrix memory cosines, uint256 hostile)
        internal
        pure
        returns (int256[] memory weights)
    {
        unchecked {
            (uint256[] memory bloc, uint256 withBloc) = _farOut(clients, cosines, hostile);
            Axis memory axis = cosines.topAxis(weights = _trust(clients, bloc));
            if (withBloc != 0 && withBloc <= axis.variance + FULL / 1024) {
                // The others vary as much without it, so it is one group among several.
                bloc = new uint256[](bloc.length);
                axis = cosines.topAxis(weights = _trust(clients, bloc));
            }
            uint256 depth = excess(axis.variance, (FREE_VARIANCE * FULL) / axis.weight);
            depth = (depth << (32 + BITS)) / ((axis.variance + 1) * axis.reach);
            for (uint256 i = 0; i < weights.length; ++i) {
                Client memory client = clients[i];
                _raise(client, bloc[i]);
                client.kept = FULL;
                if (depth == 0) continue;
                client.kept -= (depth * magnitude(axis.along[i])) >> 32;
                weights[i] = int256(greatest((uint256(weights[i]) * client.kept) >> BITS, 1));
            }
        }
    }

    /// @notice Raises the scores of those who oppose the others now, and lowers what is kept by
    /// those who have agreed less than the others for a while.
    /// @param lags Comes in as each client's `dissent`.
    function weighDissent(Client[] memory clients, uint256[] memory lags, uint256 hostile)
        internal
        pure
    {
        unchecked {
            (uint256 usual, uint256 limit) = _crowd(lags, hostile);
            uint256 consensus = excess(2 * FULL, usual);
            limit = 3 * limit + greatest((5 * consensus) / 6, FULL / lags.length);
            (uint256 most, uint256 runnerUp) = (0, 0);
            for (uint256 i = 0; i < lags.length; ++i) {
                Client memory client = clients[i];
                uint256 lag = LIFT + lags[i] - usual;
                if (lag > LIFT) _raise(client, (ONE * (lag - LIFT)) / limit);
                uint256 average = lags[i] = client.isFresh ? (4 * client.lag + lag) / 5 : lag;
                if (lag > LIFT + FULL / 4) lag = LIFT + FULL / 4;
                if (lag < LIFT - FULL / 4) lag = LIFT - FULL / 4;
                client.lag = (4 * client.lag + lag) / 5;
                if (average > most) (most, average) = (average, most);
                if (average > runnerUp) runnerUp = average;
            }

            (usual, limit) = _crowd(lags, hostile);
            limit = (2 * limit + consensus / 2 + FULL / (3 * lags.length)) ** 4;
            for (uint256 i = 0; i < lags.length; ++i) {
                // No lag counts for more than the runner-up's, so one unusual site loses nothing.
                uint256 lag = least(lags[i], runnerUp);
                if (lag <= usual) continue;
                Client memory client = clients[i];
                client.kept = (client.kept * limit) / (limit + (lag - usual) ** 4);
            }
        }
    }

    /// @notice Gives strikes for a flagrant round and for a loss that curves the wrong way. Takes
    /// some off for the right way, and one in any case. Raises the scores of those with too many.
    function countStrikes(Client[] memory clients) internal pure {
        unchecked {
            // Those of clients that are not fresh stay 0, and so rank below the others.
            uint256[] memory curvatures = new uint256[](clients.length);
            uint256 fresh = 0;
            for (uint256 i = 0; i < clients.length; ++i) {
                Client memory client = clients[i];
                if (!client.isFresh) continue;
                uint256 before = least((magnitude(client.pull) * FULL) / client.norm, LIFT / 2);
                before = client.pull > 0 ? LIFT + before : LIFT - before;
                curvatures[i] = before - uint256(client.heading);
                ++fresh;
            }
            uint256 usual =
                fresh == 0 ? LIFT : Ranks.smallest(curvatures, clients.length - fresh + fresh / 2);
            uint256 unit = FULL * (magnitude(int256(usual - LIFT)) + FULL / 100);
            usual = least(usual, LIFT);
            for (uint256 i = 0; i < clients.length; ++i) {
                Client memory client = clients[i];
                uint256 own = client.isFresh ? curvatures[i] : usual;
                bool isWrong = own < usual || client.score > ONE;
                if (!isWrong && client.strikes == 0) continue;
                own = (12 * magnitude(int256(usual - own)) * client.steadiness) / unit;
                if (own > ODD_ROUND || client.score > ONE) own = ODD_ROUND;
                // Either way counts alike, so that noise alone keeps nobody out.
                own = isWrong ? client.strikes + own : excess(client.strikes, own);
                client.strikes = least(excess(own, 1), MOST_STRIKES);
                _raise(client, (ONE * client.strikes) / ALLOWED_STRIKES);
            }
        }
    }

    /// @notice For each client, 2 less its mean cosine with the others.
    function dissent(Matrix memory cosines, int256[] memory weights)
        internal
        pure
        returns (uint256[] memory found)
    {
        unchecked {
            int256[] memory products = cosines.times(weights, 0, weights.length);
            (, uint256 total) = Cosines.pivot(cosines.nearness, weights);
            found = new uint256[](weights.length);
            for (uint256 i = 0; i < weights.length; ++i) {
                uint256 own = uint256(weights[i]);
                found[i] = (FULL * (2 * total - own) - uint256(products[i])) / (total - own);
            }
        }
    }

    /// @dev Scores above 1 those who lie far out along the axis on which all vary most, and over
    /// half as far as the farthest. Also gives that variance. All is zero unless they are at least
    /// three and f / 2.
    function _farOut(Client[] memory clients, Matrix memory cosines, uint256 hostile)
        private
        pure
        returns (uint256[] memory gaps, uint256 variance)
    {
        unchecked {
            int256[] memory equal = new int256[](clients.length);
            for (uint256 i = 0; i < equal.length; ++i) {
                equal[i] = int256(FULL);
            }
            Axis memory axis = cosines.topAxis(equal);
            gaps = new uint256[](equal.length);
            for (uint256 i = 0; i < gaps.length; ++i) {
                gaps[i] = uint256(axis.along[i]) + axis.reach;
            }
            uint256 limit = Ranks.median(gaps);
            uint256 farthest = 0;
            for (uint256 i = 0; i < gaps.length; ++i) {
                uint256 gap = gaps[i] = magnitude(int256(gaps[i] - limit)) * clients[i].steadiness;
                if (gap > farthest) farthest = gap;
            }
            limit = Ranks.sumWithoutLargest(Ranks.copy(gaps), hostile) / (gaps.length - hostile);
            limit = greatest(BLOC_DISTANCE * (limit + FULL), farthest / 2);
            uint256 members = 0;
            for (uint256 i = 0; i < gaps.length; ++i) {
                uint256 gap = gaps[i];
                gaps[i] = gap > limit ? (ONE * gap) / limit : 0;
                if (gap > limit) ++members;
            }
            if (members < greatest(3, hostile / 2) || axis.variance == 0) {
                return (new uint256[](gaps.length), 0);
            }
            return (gaps, axis.variance);
        }
    }

    /// @dev The cube of each standing, but next to nothing for the flagged and for a `bloc`.
    function _trust(Client[] memory clients, uint256[] memory bloc)
        private
        pure
        returns (int256[] memory trust)
    {
        unchecked {
            trust = new int256[](bloc.length);
            for (uint256 i = 0; i < trust.length; ++i) {
                Client memory client = clients[i];
                uint256 standing = client.standing;
                bool isOut = bloc[i] != 0 || client.score > ONE || client.strikes > ALLOWED_STRIKES;
                trust[i] = int256(isOut ? 1 : (standing * standing * standing) >> (24 - BITS));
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

    function _raise(Client memory client, uint256 score) private pure {
        if (score > client.score) client.score = score;
    }
}
