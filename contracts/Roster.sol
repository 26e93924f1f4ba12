// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Ownable, Ownable2Step} from "@openzeppelin/contracts/access/Ownable2Step.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";
import {Checkpoints} from "@openzeppelin/contracts/utils/structs/Checkpoints.sol";
import {Amendment, Charter, Client, Edge, IRoster, IServed, Seating, Terms} from "./IRoster.sol";
import {KeyAnnouncements} from "./KeyAnnouncements.sol";
import {Seats} from "./libraries/Seats.sol";

/// @notice Lists who takes part in a federation, and on what terms.
/// @dev The owner may amend it at any time. That holds from the next round on, as a round keeps the
/// `Seating` that it started with.
contract Roster is IRoster, KeyAnnouncements, Ownable2Step {
    using Checkpoints for Checkpoints.Trace208;
    using Seats for address;

    uint256 private constant MAX_INVITED = 100;
    uint256 private constant MAX_ENROLLED = 10_000;
    uint256 private constant MAX_EDGES = 64;
    uint256 private constant MAX_SEEDS = 512;
    uint32 private constant NO_ROUND_YET = type(uint32).max;

    /// @notice The block to read events from: none of the federation's is older.
    uint256 public immutable FIRST_BLOCK;
    Charter public charter;
    address public watermarks;
    address public tallies;
    /// @notice The federation that this one took over from, and the roster that takes over from it.
    address public predecessor;
    address public successor;
    /// @dev The present model, by the count of commits, and the first round that opened on it.
    uint32 private _commits = NO_ROUND_YET;
    uint32 private _firstRound;
    /// @dev How many rounds in a row were aborted on this model, with no amendment after the first
    /// of them opened.
    uint32 private _retries;
    address public federation;
    /// @notice The seating that the latest amendment made. Where clients are drawn, it has none.
    uint32 public latest;
    /// @dev The amendments that draws use: on the present model, and on the next.
    uint32 private _frozen;
    uint32 private _nextFrozen = NO_ROUND_YET;
    bytes public settings;

    Seating[] private _seatings;
    Origin[] private _origins;
    Member[] private _members;
    uint16[] private _enrolled;
    /// @dev For each place in `_enrolled`, the client that it held before each amendment that
    /// changed it. With these, every earlier enrolment can still be read.
    mapping(uint256 place => Checkpoints.Trace208) private _replaced;
    mapping(address account => bool) private _isClient;

    constructor(Charter memory fixedTerms, Amendment memory first) Ownable(msg.sender) {
        if (fixedTerms.maxNorm == 0) revert ZeroLimit();
        (FIRST_BLOCK, charter) = (block.number, fixedTerms);
        emit Chartered(fixedTerms, fixedTerms.rule.name());
        _amend(first);
    }

    /// @notice Names the federation that this roster serves, and its `Watermarks`. Only the owner
    /// may, and only once. After `succeed`, it must be one that took over from the predecessor.
    function serve(address only, address registry) external onlyOwner {
        if (federation != address(0)) revert AlreadyServing(federation);
        if (predecessor != address(0)) _followPredecessor(IServed(only));
        (federation, watermarks) = (only, registry);
        emit Serving(only, registry);
    }

    /// @notice Names the federation's `Tallies`. Only the owner may, and only once.
    function serveTallies(address only) external onlyOwner {
        if (tallies != address(0)) revert AlreadyServing(tallies);
        if (IServed(only).ROSTER() != address(this)) revert BadMember(only);
        tallies = only;
        emit ServingTallies(only);
    }

    /// @notice Changes the terms and the members, from the next round on. Only the owner may.
    // solhint-disable-next-line gas-calldata-parameters
    function amend(Amendment memory amendment) external onlyOwner {
        _amend(amendment);
    }

    /// @notice Names the federation that this one will take over from. Only the owner may, and only
    /// before `serve`.
    function succeed(address earlier) external onlyOwner {
        if (federation != address(0)) revert AlreadyServing(federation);
        if (earlier == address(0)) revert BadMember(earlier);
        predecessor = earlier;
    }

    /// @notice Lets no further round open, for good, and names the one roster whose federation may
    /// take over. A round under way is played to its end. Only the owner may, and only once.
    function retire(address next) external onlyOwner {
        if (successor != address(0)) revert AlreadyRetired(successor);
        if (next == address(0)) revert BadMember(next);
        successor = next;
        emit Retired(next);
    }

    /// @notice Gives a new round its seating. Only the federation may call it.
    /// @dev A draw's seed comes from the committed model. So a draw takes the clients, their count
    /// and f as they stood when the round that made that model opened: nobody knew it then.
    ///
    /// Each abort moves on to a model's next draw, but an amendment goes back to its first. Or the
    /// owner could abort rounds, under deadlines that nobody can meet, until it likes the draw.
    /// @param commits How many models the edges have committed; `model` is the last.
    function seat(bytes32 model, uint32 number, uint32 commits)
        external
        returns (uint32 index, Seating memory seating)
    {
        if (msg.sender != federation) revert NotTheFederation(msg.sender);
        if (successor != address(0)) revert AlreadyRetired(successor);
        index = latest;
        bool sameModel = commits == _commits;
        if (!sameModel) (_commits, _firstRound) = (commits, number);
        _retries = sameModel && index == _nextFrozen ? _retries + 1 : 0;
        uint32 frozen = _nextFrozen == NO_ROUND_YET ? index : sameModel ? _frozen : _nextFrozen;
        (_frozen, _nextFrozen) = (frozen, index);
        seating = _seatings[index];
        if (seating.seats.length() > 2 * uint256(seating.edges)) return (index, seating);

        Seating storage then = _seatings[frozen];
        (seating.clients, seating.minClients) = (then.clients, then.minClients);
        (seating.terms.invited, seating.terms.hostile) = (then.terms.invited, then.terms.hostile);
        uint256[] memory words = new uint256[](2 * uint256(seating.edges) + seating.clients);
        for (uint256 i = 0; i < 2 * uint256(seating.edges); ++i) {
            words[i] = seating.seats.wordAt(i);
        }
        _draw(keccak256(abi.encode(model, _firstRound + _retries)), frozen, words, seating.clients);
        seating.seats = Seats.write(words);
        _origins.push(Origin(frozen, _origins[frozen].enrolled, _origins[index].settingsHash));
        index = SafeCast.toUint32(_seatings.length);
        _seatings.push(seating);
    }

    /// @notice Counts a rejection or a flag of a client. Only the federation may call it.
    /// @dev A full count stays as it is. Were this to revert, one client could stop every round.
    function note(uint16 id, bool rejected) external {
        if (msg.sender != federation) revert NotTheFederation(msg.sender);
        Member storage member = _members[id];
        unchecked {
            if (!rejected && member.flagged != type(uint24).max) ++member.flagged;
            if (rejected && member.rejected != type(uint24).max) ++member.rejected;
        }
    }

    /// @notice The last round's model, by the count of commits, and the first round that opened on
    /// it. That round is zero until one has opened.
    function modelSince() external view returns (uint32 commits, uint32 firstRound) {
        return (_commits, _firstRound);
    }

    /// @notice A seating's counts and terms.
    function getSeating(uint256 index) external view returns (Seating memory) {
        return _seatings[index];
    }

    /// @notice A seating with its edges, and its clients by seat.
    function seated(uint256 index)
        external
        view
        returns (Seating memory seating, Edge[] memory edges, Client[] memory clients)
    {
        seating = _seatings[index];
        address seats = seating.seats;
        edges = new Edge[](seating.edges);
        for (uint256 i = 0; i < edges.length; ++i) {
            edges[i] = Edge(seats.edgeAccount(i), bytes32(seats.wordAt(2 * i + 1)));
        }
        clients = new Client[](seats.length() - 2 * edges.length);
        for (uint256 i = 0; i < clients.length; ++i) {
            clients[i] = _unpack(seats.clientWord(edges.length, i));
        }
    }

    /// @notice Which enrolment a seating's clients came from, and which settings held for it.
    function originOf(uint256 index) external view returns (Origin memory) {
        return _origins[index];
    }

    /// @notice Lists up to `count` clients of the enrolment behind a seating, from `first` on.
    function enrolmentOf(uint256 index, uint256 first, uint256 count)
        external
        view
        returns (Client[] memory page)
    {
        Origin memory origin = _origins[index];
        page = new Client[](Math.min(count, Math.saturatingSub(origin.enrolled, first)));
        for (uint256 i = 0; i < page.length; ++i) {
            page[i] = _unpack(_clientAsOf(origin.amendment, first + i));
        }
    }

    /// @notice Lists up to `count` clients, from the id `first` on. Removed ones are included.
    function members(uint256 first, uint256 count) external view returns (Member[] memory page) {
        page = new Member[](Math.min(count, Math.saturatingSub(_members.length, first)));
        for (uint256 i = 0; i < page.length; ++i) {
            page[i] = _members[first + i];
        }
    }

    /// @dev Keeps the predecessor's place among the draws, so that a move gives the owner no other.
    function _followPredecessor(IServed only) private {
        address taken = only.PREDECESSOR();
        if (taken != predecessor) revert WrongPredecessor(taken, predecessor);
        // Version 1 has no such function.
        try Roster(IServed(taken).ROSTER()).modelSince() returns (uint32 commits, uint32 first) {
            (_commits, _firstRound) = (commits, first);
        } catch {} // solhint-disable-line no-empty-blocks
    }

    function _amend(Amendment memory amendment) private {
        for (uint256 i = 0; i < amendment.removed.length; ++i) {
            _remove(amendment.removed[i]);
        }
        for (uint256 i = 0; i < amendment.clients.length; ++i) {
            _enrol(amendment.clients[i]);
        }
        (Terms memory terms, Edge[] memory edges) = (amendment.terms, amendment.edges);
        uint256 clients = Math.min(_enrolled.length, terms.invited);
        _checkEdges(edges);
        uint256 minClients = _checkTerms(terms, clients);

        uint256 seatCount = clients == _enrolled.length ? clients : 0;
        uint256[] memory words = new uint256[](2 * edges.length + seatCount);
        for (uint256 i = 0; i < edges.length; ++i) {
            words[2 * i] = uint160(edges[i].account);
            words[2 * i + 1] = uint256(edges[i].sealingKey);
        }
        for (uint256 i = 0; i < seatCount; ++i) {
            words[2 * edges.length + i] = _clientAt(i);
        }
        (latest, settings) = (SafeCast.toUint32(_seatings.length), amendment.settings);
        _seatings.push(
            Seating(
                Seats.write(words), uint8(clients), uint8(edges.length), uint8(minClients), terms
            )
        );
        bytes24 settingsHash = bytes24(keccak256(amendment.settings));
        _origins.push(Origin(latest, uint16(_enrolled.length), settingsHash));
        emit Amended(latest, amendment);
    }

    function _enrol(Client memory client) private {
        if (client.id == _members.length) {
            _enrolled.push(client.id);
            _members.push().place = uint16(_enrolled.length);
        } else {
            _remember(_enrolledMember(client.id).place - 1);
        }
        Member storage member = _enrolledMember(client.id);
        delete _isClient[member.account];
        if (client.account == address(0) || client.size == 0 || _isClient[client.account]) {
            revert BadMember(client.account);
        }
        _isClient[client.account] = true;
        (member.account, member.size) = (client.account, client.size);
    }

    function _remove(uint16 id) private {
        Member storage member = _enrolledMember(id);
        _remember(member.place - 1);
        _remember(_enrolled.length - 1);
        uint16 last = _enrolled[_enrolled.length - 1];
        _enrolled[member.place - 1] = last;
        _members[last].place = member.place;
        _enrolled.pop();
        member.place = 0;
        delete _isClient[member.account];
    }

    /// @dev Keeps the client at `place`, which the amendment under way is about to change.
    function _remember(uint256 place) private {
        uint48 amendment = SafeCast.toUint48(_seatings.length);
        (bool exists, uint48 last,) = _replaced[place].latestCheckpoint();
        if (exists && last == amendment) return;
        _replaced[place].push(amendment, uint208(_clientAt(place)));
    }

    /// @dev Draws `count` distinct clients into the last `count` words, by Floyd's algorithm. Every
    /// set is as likely as any other, and the cost does not depend on how many are enrolled.
    function _draw(bytes32 seed, uint32 amendment, uint256[] memory words, uint256 count)
        private
        view
    {
        uint256[MAX_ENROLLED / 256 + 1] memory taken;
        uint256 enrolled = _origins[amendment].enrolled;
        for (uint256 left = count; left > 0; --left) {
            uint256 last = enrolled - left;
            uint256 place = uint256(keccak256(abi.encode(seed, left))) % (last + 1);
            if ((taken[place / 256] >> (place % 256)) & 1 == 1) place = last;
            taken[place / 256] |= 1 << (place % 256);
            words[words.length - left] = _clientAsOf(amendment, place);
        }
    }

    /// @dev The client that was at `place` just after an amendment.
    function _clientAsOf(uint48 amendment, uint256 place) private view returns (uint256 word) {
        word = _replaced[place].lowerLookup(amendment + 1);
        if (word == 0) word = _clientAt(place);
    }

    /// @dev The client at `place` among the enrolled, counted from 0, as `Seats` packs it.
    function _clientAt(uint256 place) private view returns (uint256) {
        uint16 id = _enrolled[place];
        return Seats.pack(id, _members[id].size, _members[id].account);
    }

    function _enrolledMember(uint16 id) private view returns (Member storage) {
        if (id >= _members.length || _members[id].place == 0) revert NotEnrolled(id);
        return _members[id];
    }

    function _checkEdges(Edge[] memory edges) private view {
        (uint256 colluding, uint256 faulty) = (charter.colluding, charter.faulty);
        if (
            colluding == 0 || faulty > colluding || edges.length > MAX_EDGES
                || edges.length < 2 * colluding + 1 + 2 * faulty
        ) revert BadEdgeCount(edges.length, colluding, faulty);
        uint256 seeds = 1;
        for (uint256 i = 0; i < colluding; ++i) {
            seeds = (seeds * (edges.length - i)) / (i + 1);
        }
        if (seeds > MAX_SEEDS) revert TooManySeeds(seeds);
        for (uint256 i = 0; i < edges.length; ++i) {
            address account = edges[i].account;
            if (account == address(0)) revert BadMember(account);
            for (uint256 j = 0; j < i; ++j) {
                if (edges[j].account == account) revert BadMember(account);
            }
        }
    }

    function _checkTerms(Terms memory terms, uint256 clients)
        private
        view
        returns (uint256 minClients)
    {
        uint256 hostile = terms.hostile;
        minClients = Math.max(charter.rule.minClients(hostile), hostile + 3);
        if (_enrolled.length > MAX_ENROLLED) revert BadClientCount(_enrolled.length, hostile);
        // The honest clients alone must be enough for a round.
        if (clients > MAX_INVITED || clients < hostile + minClients || clients < 3 * hostile + 1) {
            revert BadClientCount(clients, hostile);
        }
        if (terms.uploadSeconds == 0 || terms.relaySeconds == 0 || terms.resolveSeconds == 0) {
            revert ZeroLimit();
        }
    }

    function _unpack(uint256 word) private pure returns (Client memory) {
        return Client(Seats.idIn(word), Seats.accountIn(word), Seats.sizeIn(word));
    }
}
