// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IRounds} from "./IRounds.sol";
import {IRule} from "./IRule.sol";
import {ISealedFederation} from "./ISealedFederation.sol";
import {Roster} from "./Roster.sol";
import {Rounds} from "./Rounds.sol";
import {Bitmap} from "./libraries/Bitmap.sol";
import {Field} from "./libraries/Field.sol";
import {Measurements} from "./libraries/Measurements.sol";
import {Seats} from "./libraries/Seats.sol";

/// @notice A federation whose norms and distances stay hidden, and whose edges vote on the verdict.
/// `ISealedFederation` describes each function, and `Rounds` has every other step.
contract SealedFederation is ISealedFederation, Rounds {
    using Bitmap for uint256;
    using Bitmap for uint128;
    using Bitmap for uint64;
    using Seats for address;

    /// @dev Belongs to the round `number`, and counts as empty in any other.
    struct Progress {
        uint32 number;
        uint104 failedProofs;
        uint64 judged;
    }

    uint256 public immutable VIEWING_SECONDS;

    bytes32 private _memoryHash;
    bytes32 private _previousModel;
    /// @dev From the current round's verdict. It becomes the memory only if a model is committed.
    bytes32 private _nextMemory = UNSET;
    Progress private _progress;
    /// @dev Each edge's last ballot. Only those of `_progress.judged` are the current round's.
    mapping(uint256 edge => bytes32) private _ballots;
    mapping(uint256 round => uint64) private _resetVotes;

    constructor(Roster roster, uint256 viewingSeconds) Rounds(roster, true) {
        VIEWING_SECONDS = viewingSeconds;
        if (PREDECESSOR == address(0)) return;
        // A public predecessor has no such function, and no memory.
        try ISealedFederation(PREDECESSOR).sealedStatus() returns (SealedStatus memory last) {
            _previousModel = last.previousModel;
            // One rule's notes mean nothing to another.
            if (_ruleHash(roster) == _ruleHash(IRounds(PREDECESSOR).ROSTER())) {
                _memoryHash = last.memoryHash;
            }
        } catch {} // solhint-disable-line no-empty-blocks
    }

    function voteVerdict(
        uint256 number,
        bytes32 seal,
        bytes32 memoryHash,
        bytes32 inputs,
        Ballot calldata ballot
    ) external {
        Round storage round = _during(number, Phase.Filtering);
        uint256 edge = _callingEdge();
        _match(seal, _sealOf(round));
        _match(memoryHash, _memoryHash);
        _match(inputs, _inputsOf(round));
        Progress memory progress = _currentProgress();
        uint256 accepted = _checkBallot(ballot, round.cohort ^ progress.failedProofs);

        progress.judged = _once(progress.judged, edge);
        bytes32 ballotHash = keccak256(abi.encode(ballot));
        (_progress, _ballots[edge]) = (progress, ballotHash);
        emit VerdictVoted(number, edge, ballotHash);
        if (!_isDecided(round, progress.judged, ballotHash)) return;

        emit VerdictFixed(number, ballotHash, ballot.weightsHash, memoryHash, ballot.nextMemory);
        _fixVerdict(round, ballot, accepted);
    }

    function voteReset(uint256 number, bytes32 memoryHash) external {
        _during(number, _betweenRounds());
        uint256 edge = _callingEdge();
        _match(memoryHash, _memoryHash);
        uint64 votes = _resetVotes[number] = _once(_resetVotes[number], edge);
        emit MemoryResetVoted(number, edge);
        if (votes.count() != FAULTY + 1) return;
        delete _memoryHash;
        emit MemoryReset(number);
    }

    function sealedStatus() external view returns (SealedStatus memory) {
        return SealedStatus({
            memoryHash: _memoryHash,
            previousModel: _previousModel,
            judged: _currentProgress().judged,
            resetVotes: _resetVotes[_number]
        });
    }

    function kind() external pure returns (uint256 version, bool isSealed) {
        return (VERSION, true);
    }

    /// @dev Rejects each client that has a validity value other than zero in this chunk. Those
    /// values carry no pad. A client's two may lie in different chunks.
    function _afterResolve(Round storage round, uint256 chunk, bytes memory values)
        internal
        override
    {
        Progress memory progress = _currentProgress();
        uint256[] memory seats = round.cohort.members();
        uint256 start = chunk * CHUNK_BYTES;
        uint256 failed = 0;
        for (uint256 position = 0; position < seats.length; ++position) {
            uint256 row = Measurements.size(position);
            uint256 validity =
                Field.wordAt(values, start, row + 8) | Field.wordAt(values, start, row + 16);
            if (validity != 0) failed |= 1 << seats[position];
        }
        failed &= ~uint256(progress.failedProofs);
        if (failed == 0) return;
        progress.failedProofs |= uint104(failed);
        _progress = progress;
        _reject(failed, "wrap-around proof failed");
    }

    function _beforeCommit() internal override {
        (_memoryHash, _previousModel) = (_nextMemory, _subject);
    }

    /// @dev Says whether e + 1 edges cast this ballot. One of them is honest, and honest edges all
    /// cast the same, so it then names those that cast another.
    function _isDecided(Round storage round, uint64 judged, bytes32 ballotHash)
        private
        returns (bool)
    {
        uint256[] memory voters = judged.members();
        uint256 others = 0;
        for (uint256 i = 0; i < voters.length; ++i) {
            if (_ballots[voters[i]] != ballotHash) others |= 1 << voters[i];
        }
        if (voters.length - others.count() <= FAULTY) return false;

        uint256[] memory liars = (others & ~uint256(round.named)).members();
        round.named |= uint64(others);
        for (uint256 i = 0; i < liars.length; ++i) {
            address account = _seats.edgeAccount(liars[i]);
            emit EdgeNamed(_number, liars[i], account, "voted for a wrong verdict");
        }
        return true;
    }

    function _fixVerdict(Round storage round, Ballot calldata ballot, uint256 accepted) private {
        _reject(ballot.tooShort, "direction too short");
        _reject(ballot.tooLong, "direction too long");
        if (accepted < _minClients) return _abort("too few clients passed their proofs");
        uint256[] memory flagged = ballot.flagged.members();
        for (uint256 i = 0; i < flagged.length; ++i) {
            emit ClientFlagged(_number, flagged[i], _note(flagged[i], false), 0);
        }
        if (ballot.weightsHash == 0) {
            return _abort("too few clients have weight to hide one another");
        }
        _nextMemory = ballot.nextMemory;
        _beginOpening(round, accepted, ballot.weightsHash);
    }

    function _reject(uint256 set, string memory reason) private {
        uint256[] memory seats = set.members();
        for (uint256 i = 0; i < seats.length; ++i) {
            emit ClientRejected(_number, seats[i], _note(seats[i], true), reason);
        }
    }

    function _ruleHash(Roster roster) private view returns (bytes32) {
        (,,, IRule rule) = roster.charter();
        return address(rule).codehash;
    }

    function _currentProgress() private view returns (Progress memory progress) {
        progress = _progress;
        if (progress.number != _number) progress = Progress(_number, 0, 0);
    }

    /// @dev One hash of the round's members and terms, and of its padded measurements.
    function _inputsOf(Round storage round) private view returns (bytes32 inputs) {
        inputs = _seatingHash(round);
        uint256 chunks = _chunksOf(round);
        for (uint256 chunk = 0; chunk < chunks; ++chunk) {
            inputs = keccak256(abi.encode(inputs, _chunkHashes[chunk]));
        }
    }

    /// @dev Gives the count of clients that a ballot accepts. Reverts unless its three sets are
    /// disjoint, and lie within `proven`, the cohort less the clients whose proofs failed.
    function _checkBallot(Ballot calldata ballot, uint256 proven) private pure returns (uint256) {
        (uint256 tooShort, uint256 tooLong) = (ballot.tooShort, ballot.tooLong);
        uint256 rejected = tooShort | tooLong;
        uint256 overlap = (tooShort & tooLong) | (rejected & ballot.flagged);
        if (overlap != 0 || (rejected | ballot.flagged) & ~proven != 0) revert BadBallot();
        return (proven ^ rejected).count();
    }
}
