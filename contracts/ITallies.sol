// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IAggregation} from "./IAggregation.sol";

/// @notice A federation's tallies: exact sums of the sites' answers to one question each. An answer
/// is dealt, recorded and attested as an update is. The edges then post only two validity values
/// for each, open the sum of the valid answers, and vote for its hash.
/// @dev Tallies are numbered from 2^31 + 1, so that no number is also a round's. One runs at a
/// time, beside the federation's rounds, and has the members and the terms of the round that
/// committed its model, so that the owner cannot seat others for it. The owner's questions have
/// those of the roster's latest amendment.
interface ITallies is IAggregation {
    /// @notice What the edges made of a tally's sum.
    /// @param isBest Whether the sites find the scored model better than the best so far.
    /// @param report The model's scores, as JSON. The contract never reads it.
    struct Result {
        bytes32 sumHash;
        bool isBest;
        bytes report;
    }

    /// @notice All that a successor takes over.
    /// @param asked The last model that the sites were asked to score, by the count of commits.
    /// @param best The best model, by the count of commits; 0 until one is scored.
    /// @param sinceBest How many models were scored after that one.
    /// @param judges Where `Seats` keeps the `judgeCount` edges that committed the last scores. If
    /// more than e have gone, their best is dropped: they may have been the owner's.
    /// @param panel The only clients whose counts are ever summed; empty until it is fixed. The
    /// sums of two sets that differ by one client would show that client's counts. These are
    /// accounts, as the owner could give an id to another site unnoticed.
    struct Standing {
        uint32 asked;
        uint32 best;
        uint32 sinceBest;
        address judges;
        uint8 judgeCount;
        bytes32 bestModel;
        address[] panel;
    }

    /// @notice These seats' answers are valid, and their sum may be opened.
    event AnswersAccepted(uint256 indexed round, uint256[] clients);
    event PanelFixed(uint256 indexed round, address[] accounts);
    event ResultVoted(uint256 indexed round, uint256 indexed edge, bytes32 resultHash);
    /// @param commits The scored model's, or 0 for the owner's question.
    event TallyCommitted(uint256 indexed round, uint256 commits, Result result);

    error ModelAlreadyPublished(bytes32 modelHash);
    error AlreadyAnswered(uint256 round);
    error NothingToScore(uint256 commits);
    error NoSeats();
    error Retired(address successor);

    /// @notice Starts a tally on the sites' data. Only the owner may, before the first model, and
    /// only while no sum of this subject may have been opened.
    /// @param subject The hash of the question. A site answers only one that it works out itself.
    /// @param hasCounts Whether the question asks for counts, so that the tally fixes the panel.
    function ask(bytes32 subject, bool hasCounts) external;

    /// @notice Starts the tally of the committed model's scores. The owner may, or any edge, once
    /// for each model that the edges commit under these contracts.
    function askForScores() external;

    /// @notice Votes for what the calling edge made of the sum. Each edge may once, and e + 1 equal
    /// votes commit it.
    /// @param weightsHash The status's, which names the answers that the edge summed.
    function voteResult(uint256 number, bytes32 weightsHash, Result calldata result) external;

    /// @notice The best model, the panel, and how far the scoring has come.
    function standing() external view returns (Standing memory);

    /// @notice The edges of the tally that committed the last scores, and so the standing.
    function judges() external view returns (address[] memory);

    /// @notice The tally that accepted answers to the owner's question, and the hash of their sum
    /// if the edges committed one. Both are zero until then.
    function answerTo(bytes32 subject) external view returns (uint256 number, bytes32 sumHash);
}
