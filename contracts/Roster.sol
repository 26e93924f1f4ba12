// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IRule} from "./IRule.sol";

/// @notice Who takes part in a federation, and on what terms. Fixed at deployment.
abstract contract Roster {
    /// @param colluding How many edges may pool what they see (t).
    /// @param faulty How many of those may also lie or vanish (e).
    /// @param hostile How many clients may be hostile (f).
    /// @param uploadSeconds From a round's opening until edges stop taking uploads.
    /// @param relaySeconds From then until recording ends, and again until attesting does.
    /// @param resolveSeconds From the seal until a round without weights may be aborted.
    /// @param maxNorm Every declared norm lies below this, with 18 decimals.
    struct Terms {
        uint8 colluding;
        uint8 faulty;
        uint8 hostile;
        uint32 uploadSeconds;
        uint32 relaySeconds;
        uint32 resolveSeconds;
        uint96 maxNorm;
        IRule rule;
    }

    /// @param sealingKey The X25519 key that clients seal seeds to.
    struct Edge {
        address account;
        bytes32 sealingKey;
    }

    /// @param size The client's weight under `mean`. The owner sets it, never the client.
    struct Client {
        address account;
        uint32 size;
    }

    /// @notice A client and its record: the rounds in which it was flagged, and rejected.
    /// It is for people to read; no rule sees it, as being an outlier is not punished.
    struct Member {
        address account;
        uint32 size;
        uint32 flagged;
        uint32 rejected;
    }

    uint256 internal constant MAX_CLIENTS = 100;
    uint256 internal constant MAX_EDGES = 64;
    uint256 internal constant MAX_SEEDS = 512;

    uint256 internal immutable CLIENTS;
    uint256 internal immutable EDGES;
    uint256 internal immutable COLLUDING;
    uint256 internal immutable FAULTY;
    uint256 internal immutable HOSTILE;
    /// @dev The fewest accepted clients whose sum may be opened.
    uint256 internal immutable MIN_CLIENTS;

    Terms internal _terms;
    Member[] internal _clients;
    Edge[] private _edges;
    mapping(address account => uint256 indexPlusOne) private _edgeNumbers;

    error BadEdgeCount(uint256 edges, uint256 colluding, uint256 faulty);
    error BadClientCount(uint256 clients, uint256 hostile);
    error TooManySeeds(uint256 seeds);
    error BadMember(address account);
    error ZeroLimit();
    error NotAnEdge(address account);

    constructor(Terms memory terms, Edge[] memory edges, Client[] memory clients) {
        (CLIENTS, EDGES) = (clients.length, edges.length);
        (COLLUDING, FAULTY, HOSTILE) = (terms.colluding, terms.faulty, terms.hostile);
        uint256 ruleNeeds = terms.rule.minClients(HOSTILE);
        MIN_CLIENTS = ruleNeeds > HOSTILE + 3 ? ruleNeeds : HOSTILE + 3;
        _checkCounts();
        if (
            terms.uploadSeconds == 0 || terms.relaySeconds == 0 || terms.resolveSeconds == 0
                || terms.maxNorm == 0
        ) revert ZeroLimit();

        _terms = terms;
        for (uint256 i = 0; i < edges.length; ++i) {
            address account = edges[i].account;
            if (account == address(0) || _edgeNumbers[account] != 0) revert BadMember(account);
            _edgeNumbers[account] = i + 1;
            _edges.push(edges[i]);
        }
        for (uint256 i = 0; i < clients.length; ++i) {
            address account = clients[i].account;
            if (account == address(0) || clients[i].size == 0) revert BadMember(account);
            for (uint256 j = 0; j < i; ++j) {
                if (clients[j].account == account) revert BadMember(account);
            }
            _clients.push(Member(account, clients[i].size, 0, 0));
        }
    }

    /// @notice The terms and the members. Everywhere else, a member is its index in these lists.
    function roster()
        external
        view
        returns (Terms memory terms, Edge[] memory edges, Member[] memory clients)
    {
        return (_terms, _edges, _clients);
    }

    function _callingEdge() internal view returns (uint256) {
        uint256 number = _edgeNumbers[msg.sender];
        if (number == 0) revert NotAnEdge(msg.sender);
        return number - 1;
    }

    function _edgeAccount(uint256 edge) internal view returns (address) {
        return _edges[edge].account;
    }

    function _checkCounts() private view {
        if (
            COLLUDING == 0 || FAULTY > COLLUDING || EDGES > MAX_EDGES
                || EDGES < 2 * COLLUDING + 1 + 2 * FAULTY
        ) revert BadEdgeCount(EDGES, COLLUDING, FAULTY);
        // The honest clients alone must be enough for a round.
        if (CLIENTS > MAX_CLIENTS || CLIENTS < HOSTILE + MIN_CLIENTS || CLIENTS < 3 * HOSTILE + 1) {
            revert BadClientCount(CLIENTS, HOSTILE);
        }
        uint256 seeds = 1;
        for (uint256 i = 0; i < COLLUDING; ++i) {
            seeds = (seeds * (EDGES - i)) / (i + 1);
        }
        if (seeds > MAX_SEEDS) revert TooManySeeds(seeds);
    }
}
