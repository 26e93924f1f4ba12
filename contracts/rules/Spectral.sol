// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Course, IRemembering, Notes} from "../IRemembering.sol";
import {Cohort, Flag, Verdict} from "../IRule.sol";
import {CrowdFloor} from "../libraries/CrowdFloor.sol";
import {Measurements} from "../libraries/Measurements.sol";
import {Ranks} from "../libraries/Ranks.sol";
import {BITS, Cosines, FULL} from "./spectral/Cosines.sol";
import {Evidence, Findings, ONE} from "./spectral/Evidence.sol";
import {CLEAN, Common, HEALING, Note, Notebook, greatest, least} from "./spectral/Notebook.sol";

/// @notice The default rule; docs/filter.md says why it works. It flags the flagrant, lowers the
/// weights of those who keep pulling away from the others, and averages the rest by size. No size
/// or norm counts for more than the (f + 1)th largest. `fl_chain/protocol/spectral.py` is its twin.
contract Spectral is IRemembering {
    using Evidence for Findings;
    using Notebook for Common;
    using Notebook for Note;

    int256 private constant HEADING_SCALE = int256((FULL << 46) / Measurements.UNIT ** 2);

    /// @dev The (f + 1)th largest norm and size.
    struct Limits {
        uint256 norm;
        uint256 size;
    }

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

    function judgeWithNotes(Cohort calldata cohort, Course calldata course, Notes memory notes)
        external
        pure
        returns (Verdict memory verdict, Notes memory next)
    {
        return (_judge(cohort, course, notes), notes);
    }

    /// @dev Also rewrites `notes`.
    function _judge(Cohort calldata cohort, Course memory course, Notes memory notes)
        private
        pure
        returns (Verdict memory verdict)
    {
        (uint256[] memory norms, uint256[] memory sizes) = (cohort.norms, cohort.sizes);
        Common memory common = Notebook.unpack(notes.common);
        Findings memory found = _recall(cohort, course.headings, notes.clients, common.clock);
        uint256 rank = norms.length - found.hostile - 1;
        Limits memory limits = Limits(Ranks.smallest(norms, rank), Ranks.smallest(sizes, rank));
        common.peak = greatest(common.peak, limits.norm);

        _scoreNorms(found.scores, norms, sizes, limits, common.peak);
        found.findBloc();
        found.weighDissent(found.trim());
        found.countStrikes(norms);
        verdict.flags = _flags(found.scores, greatest(rank + 1, found.hostile + 3));
        _weigh(found, norms, sizes, limits, verdict);

        common.length = _notePulls(found, norms, course, verdict, common.length);
        notes.common = common.pack();
        for (uint256 i = 0; i < norms.length; ++i) {
            notes.clients[i] = found.notes[i].pack(common.clock);
        }
    }

    /// @dev Turns `headings` into cosines, in place.
    function _recall(
        Cohort calldata cohort,
        int256[] memory headings,
        uint256[] memory words,
        uint256 clock
    ) private pure returns (Findings memory found) {
        uint256 count = words.length;
        (found.hostile, found.headings) = (cohort.hostile, headings);
        found.cosines = Cosines.read(cohort.measurements, count);
        (found.notes, found.scores) = (new Note[](count), new uint256[](count));
        found.kept = new uint256[](count);
        unchecked {
            for (uint256 i = 0; i < count; ++i) {
                found.notes[i].unpack(words[i], clock);
                headings[i] = (headings[i] * HEADING_SCALE) >> 46;
            }
        }
    }

    /// @dev Scores each norm, less what a size above the limit explains.
    function _scoreNorms(
        uint256[] memory scores,
        uint256[] memory norms,
        uint256[] memory sizes,
        Limits memory limits,
        uint256 peak
    ) private pure {
        unchecked {
            // A newcomer to a trained model has a long update, but not as long as all had at first.
            uint256 tooLong = 3 * least(greatest(peak / 6, limits.norm), 4 * limits.norm);
            for (uint256 i = 0; i < scores.length; ++i) {
                uint256 size = sizes[i];
                scores[i] = (ONE * norms[i] * least(size, limits.size)) / (size * tooLong);
            }
        }
    }

    /// @dev The scores above 1, but for the `trusted` lowest. Later positions lose a tie.
    function _flags(uint256[] memory scores, uint256 trusted)
        private
        pure
        returns (Flag[] memory flags)
    {
        unchecked {
            uint256[] memory keys = new uint256[](scores.length);
            uint256 count = 0;
            for (uint256 i = 0; i < keys.length; ++i) {
                if (scores[i] <= ONE) continue;
                keys[i] = (scores[i] << 7) | i;
                ++count;
            }
            uint256 spared = trusted + count > keys.length ? Ranks.smallest(keys, trusted - 1) : 0;
            flags = new Flag[](least(count, keys.length - trusted));
            count = 0;
            for (uint256 i = 0; count < flags.length; ++i) {
                if (keys[i] <= spared) continue;
                flags[count] = Flag(i, scores[i]);
                ++count;
            }
        }
    }

    /// @dev Moves each standing by what this round left of it, and sets the weights and the step.
    function _weigh(
        Findings memory found,
        uint256[] memory norms,
        uint256[] memory sizes,
        Limits memory limits,
        Verdict memory verdict
    ) private pure {
        unchecked {
            uint256[] memory weights = verdict.weights = new uint256[](norms.length);
            uint256 typical = greatest(Ranks.median(found.kept), 1);
            for (uint256 i = 0; i < weights.length; ++i) {
                Note memory note = found.notes[i];
                uint256 share =
                    found.hostile == 0 ? FULL : least((found.kept[i] * FULL) / typical, FULL);
                note.standing -= (note.standing * (FULL - share)) / (5 * FULL);
                note.standing = least(note.standing + HEALING, CLEAN);
                // With no last round to average with, this one counts in full.
                share = note.isFresh ? FULL : share + 1;
                weights[i] = note.standing * note.standing * note.standing * share;
            }
            for (uint256 i = 0; i < verdict.flags.length; ++i) {
                weights[verdict.flags[i].position] = 0;
            }
            (uint256 total, uint256 lengths) = (0, 0);
            for (uint256 i = 0; i < weights.length; ++i) {
                uint256 weight = weights[i] * least(sizes[i], limits.size);
                total += weight;
                lengths += weights[i] = weight * least(norms[i], limits.norm);
            }
            verdict.step = lengths / total;
        }
    }

    /// @dev Works out the step that the edges will take, under the crowd floor and with momentum.
    /// Notes how hard each update pulls along it, and gives its length.
    function _notePulls(
        Findings memory found,
        uint256[] memory norms,
        Course memory course,
        Verdict memory verdict,
        uint256 length
    ) private pure returns (uint256) {
        unchecked {
            (int256[] memory weights, uint256 total) = _floored(verdict.weights, found.hostile);
            int256[] memory products = Cosines.times(found.cosines, weights, 0, weights.length);
            uint256 size = Math.sqrt(Cosines.positiveDot(weights, products) * FULL) + 1;
            uint256 aggregate = (verdict.step * size) / (FULL * total);
            uint256 onward = (Cosines.positiveDot(weights, course.headings) * FULL) / size;
            uint256 carried = (course.slope * aggregate * onward) >> (2 * BITS);
            carried = least(carried, (course.most * length) >> BITS);
            length = aggregate ** 2 + ((2 * aggregate * carried * onward) >> BITS) + carried ** 2;
            length = Math.sqrt(length) + 1;
            aggregate = (aggregate << (32 + BITS)) / (size * length);
            _project(found, norms, products, int256(aggregate), int256((carried << 32) / length));
            return length;
        }
    }

    /// @dev Sets each pull, from the shares that the aggregate and the last step have in the next.
    function _project(
        Findings memory found,
        uint256[] memory norms,
        int256[] memory products,
        int256 ofProduct,
        int256 ofHeading
    ) private pure {
        unchecked {
            for (uint256 i = 0; i < norms.length; ++i) {
                int256 cosine = (products[i] * ofProduct + found.headings[i] * ofHeading) >> 32;
                if (cosine > int256(FULL)) cosine = int256(FULL);
                if (cosine < -int256(FULL)) cosine = -int256(FULL);
                found.notes[i].pull = (int256(norms[i]) * cosine) >> BITS;
            }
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
}
