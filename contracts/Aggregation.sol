// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {IAggregation} from "./IAggregation.sol";
import {Interpolator} from "./Interpolator.sol";
import {Seating, Terms} from "./IRoster.sol";
import {Roster} from "./Roster.sol";
import {Bitmap} from "./libraries/Bitmap.sol";
import {Countdown} from "./libraries/Countdown.sol";
import {Field} from "./libraries/Field.sol";
import {RawBytes} from "./libraries/RawBytes.sol";
import {Seats} from "./libraries/Seats.sol";

/// @notice Takes a round or a tally from the clients' manifests to the reconstructed measurements.
/// `IAggregation` describes each function.
/// @dev The bulky arithmetic is in `Interpolator`, which it only ever static-calls.
///
/// Safety assumes that at most e edges lie. Liveness also assumes that at most e lie or
/// vanish, that the honest clients take part, and that an honest message or transaction arrives
/// within the relay time.
abstract contract Aggregation is IAggregation, EIP712 {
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
    uint256 public immutable CHUNK_BYTES;
    address public immutable INTERPOLATOR;
    /// @dev t + e + 1, the attestations that put a client in the cohort. The limit on seeds keeps
    /// it below 8.
    uint256 private immutable QUORUM;
    uint256 internal immutable FAULTY;
    uint256 private immutable MIN_NORM;
    uint256 private immutable MAX_NORM;

    /// @dev What the uploads are about: the committed model's hash, or a tally's subject.
    bytes32 internal _subject;

    // The current round's number and seating. These seven share a slot, which most calls read.
    uint32 internal _number;
    uint32 internal _commits;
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
    /// @dev How many edges voted for each outcome.
    mapping(uint256 round => mapping(bytes32 outcome => uint256)) internal _votes;

    // Each round overwrites these. They are never zero, from deployment on, as overwriting a slot
    // costs a quarter of filling an empty one.
    bytes32 internal _records = UNSET;
    bytes32 internal _weightsHash = UNSET;
    uint128[3] private _attestationsLacking;
    mapping(uint256 chunk => bytes32) internal _chunkHashes;

    /// @dev Each declared norm must be at least `minNorm`, and below `maxNorm`.
    constructor(Roster roster, address interpolator, uint256 minNorm, uint256 maxNorm)
        EIP712(DOMAIN_NAME, DOMAIN_VERSION)
    {
        (ROSTER, INTERPOLATOR, MIN_NORM, MAX_NORM) = (roster, interpolator, minNorm, maxNorm);
        (uint256 colluding, uint256 faulty,,) = roster.charter();
        (FAULTY, QUORUM) = (faulty, colluding + faulty + 1);
        CHUNK_BYTES = (SHARE_BYTES / (2 * colluding + 1) / 32) * 32;
        _adopt(roster.getSeating(0));
        _chunkHashes[0] = UNSET;
        _attestationsLacking.reset(QUORUM);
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

    function advance(uint256 number) external {
        Phase current = phase();
        Round storage round = _during(number, current);
        if (current == Phase.Attesting) {
            if (block.timestamp > _recordBy(round) + _relaySeconds) return _seal(round);
        } else if (block.timestamp > uint256(round.sealedAt) + _resolveSeconds) {
            string memory reason = _overdue(current);
            if (bytes(reason).length != 0) return _abort(reason);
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
            modelHash: _subject,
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

    function members(uint128 bitmap) external pure returns (uint256[] memory) {
        return bitmap.members();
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

    /// @dev The bytes in an edge's post on so many clients.
    function _postSize(uint256 clients) internal pure virtual returns (uint256);

    /// @dev Why a round is aborted that is in this phase at its last deadline; empty if it is not.
    function _overdue(Phase current) internal pure virtual returns (string memory);

    /// @dev The fewest clients whose sum may be opened.
    function _fewestClients() internal view virtual returns (uint256) {
        return _minClients;
    }

    /// @dev Sees each chunk of the measurements as it is reconstructed.
    // solhint-disable-next-line no-empty-blocks
    function _afterResolve(Round storage, uint256 chunk, bytes memory values) internal virtual {}

    /// @dev Starts the round `_number` with the seating of this index. The caller must be one of
    /// its edges, or the owner.
    function _open(uint32 index, Seating memory seating) internal {
        if (seating.seats != _seats) _adopt(seating);
        if (_edgeOf(msg.sender) == _edgeCount && msg.sender != _owner()) {
            revert NotAnEdge(msg.sender);
        }

        Round storage round = _rounds[_number];
        (round.stage, round.seating) = (Phase.Recording, index);
        round.openedAt = uint40(block.timestamp);
        round.openedBlock = uint40(block.number);
        _records = _noRecords();
        _attestationsLacking.reset(QUORUM);
        emit RoundOpened(_number, _subject, block.timestamp + _uploadSeconds);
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
        if (cohort.length < _fewestClients()) _abort("too few clients took part");
    }

    /// @dev Spends an edge's one vote or report of the round.
    function _useVote(Round storage round, uint256 edge) internal {
        round.voted = _once(round.voted, edge);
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

    function _owner() internal view returns (address) {
        return ROSTER.owner();
    }

    function _seating(uint256 index) internal view returns (Seating memory) {
        return ROSTER.getSeating(index);
    }

    /// @dev The client in `seat`, as `Seats` packs it.
    function _clientIn(uint256 seat) internal view returns (uint256) {
        return _seats.clientWord(_edgeCount, seat);
    }

    /// @dev Gives an edge's index in this round, or the count of edges if `account` is none.
    function _edgeOf(address account) internal view returns (uint256 edge) {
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
        return keccak256(abi.encode(_domainSeparatorV4(), _number, _subject));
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
        return _chunks(_postSize(round.cohort.count()));
    }

    function _chunkHash(bytes calldata values, uint256 chunk) internal view returns (bytes32) {
        uint256 size = CHUNK_BYTES;
        bytes calldata rest = values[chunk * size:];
        return keccak256(rest.length > size ? rest[:size] : rest);
    }

    /// @dev Reverts unless `values` is a whole post for so many `clients`.
    function _checkLength(bytes calldata values, uint256 clients) internal pure {
        uint256 expected = _postSize(clients);
        if (values.length != expected) revert WrongLength(values.length, expected);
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
