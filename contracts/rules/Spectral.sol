// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Course, IRemembering, Notes} from "../IRemembering.sol";
import {Cohort, Flag, Verdict} from "../IRule.sol";
import {CrowdFloor} from "../libraries/CrowdFloor.sol";
import {Measurements} from "../libraries/Measurements.sol";
import {Ranks} from "../libraries/Ranks.sol";
import {BITS, Cosines, FULL, Matrix} from "./spectral/Cosines.sol";
import {Evidence, ONE} from "./spectral/Evidence.sol";
import {CLEAN, Client, Common, HEALING, Notebook, greatest, least} from "./spectral/Notebook.sol";

/// @notice The default rule; docs/filter.md says why it works. It flags the flagrant, lowers the
/// weights of those who keep pulling away from the others, and averages the rest by size. No size
/// or norm counts for more than the (f + 1)th largest. `fl_chain/protocol/spectral.py` is its twin.
contract Spectral is IRemembering {
    using Evidence for Client[];
    using Notebook for Common;
    using Notebook for Client;

    /// @dev A direction's cosine with the next step is this mix, over 2^32, of its inner product
    /// with the weighted sum and its heading.
    struct Mix {
        int256 ofProduct;
        int256 ofHeading;
    }

    int256 private constant HEADING_SCALE = int256((FULL << 46) / Measurements.UNIT ** 2);

    function name() external pure returns (string memory) {
        return "spectral";
    }

    function minClients(uint256 hostile) external pure returns (uint256) {
        return 2 * hostile + 1;
    }

    function remembers() external pure returns (bool) {
        return true;
    }

    /// @notice Judges as in a federation's first round.
    function judge(Cohort calldata cohort, bytes calldata)
        external
        pure
        returns (bytes memory nextState, Verdict memory verdict)
    {
        uint256 count = cohort.norms.length;
        Notes memory blank = Notes(0, new uint256[](count));
        return (nextState, _judge(cohort, Course(new int256[](count), 0, 0), blank));
    }

    function judgeWithNotes(Cohort calldata cohort, Course calldata course, Notes calldata notes)
        external
        pure
        returns (Verdict memory verdict, Notes memory next)
    {
        verdict = _judge(cohort, course, next = notes);
    }

    /// @dev Also rewrites `notes`.
    function _judge(Cohort calldata cohort, Course memory course, Notes memory notes)
        private
        pure
        returns (Verdict memory verdict)
    {
        (Common memory common, uint256 hostile) = (Notebook.unpack(notes.common), cohort.hostile);
        (Client[] memory clients, uint256 longest) = _recall(cohort, course, notes.clients, common);
        Matrix memory cosines = Cosines.read(cohort.measurements, clients.length);
        clients.weighDissent(Evidence.dissent(cosines, clients.trim(cosines, hostile)), hostile);
        clients.countStrikes();
        verdict.flags = _flags(clients, greatest(clients.length - hostile, hostile + 3));
        _weigh(clients, longest, hostile, verdict);

        (int256[] memory weights, uint256 total) = _floored(verdict.weights, hostile);
        int256[] memory products = Cosines.times(cosines, weights, 0, weights.length);
        Mix memory mix = _nextStep(weights, products, course, common, verdict.step, total);
        notes.common = common.pack();
        _write(clients, products, mix, notes.clients, common.clock);
    }

    /// @dev Reads each client's note, and scores its norm, less what a size above the limit
    /// explains. Also raises the peak, and turns the course's headings into cosines. `longest` is
    /// the (f + 1)th largest norm.
    function _recall(
        Cohort calldata cohort,
        Course memory course,
        uint256[] memory words,
        Common memory common
    ) private pure returns (Client[] memory clients, uint256 longest) {
        unchecked {
            longest = _limit(cohort.norms, cohort.hostile);
            uint256 largest = _limit(cohort.sizes, cohort.hostile);
            common.peak = greatest(common.peak, longest);
            // A newcomer to a trained model has a long update, but not as long as all had at first.
            uint256 tooLong = 3 * least(greatest(common.peak / 6, longest), 4 * longest);
            clients = new Client[](words.length);
            for (uint256 i = 0; i < clients.length; ++i) {
                Client memory client = clients[i];
                client.unpack(words[i], common.clock);
                client.heading = (course.headings[i] * HEADING_SCALE) >> 46;
                course.headings[i] = client.heading;
                uint256 size = cohort.sizes[i];
                (client.norm, client.size) = (cohort.norms[i], least(size, largest));
                client.steadiness = least((4 * FULL * client.size) / largest, FULL);
                client.score = (ONE * client.norm * client.size) / (size * tooLong);
            }
        }
    }

    /// @dev The (f + 1)th largest value. It reorders them.
    function _limit(uint256[] memory values, uint256 hostile) private pure returns (uint256) {
        Ranks.moveLargestToEnd(values, hostile + 1);
        return values[values.length - hostile - 1];
    }

    /// @dev The scores above 1, but for the `trusted` lowest. Later positions lose a tie.
    function _flags(Client[] memory clients, uint256 trusted)
        private
        pure
        returns (Flag[] memory flags)
    {
        unchecked {
            uint256[] memory keys = new uint256[](clients.length);
            uint256 count = 0;
            for (uint256 i = 0; i < keys.length; ++i) {
                uint256 score = clients[i].score;
                if (score > ONE) (keys[i], count) = ((score << 7) | i, count + 1);
            }
            uint256 spared = trusted + count > keys.length ? Ranks.smallest(keys, trusted - 1) : 0;
            flags = new Flag[](least(count, keys.length - trusted));
            count = 0;
            for (uint256 i = 0; count < flags.length; ++i) {
                if (keys[i] <= spared) continue;
                (flags[count].position, flags[count].score) = (i, keys[i] >> 7);
                ++count;
                clients[i].size = 0; // and so its weight
            }
        }
    }

    /// @dev Moves each standing by what this round left of it, and sets the weights and the step.
    function _weigh(
        Client[] memory clients,
        uint256 longest,
        uint256 hostile,
        Verdict memory verdict
    ) private pure {
        unchecked {
            uint256[] memory weights = verdict.weights = new uint256[](clients.length);
            for (uint256 i = 0; i < weights.length; ++i) {
                weights[i] = clients[i].kept;
            }
            uint256 typical = greatest(_limit(weights, (weights.length - 1) / 2), 1); // the median
            uint256 total = 0;
            for (uint256 i = 0; i < weights.length; ++i) {
                Client memory client = clients[i];
                uint256 share = (client.kept * FULL) / typical;
                if (share > FULL || hostile == 0) share = FULL;
                uint256 standing = client.standing;
                standing -= (standing * (FULL - share)) / (5 * FULL);
                client.standing = standing = least(standing + HEALING, CLEAN);
                // With no last round to average with, this one counts in full.
                share = (client.isFresh ? FULL : share + 1) * standing * standing * standing;
                total += share *= client.size;
                verdict.step += weights[i] = share * least(client.norm, longest);
            }
            verdict.step /= total;
        }
    }

    function _floored(uint256[] memory proportions, uint256 hostile)
        private
        pure
        returns (int256[] memory weights, uint256 total)
    {
        proportions = Ranks.copy(proportions);
        CrowdFloor.enforce(proportions, hostile);
        weights = new int256[](proportions.length);
        unchecked {
            for (uint256 i = 0; i < weights.length; ++i) {
                total += uint256(weights[i] = int256(proportions[i]));
            }
        }
    }

    /// @dev Works out the step that the edges will take with momentum, and notes its length.
    /// @param products Each direction's inner product with the sum under these `weights`.
    function _nextStep(
        int256[] memory weights,
        int256[] memory products,
        Course memory course,
        Common memory common,
        uint256 step,
        uint256 total
    ) private pure returns (Mix memory) {
        unchecked {
            uint256 size = Math.sqrt(Cosines.positiveDot(weights, products) * FULL) + 1;
            step = (step * size) / (FULL * total); // now the aggregate's length
            uint256 onward = (Cosines.positiveDot(weights, course.headings) * FULL) / size;
            uint256 carried = (course.slope * step * onward) >> (2 * BITS);
            carried = least(carried, (course.most * common.length) >> BITS);
            uint256 length = step ** 2 + ((2 * step * carried * onward) >> BITS) + carried ** 2;
            common.length = length = Math.sqrt(length) + 1;
            step = (step << (32 + BITS)) / (size * length);
            return Mix(int256(step), int256((carried << 32) / length));
        }
    }

    /// @dev Notes how hard each update pulls along the next step, and packs each note.
    function _write(
        Client[] memory clients,
        int256[] memory products,
        Mix memory mix,
        uint256[] memory words,
        uint256 clock
    ) private pure {
        unchecked {
            for (uint256 i = 0; i < words.length; ++i) {
                Client memory client = clients[i];
                int256 cosine = products[i] * mix.ofProduct + client.heading * mix.ofHeading;
                cosine >>= 32;
                if (cosine > int256(FULL)) cosine = int256(FULL);
                if (cosine < -int256(FULL)) cosine = -int256(FULL);
                client.pull = (int256(client.norm) * cosine) >> BITS;
                words[i] = client.pack(clock);
            }
        }
    }
}
