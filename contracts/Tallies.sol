// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Aggregation} from "./Aggregation.sol";
import {Seating} from "./IRoster.sol";
import {IRounds} from "./IRounds.sol";
import {ITallies} from "./ITallies.sol";
import {KeyAnnouncements} from "./KeyAnnouncements.sol";
import {Roster} from "./Roster.sol";
import {Bitmap} from "./libraries/Bitmap.sol";
import {Field} from "./libraries/Field.sol";
import {Seats} from "./libraries/Seats.sol";

/// @notice Exact private sums over a federation's sites. `ITallies` describes each function.
contract Tallies is ITallies, Aggregation, KeyAnnouncements {
    using Bitmap for uint256;
    using Bitmap for uint128;
    using Bitmap for uint8;
    using Seats for address;

    struct Answered {
        uint256 number;
        bytes32 sumHash;
    }

    uint32 private constant BEFORE_FIRST = 2 ** 31;
    uint256 private constant VALIDITY_BYTES = 16;
    /// @dev Before this model, scores fix the panel only if no site is absent. A site that is a
    /// little late should not be left out for good.
    uint256 private constant PANEL_BY_MODEL = 3;

    IRounds private immutable FEDERATION;

    mapping(bytes32 subject => Answered) public answerTo;
    Standing private _standing;
    /// @dev Whether the current tally may fix the panel though some sites are absent.
    bool private _fixesPanel;

    constructor(Roster roster)
        Aggregation(roster, IRounds(roster.federation()).INTERPOLATOR(), 1, 2)
    {
        (FEDERATION, _number) = (IRounds(roster.federation()), BEFORE_FIRST);
        emit Founded(VERSION, false);
        _takeOver(roster);
    }

    function ask(bytes32 subject, bool hasCounts) external {
        if (msg.sender != _owner()) revert NotTheOwner(msg.sender);
        bytes32 model = FEDERATION.modelHash();
        if (model != 0) revert ModelAlreadyPublished(model);
        uint256 earlier = answerTo[subject].number;
        if (earlier != 0) revert AlreadyAnswered(earlier);
        _begin(subject, 0, hasCounts, ROSTER.latest());
    }

    function askForScores() external {
        Status memory federation = FEDERATION.status();
        uint32 commits = uint32(federation.commits);
        if (commits <= _standing.asked) revert NothingToScore(commits);
        _standing.asked = commits;
        Round memory round = federation.round;
        for (uint256 number = federation.number; round.stage != Phase.Committed;) {
            if (round.stage == Phase.Idle) revert NothingToScore(commits);
            round = FEDERATION.getRound(--number);
        }
        _begin(federation.modelHash, commits, commits >= PANEL_BY_MODEL, round.seating);
        if (_judgesGone() > FAULTY) (_standing.best, _standing.sinceBest) = (0, 0);
    }

    function voteResult(uint256 number, bytes32 weightsHash, Result calldata result) external {
        Round storage round = _during(number, Phase.Opening);
        uint256 edge = _callingEdge();
        _match(weightsHash, _weightsHash);
        _useVote(round, edge);
        bytes32 resultHash = keccak256(abi.encode(result));
        emit ResultVoted(number, edge, resultHash);
        if (++_votes[number][resultHash] <= FAULTY) return;

        round.stage = Phase.Committed;
        emit TallyCommitted(number, _commits, result);
        if (_commits == 0) {
            answerTo[_subject].sumHash = result.sumHash;
            return;
        }
        (_standing.judges, _standing.judgeCount) = (_seats, _edgeCount);
        if (result.isBest) {
            (_standing.best, _standing.sinceBest, _standing.bestModel) = (_commits, 0, _subject);
        } else {
            ++_standing.sinceBest;
        }
    }

    function standing() external view returns (Standing memory) {
        return _standing;
    }

    function judges() public view returns (address[] memory edges) {
        edges = new address[](_standing.judgeCount);
        for (uint256 i = 0; i < edges.length; ++i) {
            edges[i] = _standing.judges.edgeAccount(i);
        }
    }

    /// @dev Accepts the answers whose validity values are zero. One chunk holds them all. Any other
    /// is left out, and not counted against its client: that is also how a site declines.
    function _afterResolve(Round storage round, uint256, bytes memory values) internal override {
        uint256[] memory seats = round.cohort.members();
        uint256 accepted = 0;
        for (uint256 position = 0; position < seats.length; ++position) {
            uint256 row = VALIDITY_BYTES * position;
            if (Field.wordAt(values, 0, row) | Field.wordAt(values, 0, row + 8) == 0) {
                accepted |= 1 << seats[position];
            }
        }
        seats = accepted.members();
        if (seats.length < _fewestClients()) return _abort("too few sites answered");

        (round.stage, round.weighed) = (Phase.Opening, true);
        _weightsHash = keccak256(abi.encode(_sealOf(round), accepted));
        emit AnswersAccepted(_number, seats);
        if (_commits == 0) answerTo[_subject].number = _number;
        bool isComplete = _commits != 0 && round.cohort == _clientCount.everyone();
        if (_standing.panel.length == 0 && (_fixesPanel || isComplete)) _fixPanel(seats);
    }

    /// @dev Three honest sites hide one another, and the honest are the majority.
    function _fewestClients() internal view override returns (uint256) {
        return uint256(_hostile) + Math.max(3, uint256(_hostile) + 1);
    }

    function _postSize(uint256 clients) internal pure override returns (uint256) {
        return VALIDITY_BYTES * clients;
    }

    /// @dev A tally may be aborted even once its sum is open, as it is then never repeated.
    function _overdue(Phase current) internal pure override returns (string memory) {
        bool unfinished = current == Phase.Resolving || current == Phase.Opening;
        return unfinished ? "the edges agreed on no sum before the deadline" : "";
    }

    function _begin(bytes32 subject, uint32 commits, bool fixesPanel, uint32 index) private {
        address successor = ROSTER.successor();
        if (successor != address(0)) revert Retired(successor);
        _betweenRounds();
        Seating memory seating = _seating(index);
        // Where clients are drawn, an amendment's seating has none.
        if (seating.seats.length() == 2 * uint256(seating.edges)) revert NoSeats();
        (_number, _subject, _commits, _fixesPanel) = (_number + 1, subject, commits, fixesPanel);
        _open(index, seating);
    }

    function _fixPanel(uint256[] memory seats) private {
        for (uint256 i = 0; i < seats.length; ++i) {
            _standing.panel.push(Seats.accountIn(_clientIn(seats[i])));
        }
        emit PanelFixed(_number, _standing.panel);
    }

    /// @dev Goes on from the last tallies of any predecessor. Their roster is retired, or this
    /// federation could not have taken over, so they start no further tally.
    function _takeOver(Roster roster) private {
        for (address earlier = roster.predecessor(); earlier != address(0);) {
            roster = IRounds(earlier).ROSTER();
            // Version 1 has no such function, and no predecessor.
            try roster.tallies() returns (address tallies) {
                if (tallies != address(0)) return _goOnFrom(ITallies(tallies));
            } catch {
                return;
            }
            earlier = roster.predecessor();
        }
    }

    function _goOnFrom(ITallies earlier) private {
        Status memory last = earlier.status();
        if (last.phase != Phase.Idle && last.phase < Phase.Committed) {
            revert RoundInProgress(last.number, last.phase);
        }
        (_number, _standing) = (uint32(last.number), earlier.standing());
    }

    /// @dev How many of the edges that committed the last scores have no part in this tally.
    function _judgesGone() private view returns (uint256 gone) {
        address[] memory edges = judges();
        for (uint256 i = 0; i < edges.length; ++i) {
            if (_edgeOf(edges[i]) == _edgeCount) ++gone;
        }
    }
}
