// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Aggregation} from "./Aggregation.sol";
import {Interpolator} from "./Interpolator.sol";
import {Seating} from "./IRoster.sol";
import {IRounds} from "./IRounds.sol";
import {Roster} from "./Roster.sol";
import {Measurements} from "./libraries/Measurements.sol";
import {Seats} from "./libraries/Seats.sol";

/// @notice All that public and sealed rounds have in common: every step but the verdict.
/// `IRounds` describes each function.
/// @dev It starts each round and commits its model; the steps between are in `Aggregation`.
/// Liveness also assumes that the rule does not revert.
abstract contract Rounds is IRounds, Aggregation {
    address public immutable PREDECESSOR;

    uint256 public modelBytes;

    /// @param isSealed Whether norms stay off the chain. Each must then be recorded as zero.
    constructor(Roster roster, bool isSealed)
        Aggregation(
            roster, _newInterpolator(roster), isSealed ? 0 : 1, isSealed ? 1 : _maxNorm(roster)
        )
    {
        PREDECESSOR = roster.predecessor();
        emit Founded(VERSION, isSealed);
        if (PREDECESSOR != address(0)) _takeOver(IRounds(PREDECESSOR));
    }

    function publishModel(bytes32 firstModel, uint256 length) external {
        if (msg.sender != _owner()) revert NotTheOwner(msg.sender);
        if (_subject != 0) revert ModelAlreadyPublished(_subject);
        _checkModel(firstModel);
        modelBytes = length;
        _commit(0, firstModel);
    }

    function openRound() external {
        _checkModel(_subject);
        _betweenRounds();
        (uint32 index, Seating memory seating) = ROSTER.seat(_subject, ++_number, _commits);
        if (_commits >= seating.terms.models) revert Stopped(_commits);
        _open(index, seating);
    }

    function vote(uint256 number, bytes32 weightsHash, bytes32 nextModel) external {
        Round storage round = _during(number, Phase.Opening);
        uint256 edge = _callingEdge();
        _match(weightsHash, _weightsHash);
        _checkModel(nextModel);
        _useVote(round, edge);
        emit ModelVoted(number, edge, nextModel);

        if (++_votes[number][nextModel] <= FAULTY) return;
        round.stage = Phase.Committed;
        ++_commits;
        _beforeCommit();
        _commit(number, nextModel);
    }

    function reportStaleOpening(uint256 number, bytes32 openedWeights) external {
        Round storage round = _during(number, Phase.Opening);
        uint256 edge = _callingEdge();
        if (openedWeights == _weightsHash) revert NotStale();
        _useVote(round, edge);
        emit StaleOpeningReported(number, edge, openedWeights);

        if (++round.staleReports > FAULTY) {
            _abort("a reorganisation changed the weights after a sum was opened");
        }
    }

    function modelHash() external view returns (bytes32) {
        return _subject;
    }

    function committed(uint256 number, bytes32 model) external view returns (bool) {
        return _votes[number][model] > FAULTY;
    }

    function unpack(bytes calldata values, uint256 count, uint256 position)
        external
        pure
        returns (uint256 squaredNorm, bool proofHolds, uint256[] memory squaredDistances)
    {
        _checkLength(values, count);
        squaredNorm = Measurements.squaredNorm(values, position);
        proofHolds = Measurements.proofHolds(values, position);
        squaredDistances = new uint256[](count);
        Measurements.readDistances(values, position, squaredDistances);
    }

    function _postSize(uint256 clients) internal pure override returns (uint256) {
        return Measurements.postSize(clients);
    }

    function _overdue(Phase current) internal pure override returns (string memory) {
        bool unweighed = current == Phase.Resolving || current == Phase.Filtering;
        return unweighed ? "no weights were fixed before the deadline" : "";
    }

    /// @dev Runs as the edges commit a model, while `modelHash` is still the one before.
    // solhint-disable-next-line no-empty-blocks
    function _beforeCommit() internal virtual {}

    /// @dev Fixes the hash that names the round's weights, so that their sum may be opened.
    function _beginOpening(Round storage round, uint256 accepted, bytes32 weightsHash) internal {
        uint256 hostile = _hostile;
        if (accepted < 2 * hostile + 4 || hostile == 0) {
            emit FilteringWeakened(_number, hostile == 0 ? "off" : "degraded", accepted);
        }
        (round.stage, round.weighed, _weightsHash) = (Phase.Opening, true, weightsHash);
    }

    /// @dev Goes on from where a federation ended for good, with its model and its numbering.
    /// Version 1 cannot name a successor, so there it is enough that it has stopped.
    function _takeOver(IRounds predecessor) private {
        Status memory last = predecessor.status();
        Roster retired = predecessor.ROSTER();
        // Anyone can deploy more federations on a roster, but it serves only one.
        bool ended = retired.federation() == address(predecessor)
            && (last.phase == Phase.Idle || last.phase >= Phase.Committed);
        try retired.successor() returns (address successor) {
            ended = ended && successor == address(ROSTER);
        } catch {
            ended = ended && last.commits >= last.models;
        }
        if (!ended) revert NotTheSuccessor(address(predecessor));
        (_number, _commits) = (uint32(last.number), uint32(last.commits));
        (_subject, modelBytes) = (last.modelHash, predecessor.modelBytes());
        emit TookOver(last.number, address(predecessor), last.commits, last.modelHash);
    }

    /// @dev Counts a rejection or a flag in the roster, and gives the client's account.
    function _note(uint256 seat, bool rejected) internal returns (address) {
        uint256 client = _clientIn(seat);
        ROSTER.note(Seats.idIn(client), rejected);
        return Seats.accountIn(client);
    }

    function _commit(uint256 number, bytes32 model) private {
        _subject = model;
        emit ModelCommitted(number, model);
    }

    function _newInterpolator(Roster roster) private returns (address) {
        (uint256 colluding, uint256 faulty,,) = roster.charter();
        return address(new Interpolator(colluding, faulty));
    }

    function _maxNorm(Roster roster) private view returns (uint256 maxNorm) {
        (,, maxNorm,) = roster.charter();
    }

    function _checkModel(bytes32 model) private pure {
        if (model == 0) revert NoModel();
    }
}
