// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Seating, Terms} from "./IRoster.sol";
import {IRounds} from "./IRounds.sol";
import {Interpolator} from "./Interpolator.sol";
import {Roster} from "./Roster.sol";
import {Bitmap} from "./libraries/Bitmap.sol";
import {Countdown} from "./libraries/Countdown.sol";
import {Field} from "./libraries/Field.sol";
import {Measurements} from "./libraries/Measurements.sol";
import {RawBytes} from "./libraries/RawBytes.sol";
import {Seats} from "./libraries/Seats.sol";

/// @notice All that public and sealed rounds have in common: every step but the verdict.
/// `IRounds` describes each function.
/// @dev It holds the rounds' state and emits their events. The bulky arithmetic is in
/// `Interpolator`, which it creates and only ever static-calls.
///
/// Safety assumes that at most e edges lie. Liveness also assumes that at most e lie or
/// vanish, that the honest clients take part, that the rule does not revert, and that an honest
/// message or transaction arrives within the relay time.
abstract contract Rounds is IRounds, EIP712 {
    using Bitmap for uint256;
    using Bitmap for uint128;
    using Bitmap for uint64;
    using Bitmap for uint8;
    using Countdown for uint128[3];
    using RawBytes for address;
    using Seats for address;

    uint256 internal constant VERSION = 2;
    string private constant DOMAIN_NAME = "fl-chain";
    string private constant DOMAIN_VERSION = "1";
    bytes32 private constant MANIFEST_TYPE =
        keccak256("Manifest(uint256 round,address client,uint256 norm,bytes32 manifestHash)");
    /// @dev The most bytes of shares in one transaction. geth's pool drops those above 128 KiB.
    uint256 private constant SHARE_BYTES = 128_000;
    bytes32 internal constant UNSET = bytes32(uint256(1));

    Roster public immutable ROSTER;
    address public immutable PREDECESSOR;
    uint256 public immutable CHUNK_BYTES;
    address public immutable INTERPOLATOR;
    /// @dev t + e + 1, the attestations that put a client in the cohort. The limit on seeds keeps
    /// it below 8.
    uint256 private immutable QUORUM;
    uint256 internal immutable FAULTY;
    uint256 private immutable MIN_NORM;
    uint256 private immutable MAX_NORM;

    bytes32 public modelHash;
    uint256 public modelBytes;

    // The current round's number and seating. These seven share a slot, which most calls read.
    uint32 internal _number;
    uint32 private _commits;
    address internal _seats;
    uint8 internal _clientCount;
    uint8 internal _edgeCount;
    uint8 internal _minClients;
    uint8 internal _hostile;
    // The current round's deadlines, as in `Terms`.
    uint32 private _uploadSeconds;
    uint32 private _relaySeconds;
    uint32 private _resolveSeconds;

    mapping(uint256 round => Round) private _rounds;
    mapping(uint256 round => mapping(uint256 edge => mapping(uint256 chunk => bytes32))) private
        _postHashes;
    mapping(uint256 round => mapping(bytes32 model => uint256)) private _votes;

    // Each round overwrites these. They are never zero, from deployment on, as overwriting a slot
    // costs a quarter of filling an empty one.
    bytes32 internal _records = UNSET;
    bytes32 private _weightsHash = UNSET;
    uint128[3] private _attestationsLacking;
    mapping(uint256 chunk => bytes32) internal _chunkHashes;

    /// @param isSealed Whether norms stay off the chain. Each must then be recorded as zero.
    constructor(Roster roster, bool isSealed) EIP712(DOMAIN_NAME, DOMAIN_VERSION) {
        (ROSTER, PREDECESSOR) = (roster, roster.predecessor());
        (uint256 colluding, uint256 faulty, uint256 maxNorm,) = roster.charter();
        (FAULTY, QUORUM) = (faulty, colluding + faulty + 1);
        (MIN_NORM, MAX_NORM) = isSealed ? (uint256(0), uint256(1)) : (uint256(1), maxNorm);
        CHUNK_BYTES = (SHARE_BYTES / (2 * colluding + 1) / 32) * 32;
        INTERPOLATOR = address(new Interpolator(colluding, faulty));
        _adopt(roster.getSeating(0));
        _chunkHashes[0] = UNSET;
        _attestationsLacking.reset(QUORUM);
        emit Founded(VERSION, isSealed);
        if (PREDECESSOR != address(0)) _takeOver(IRounds(PREDECESSOR));
    }

    function publishModel(bytes32 firstModel, uint256 length) external {
        if (msg.sender != _owner()) revert NotTheOwner(msg.sender);
        if (modelHash != 0) revert ModelAlreadyPublished(modelHash);
        _checkModel(firstModel);
        modelBytes = length;
        _commit(0, firstModel);
    }

    function openRound() external {
        _checkModel(modelHash);
        _betweenRounds();
        uint32 number = ++_number;
        (uint32 index, Seating memory seating) = ROSTER.seat(modelHash, number, _commits);
        if (_commits >= seating.terms.models) revert Stopped(_commits);
        if (seating.seats != _seats) _adopt(seating);
        if (_edgeOf(msg.sender) == _edgeCount && msg.sender != _owner()) {
            revert NotAnEdge(msg.sender);
        }

        Round storage round = _rounds[number];
        (round.stage, round.seating) = (Phase.Recording, index);
        round.openedAt = uint40(block.timestamp);
        round.openedBlock = uint40(block.number);
        _records = _noRecords();
        _attestationsLacking.reset(QUORUM);
        emit RoundOpened(number, modelHash, block.timestamp + _uploadSeconds);
    }

    function record(uint256 number, SignedManifest[] calldata batch) external {
        bool open = number == _number && phase() == Phase.Recording;
        Round storage round = _rounds[number];
        (uint256 recorded, bytes32 records) = (round.recorded, _records);
        for (uint256 i = 0; i < batch.length; ++i) {
            SignedManifest calldata entry = batch[i];
            string memory fault = open ? _fault(number, entry, recorded) : "recording is closed";
            if (bytes(fault).length != 0) {
                emit ManifestSkipped(number, entry.client, fault);
                continue;
            }
            recorded |= 1 << entry.client;
            records = _chain(records, entry.client, entry.norm, entry.manifestHash);
            emit ManifestRecorded(number, entry.client, entry.norm, entry.manifestHash);
        }
        (round.recorded, _records) = (uint128(recorded), records);
    }

    function attest(uint256 number, bytes32 records, uint128 uploads) external {
        Round storage round = _during(number, Phase.Attesting);
        uint256 edge = _callingEdge();
        _match(records, _records);
        if (uploads & ~round.recorded != 0) revert NotRecorded(uploads & ~round.recorded);
        round.attested = _once(round.attested, edge);

        _attestationsLacking.step(QUORUM, uploads);
        emit UploadsAttested(number, edge, uploads);
        if (_cohortSoFar() == round.recorded || round.attested == _edgeCount.everyone()) {
            _seal(round);
        }
    }

    function post(uint256 number, bytes32 seal, bytes calldata shares) external {
        Round storage round = _during(number, Phase.Resolving);
        uint256 edge = _callingEdge();
        _match(seal, _sealOf(round));
        _checkLength(shares, round.cohort.count());
        if (!Field.isCanonical(shares)) revert WordOutsideField();
        round.posted = _once(round.posted, edge);

        for (uint256 chunk = 0; chunk < _chunks(shares.length); ++chunk) {
            _postHashes[number][edge][chunk] = _chunkHash(shares, chunk);
        }
        emit SharesPosted(number, edge, shares);
    }

    function resolve(uint256 number, Agreement calldata agreed) external {
        Round storage round = _during(number, Phase.Resolving);
        if (round.resolved.has(agreed.chunk)) revert ChunkAlreadyResolved(agreed.chunk);

        bytes32[] memory posted = _hashesOfPosts(number, agreed.chunk);
        bytes memory values =
            INTERPOLATOR.read(abi.encodeCall(Interpolator.reconstruct, (agreed, posted)));
        _chunkHashes[agreed.chunk] = keccak256(values);
        round.resolved |= uint8(1 << agreed.chunk);
        if (round.resolved == _chunksOf(round).everyone()) round.stage = Phase.Filtering;
        emit DistancesReconstructed(number, agreed.chunk, agreed.edges, agreed.witnesses, values);
        _afterResolve(round, agreed.chunk, values);
    }

    function challenge(uint256 number, Agreement calldata agreed, uint256 edge) external {
        bytes32[] memory posted = _hashesOfPosts(number, agreed.chunk);
        if (Interpolator(INTERPOLATOR).fits(agreed, posted, edge)) revert SharesAgree(edge);

        Round storage round = _rounds[number];
        round.named = _once(round.named, edge);
        address account = _seating(round.seating).seats.edgeAccount(edge);
        emit EdgeNamed(number, edge, account, "posted wrong distance shares");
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

    function advance(uint256 number) external {
        Phase current = phase();
        Round storage round = _during(number, current);
        if (current == Phase.Attesting) {
            if (block.timestamp > _recordBy(round) + _relaySeconds) return _seal(round);
        } else if (current == Phase.Resolving || current == Phase.Filtering) {
            if (block.timestamp > uint256(round.sealedAt) + _resolveSeconds) {
                return _abort("no weights were fixed before the deadline");
            }
        }
        revert NothingOverdue(current);
    }

    function status() external view returns (Status memory) {
        Round storage round = _rounds[_number];
        uint32 nextSeating = ROSTER.latest();
        return Status({
            number: _number,
            phase: phase(),
            blockNumber: block.number,
            timestamp: block.timestamp,
            modelHash: modelHash,
            commits: _commits,
            records: _records,
            seal: round.sealedAt == 0 ? bytes32(0) : _sealOf(round),
            weightsHash: round.weighed ? _weightsHash : bytes32(0),
            seats: _seatingHash(round),
            nextSeating: nextSeating,
            models: _seating(nextSeating).terms.models,
            round: getRound(_number)
        });
    }

    function getRound(uint256 number) public view returns (Round memory) {
        return _rounds[number];
    }

    function committed(uint256 number, bytes32 model) external view returns (bool) {
        return _votes[number][model] > FAULTY;
    }

    function members(uint128 bitmap) external pure returns (uint256[] memory) {
        return bitmap.members();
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

    function phase() public view returns (Phase) {
        Round storage round = _rounds[_number];
        if (round.stage != Phase.Recording) return round.stage;
        bool over = round.recorded == _clientCount.everyone() || block.timestamp > _recordBy(round);
        return over ? Phase.Attesting : Phase.Recording;
    }

    /// @dev Gives what OpenZeppelin's version does, in 400 fewer bytes, as the strings are fixed.
    function eip712Domain()
        public
        view
        override
        returns (
            bytes1 fields,
            string memory name,
            string memory version,
            uint256 chainId,
            address verifyingContract,
            bytes32 salt,
            uint256[] memory extensions
        )
    {
        return (hex"0f", DOMAIN_NAME, DOMAIN_VERSION, block.chainid, address(this), 0, extensions);
    }

    /// @dev Sees each chunk of the measurements as it is reconstructed.
    // solhint-disable-next-line no-empty-blocks
    function _afterResolve(Round storage, uint256 chunk, bytes memory values) internal virtual {}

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
        (modelHash, modelBytes) = (last.modelHash, predecessor.modelBytes());
        emit TookOver(last.number, address(predecessor), last.commits, last.modelHash);
    }

    /// @dev Makes `seating` the current round's.
    function _adopt(Seating memory seating) private {
        Terms memory terms = seating.terms;
        (_seats, _clientCount, _edgeCount) = (seating.seats, seating.clients, seating.edges);
        (_minClients, _hostile) = (seating.minClients, terms.hostile);
        (_uploadSeconds, _relaySeconds) = (terms.uploadSeconds, terms.relaySeconds);
        _resolveSeconds = terms.resolveSeconds;
    }

    /// @dev Fixes the cohort. Aborts the round if it is too small.
    function _seal(Round storage round) private {
        round.cohort = _cohortSoFar();
        round.sealedAt = uint40(block.timestamp);
        round.stage = Phase.Resolving;
        uint256[] memory cohort = round.cohort.members();
        emit RoundSealed(_number, _sealOf(round), cohort);
        if (cohort.length < _minClients) _abort("too few clients took part");
    }

    /// @dev Counts a rejection or a flag in the roster, and gives the client's account.
    function _note(uint256 seat, bool rejected) internal returns (address) {
        uint256 client = _clientIn(seat);
        ROSTER.note(Seats.idIn(client), rejected);
        return Seats.accountIn(client);
    }

    /// @dev Spends an edge's one vote or report of the round.
    function _useVote(Round storage round, uint256 edge) private {
        round.voted = _once(round.voted, edge);
    }

    function _commit(uint256 number, bytes32 model) private {
        modelHash = model;
        emit ModelCommitted(number, model);
    }

    function _abort(string memory reason) internal {
        _rounds[_number].stage = Phase.Aborted;
        emit RoundAborted(_number, reason);
    }

    /// @dev Says why a manifest cannot be recorded; empty if it can.
    function _fault(uint256 number, SignedManifest calldata entry, uint256 recorded)
        private
        view
        returns (string memory)
    {
        if (entry.client >= _clientCount) return "unknown client";
        if (recorded.has(entry.client)) return "already recorded";
        if (entry.norm < MIN_NORM || entry.norm >= MAX_NORM) return "norm out of range";
        address account = Seats.accountIn(_clientIn(entry.client));
        bytes32 signed =
            keccak256(abi.encode(MANIFEST_TYPE, number, account, entry.norm, entry.manifestHash));
        (address signer,,) = ECDSA.tryRecover(_hashTypedDataV4(signed), entry.r, entry.vs);
        return signer == account ? "" : "bad signature";
    }

    /// @dev The seats that have enough attestations.
    function _cohortSoFar() private view returns (uint128) {
        return _attestationsLacking.finished(QUORUM);
    }

    /// @dev The hash of one chunk of each edge's post, up to the last edge that posted. It is zero
    /// for an edge that did not.
    function _hashesOfPosts(uint256 number, uint256 chunk)
        private
        view
        returns (bytes32[] memory hashes)
    {
        uint256 count = 0;
        unchecked {
            for (uint256 edges = _rounds[number].posted; edges != 0; edges >>= 1) ++count;
        }
        hashes = new bytes32[](count);
        for (uint256 edge = 0; edge < count; ++edge) {
            hashes[edge] = _postHashes[number][edge][chunk];
        }
    }

    /// @dev Gives the last round's phase. Reverts if that round is still under way.
    function _betweenRounds() internal view returns (Phase current) {
        current = phase();
        if (current != Phase.Idle && current < Phase.Committed) {
            revert RoundInProgress(_number, current);
        }
    }

    /// @dev A hash of the round's members and terms.
    function _seatingHash(Round storage round) internal view returns (bytes32) {
        return keccak256(abi.encode(_seats.codehash, _seating(round.seating).terms));
    }

    function _owner() private view returns (address) {
        return ROSTER.owner();
    }

    function _seating(uint256 index) private view returns (Seating memory) {
        return ROSTER.getSeating(index);
    }

    /// @dev The client in `seat`, as `Seats` packs it.
    function _clientIn(uint256 seat) private view returns (uint256) {
        return _seats.clientWord(_edgeCount, seat);
    }

    /// @dev Gives an edge's index in this round, or the count of edges if `account` is none.
    function _edgeOf(address account) private view returns (uint256 edge) {
        (address seats, uint256 count) = (_seats, _edgeCount);
        unchecked {
            while (edge < count && seats.edgeAccount(edge) != account) ++edge;
        }
    }

    function _callingEdge() internal view returns (uint256 edge) {
        edge = _edgeOf(msg.sender);
        if (edge == _edgeCount) revert NotAnEdge(msg.sender);
    }

    /// @dev Gives the current round. Reverts unless it has this number and is in this phase.
    function _during(uint256 number, Phase needed) internal view returns (Round storage) {
        if (number != _number) revert WrongRound(number, _number);
        Phase current = phase();
        if (current != needed) revert WrongPhase(current, needed);
        return _rounds[number];
    }

    /// @dev Where the running hash of this round's records starts.
    function _noRecords() internal view returns (bytes32) {
        return keccak256(abi.encode(_domainSeparatorV4(), _number, modelHash));
    }

    function _sealOf(Round storage round) internal view returns (bytes32) {
        return keccak256(abi.encode(_records, round.cohort));
    }

    /// @dev The deadline for recording.
    function _recordBy(Round storage round) private view returns (uint256) {
        return uint256(round.openedAt) + _uploadSeconds + _relaySeconds;
    }

    /// @dev How many chunks `length` bytes take.
    function _chunks(uint256 length) internal view returns (uint256) {
        return (length + CHUNK_BYTES - 1) / CHUNK_BYTES;
    }

    function _chunksOf(Round storage round) internal view returns (uint256) {
        return _chunks(Measurements.postSize(round.cohort.count()));
    }

    function _chunkHash(bytes calldata values, uint256 chunk) internal view returns (bytes32) {
        uint256 size = CHUNK_BYTES;
        bytes calldata rest = values[chunk * size:];
        return keccak256(rest.length > size ? rest[:size] : rest);
    }

    /// @dev Reverts unless `values` is a whole post for so many `clients`.
    function _checkLength(bytes calldata values, uint256 clients) internal pure {
        uint256 expected = Measurements.postSize(clients);
        if (values.length != expected) revert WrongLength(values.length, expected);
    }

    function _checkModel(bytes32 model) private pure {
        if (model == 0) revert NoModel();
    }

    /// @dev Adds one record to the running hash.
    function _chain(bytes32 records, uint256 seat, uint256 norm, bytes32 manifestHash)
        internal
        pure
        returns (bytes32)
    {
        return keccak256(abi.encode(records, seat, norm, manifestHash));
    }

    /// @dev Adds `edge` to a set. Reverts if it is there already.
    function _once(uint64 edges, uint256 edge) internal pure returns (uint64) {
        if (edges.has(edge)) revert AlreadyDone(edge);
        return edges | uint64(1 << edge);
    }

    function _match(bytes32 given, bytes32 expected) internal pure {
        if (given != expected) revert WrongHash(given, expected);
    }
}
