// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IFederation} from "./IFederation.sol";
import {Course, IRemembering, Notes} from "./IRemembering.sol";
import {Cohort, IRule, Verdict} from "./IRule.sol";
import {NoteKeeper} from "./NoteKeeper.sol";
import {Bitmap} from "./libraries/Bitmap.sol";
import {CrowdFloor} from "./libraries/CrowdFloor.sol";
import {Measurements} from "./libraries/Measurements.sol";
import {RawBytes} from "./libraries/RawBytes.sol";
import {Seats} from "./libraries/Seats.sol";

/// @notice Who is weighed in a round.
/// @param seats Where `Seats` keeps the round's members; `clients` and `edges` count them.
/// @param hostile How many of the round's clients may be hostile (f).
/// @param cohort The cohort's seats, as a bitmap.
/// @param accepted The same, without the rejected clients.
struct Lineup {
    address seats;
    uint256 clients;
    uint256 edges;
    uint256 hostile;
    uint256 cohort;
    uint256 accepted;
}

/// @notice A rule's answer, by seat and under the crowd floor.
/// @param nextState Empty unless the rule paused, in which case the other fields are empty.
/// @param flagged The seats of the flagged clients, in the rule's order, as are their `scores`.
/// @param weights One for each seat. Unusable unless `floorMet`.
/// @param capped The seats whose weights the crowd floor lowered, as a bitmap.
/// @param notes As `NotesWritten` has them; empty unless they were kept.
struct Weighing {
    bytes nextState;
    uint256[] flagged;
    uint256[] scores;
    uint256[] weights;
    uint256 step;
    bool floorMet;
    uint256 capped;
    bytes notes;
}

/// @notice Prepares a rule's input, and turns its verdict into a round's weights. A rule knows only
/// the accepted clients, by position; a round knows all its clients, by seat.
/// @dev `Federation` creates it, and keeps this arithmetic here to stay within EIP-170. It trusts
/// its arguments, but keeps notes only for the federation, so no other call can affect a round.
///
/// The rule must see the federation as its caller, so the federation carries the call and the
/// answer. Both travel as raw bytes, which spares it the code to encode and decode them.
contract Weigher is NoteKeeper {
    using Bitmap for uint256;
    using Seats for address;

    address private immutable FEDERATION = msg.sender;

    constructor(address rule, uint256 clients) NoteKeeper(rule, clients) {}

    /// @notice Returns, as raw bytes, the calldata that asks the rule about the accepted clients.
    /// @param norms The declared norms, by seat.
    /// @param measurements Of the whole cohort.
    function encodeJudge(
        Lineup calldata lineup,
        uint256[] calldata norms,
        bytes calldata measurements,
        bytes calldata state
    ) external view {
        (Cohort memory cohort, uint256[] memory positions, uint256[] memory ids) =
            _cohort(lineup, norms);
        uint256 measured = lineup.cohort.count();
        cohort.measurements =
            Measurements.keep(measurements[:Measurements.size(measured)], positions);
        if (!REMEMBERS) RawBytes.reply(abi.encodeCall(IRule.judge, (cohort, state)));
        Course memory course = _course(measurements, measured, positions);
        Notes memory notes = notesOf(ids);
        RawBytes.reply(abi.encodeCall(IRemembering.judgeWithNotes, (cohort, course, notes)));
    }

    /// @notice Reads what the rule returned, applies the crowd floor, and keeps any notes. Reverts
    /// if the verdict breaks `IRule`'s limits.
    function weigh(Lineup calldata lineup, bytes calldata answer)
        external
        returns (Weighing memory weighing)
    {
        Verdict memory verdict;
        if (!REMEMBERS) {
            (weighing.nextState, verdict) = abi.decode(answer, (bytes, Verdict));
            if (weighing.nextState.length == 0) _bySeat(lineup, verdict, weighing);
            return weighing;
        }
        Notes memory notes;
        (verdict, notes) = abi.decode(answer, (Verdict, Notes));
        uint256[] memory ids = _bySeat(lineup, verdict, weighing);
        if (!weighing.floorMet || msg.sender != FEDERATION) return weighing;
        (address seats, uint256 edges) = (lineup.seats, lineup.edges);
        for (uint256 i = 0; i < ids.length; ++i) {
            ids[i] = Seats.idIn(seats.clientWord(edges, ids[i]));
        }
        _keep(ids, notes);
        weighing.notes = abi.encodePacked(notes.common, notes.clients);
    }

    /// @dev Fills in the weighing, and gives the accepted clients' seats.
    function _bySeat(Lineup calldata lineup, Verdict memory verdict, Weighing memory weighing)
        private
        pure
        returns (uint256[] memory seats)
    {
        seats = lineup.accepted.members();
        if (verdict.weights.length != seats.length || verdict.step >> 96 != 0) {
            revert IFederation.BadVerdict();
        }
        weighing.flagged = new uint256[](verdict.flags.length);
        weighing.scores = new uint256[](verdict.flags.length);
        for (uint256 i = 0; i < verdict.flags.length; ++i) {
            weighing.flagged[i] = seats[verdict.flags[i].position];
            weighing.scores[i] = verdict.flags[i].score;
        }
        uint256[] memory weights = new uint256[](lineup.clients);
        for (uint256 i = 0; i < seats.length; ++i) {
            uint256 weight = verdict.weights[i];
            if (weight >> 192 != 0) revert IFederation.BadVerdict();
            weights[seats[i]] = weight;
        }
        (weighing.floorMet, weighing.capped) = CrowdFloor.enforce(weights, lineup.hostile);
        (weighing.weights, weighing.step) = (weights, verdict.step);
    }

    function _course(bytes calldata measurements, uint256 measured, uint256[] memory positions)
        private
        pure
        returns (Course memory course)
    {
        course.headings = new int256[](positions.length);
        for (uint256 i = 0; i < positions.length; ++i) {
            course.headings[i] = Measurements.heading(measurements, measured, positions[i]);
        }
        (course.most, course.slope) = Measurements.momentum(measurements);
    }

    /// @dev The cohort but for its measurements, and the accepted clients' positions among those
    /// and ids.
    function _cohort(Lineup calldata lineup, uint256[] calldata norms)
        private
        view
        returns (Cohort memory cohort, uint256[] memory positions, uint256[] memory ids)
    {
        (uint256 accepted, uint256 count) = (lineup.accepted, lineup.accepted.count());
        (positions, ids) = (new uint256[](count), new uint256[](count));
        cohort.hostile = lineup.hostile;
        (cohort.norms, cohort.sizes) = (new uint256[](count), new uint256[](count));
        // `position` counts the whole cohort, as the measurements do, and `i` the accepted alone.
        uint256 position = 0;
        uint256 i = 0;
        unchecked {
            for (uint256 seat = 0; i < count; ++seat) {
                if (accepted.has(seat)) {
                    uint256 word = lineup.seats.clientWord(lineup.edges, seat);
                    positions[i] = position;
                    cohort.norms[i] = norms[seat];
                    cohort.sizes[i] = Seats.sizeIn(word);
                    ids[i] = Seats.idIn(word);
                    ++i;
                }
                if (lineup.cohort.has(seat)) ++position;
            }
        }
    }
}
