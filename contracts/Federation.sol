// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IFederation} from "./IFederation.sol";
import {IRule} from "./IRule.sol";
import {Roster} from "./Roster.sol";
import {Rounds} from "./Rounds.sol";
import {Lineup, Weigher, Weighing} from "./Weigher.sol";
import {Bitmap} from "./libraries/Bitmap.sol";
import {Measurements} from "./libraries/Measurements.sol";
import {RawBytes} from "./libraries/RawBytes.sol";

/// @notice A federation whose distances are public, and whose rule runs on the chain.
/// @dev `Rounds` has every other step. The verdict's arithmetic is in `Weigher`, which this
/// contract creates, and which keeps the rule's notes.
contract Federation is IFederation, Rounds {
    using Bitmap for uint256;
    using Bitmap for uint128;
    using RawBytes for address;

    address public immutable WEIGHER;
    IRule private immutable RULE;

    /// @dev The hash of the state that the rule paused with, or zero.
    mapping(uint256 round => bytes32) private _ruleStates;

    constructor(Roster roster) Rounds(roster, false) {
        (,,, RULE) = roster.charter();
        WEIGHER = address(new Weigher(address(RULE), _clientCount));
    }

    function filter(
        uint256 number,
        Record[] calldata records,
        bytes calldata measurements,
        bytes calldata state
    ) external {
        Round storage round = _during(number, Phase.Filtering);
        _checkLength(measurements, round.cohort.count());
        for (uint256 chunk = 0; chunk < _chunks(measurements.length); ++chunk) {
            _match(_chunkHash(measurements, chunk), _chunkHashes[chunk]);
        }
        _match(state.length == 0 ? bytes32(0) : keccak256(state), _ruleStates[number]);

        uint256[] memory norms = _norms(records);
        Lineup memory lineup = _screen(round.cohort, measurements, state.length == 0);
        uint256 accepted = lineup.accepted.count();
        if (accepted < _minClients) return _abort("too few clients passed their proofs");

        Weighing memory weighing = _weigh(lineup, norms, measurements, state);
        if (weighing.nextState.length == 0) return _fixWeights(round, accepted, weighing);
        _ruleStates[number] = keccak256(weighing.nextState);
        emit FilterPaused(number, weighing.nextState);
    }

    function kind() external pure returns (uint256 version, bool isSealed) {
        return (VERSION, false);
    }

    /// @dev Rejects the clients whose proof or length is wrong, and says who is left.
    /// @param announce Whether to log and count the rejections. A resumed filter has done so.
    function _screen(uint256 cohort, bytes calldata measurements, bool announce)
        private
        returns (Lineup memory lineup)
    {
        (lineup.seats, lineup.clients, lineup.edges) = (_seats, _clientCount, _edgeCount);
        (lineup.hostile, lineup.cohort, lineup.accepted) = (_hostile, cohort, cohort);
        uint256[] memory seats = cohort.members();
        for (uint256 position = 0; position < seats.length; ++position) {
            string memory fault = Measurements.fault(measurements, position);
            if (bytes(fault).length == 0) continue;
            uint256 seat = seats[position];
            lineup.accepted ^= 1 << seat;
            if (announce) emit ClientRejected(_number, seat, _note(seat, true), fault);
        }
    }

    /// @dev Logs the flags and fixes the weights. Aborts the round if they miss the crowd floor.
    function _fixWeights(Round storage round, uint256 accepted, Weighing memory weighing) private {
        uint256 number = _number;
        for (uint256 i = 0; i < weighing.flagged.length; ++i) {
            uint256 seat = weighing.flagged[i];
            emit ClientFlagged(number, seat, _note(seat, false), weighing.scores[i]);
        }
        if (!weighing.floorMet) return _abort("too few clients have weight to hide one another");

        bytes32 hash = keccak256(abi.encode(_sealOf(round), weighing.weights, weighing.step));
        _beginOpening(round, accepted, hash);
        uint256 capped = weighing.capped;
        emit WeightsFixed(number, hash, weighing.weights, weighing.step, capped != 0);
        if (capped != 0) emit WeightsCapped(number, capped.members());
        if (weighing.notes.length != 0) emit NotesWritten(number, weighing.notes);
    }

    /// @dev Gives the declared norms, by seat. Reverts unless these are the round's records.
    function _norms(Record[] calldata records) private view returns (uint256[] memory norms) {
        norms = new uint256[](_clientCount);
        bytes32 chained = _noRecords();
        for (uint256 i = 0; i < records.length; ++i) {
            Record calldata entry = records[i];
            chained = _chain(chained, entry.client, entry.norm, entry.manifestHash);
            norms[entry.client] = entry.norm;
        }
        _match(chained, _records);
    }

    /// @dev Calls the rule, and applies the crowd floor. A rule's revert is passed on as it is.
    function _weigh(
        Lineup memory lineup,
        uint256[] memory norms,
        bytes calldata measurements,
        bytes calldata state
    ) private returns (Weighing memory) {
        bytes memory judge =
            WEIGHER.read(abi.encodeCall(Weigher.encodeJudge, (lineup, norms, measurements, state)));
        return Weigher(WEIGHER).weigh(lineup, address(RULE).read(judge));
    }
}
