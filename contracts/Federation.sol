// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {IFederation} from "./IFederation.sol";
import {Seating, Terms} from "./IRoster.sol";
import {Cohort, IRule, Verdict} from "./IRule.sol";
import {Roster} from "./Roster.sol";
import {Bitmap} from "./libraries/Bitmap.sol";
import {CrowdFloor} from "./libraries/CrowdFloor.sol";
import {Field} from "./libraries/Field.sol";
import {Lagrange} from "./libraries/Lagrange.sol";
import {Measurements} from "./libraries/Measurements.sol";
import {Seats} from "./libraries/Seats.sol";

/// @notice The rounds of one federation: records signed manifests, reconstructs the distances
/// between updates from edges' shares, has a rule weigh them, and commits each model's hash.
/// @dev Safety assumes that at most e edges lie. Liveness also assumes that at most e lie or
/// vanish, that the honest clients take part, that the rule does not revert, and that an honest
/// message or transaction arrives within the relay time.
contract Federation is IFederation, EIP712 {
    using Bitmap for uint256;
    using Bitmap for uint128;
    using Bitmap for uint64;
    using Bitmap for uint8;
    using Seats for address;

    bytes32 private constant MANIFEST_TYPE =
        keccak256("Manifest(uint256 round,address client,uint256 norm,bytes32 manifestHash)");
    /// @dev The shares in one transaction; geth's pool drops transactions above 128 KiB.
    uint256 private constant SHARE_BYTES = 128_000;
    /// @dev A bit above every client's.
    uint128 private constant FILLER = 1 << 127;
    bytes32 private constant UNSET = bytes32(uint256(1));

    Roster public immutable ROSTER;
    /// @notice Posts are hashed, resolved and challenged in chunks of this many bytes.
    uint256 public immutable CHUNK_BYTES;
    uint256 private immutable COLLUDING;
    uint256 private immutable FAULTY;
    uint256 private immutable MAX_NORM;
    IRule private immutable RULE;

    /// @notice The SHA-256 of the only model that clients may train on.
    bytes32 public modelHash;
    /// @notice The first model's length, so that no party need download more to check a hash.
    uint256 public modelBytes;

    // These six share a slot, which nearly every call reads.
    uint32 private _number;
    uint32 private _commits;
    address private _seats;
    uint8 private _clientCount;
    uint8 private _edgeCount;
    uint8 private _minClients;
    Terms private _terms;

    mapping(uint256 round => Round) private _rounds;
    mapping(uint256 round => mapping(uint256 edge => mapping(uint256 chunk => bytes32))) private
        _postHashes;
    mapping(uint256 round => mapping(bytes32 model => uint256)) private _votes;

    // Scratch of the current round. It is never zero, from deployment on: overwriting a slot costs
    // a quarter of filling an empty one.
    bytes32 private _records = UNSET;
    bytes32 private _weightsHash = UNSET;
    /// @dev Entry k is the set of clients with more than k attestations, and `FILLER`.
    uint128[8] private _attestations;
    mapping(uint256 chunk => bytes32) private _chunkHashes;

    /// @dev The hash of the state that the rule paused with, or zero.
    bytes32 private _ruleState;

    constructor(Roster roster) EIP712("fl-chain", "1") {
        ROSTER = roster;
        (COLLUDING, FAULTY, MAX_NORM, RULE) = roster.charter();
        CHUNK_BYTES = (SHARE_BYTES / (2 * COLLUDING + 1) / 32) * 32;
        _adopt(roster.getSeating(0));
        _chunkHashes[0] = UNSET;
        _clearAttestations();
    }

    /// @notice Commits the first model. From then on only the edges' votes change it.
    function publishModel(bytes32 firstModel, uint256 length) external {
        if (msg.sender != ROSTER.owner()) revert NotTheOwner(msg.sender);
        if (modelHash != 0) revert ModelAlreadyPublished(modelHash);
        if (firstModel == 0) revert NoModel();
        (modelHash, modelBytes) = (firstModel, length);
        emit ModelCommitted(0, firstModel);
    }

    /// @notice The owner, or any edge of the next round, starts it.
    /// @dev A draw depends on the committed model, which no party controls after the first.
    function openRound() external {
        if (modelHash == 0) revert NoModel();
        Phase current = phase();
        if (current != Phase.Idle && current < Phase.Committed) {
            revert RoundInProgress(_number, current);
        }
        uint256 number = ++_number;
        (uint32 index, Seating memory seating) =
            ROSTER.seat(keccak256(abi.encode(modelHash, number)));
        if (_commits >= seating.terms.models) revert Stopped(_commits);
        if (seating.seats != _seats) _adopt(seating);
        if (_edgeOf(msg.sender) == _edgeCount && msg.sender != ROSTER.owner()) {
            revert NotAnEdge(msg.sender);
        }

        Round storage round = _rounds[number];
        (round.stage, round.seating) = (Phase.Recording, index);
        round.openedAt = uint40(block.timestamp);
        round.openedBlock = uint40(block.number);
        _records = _noRecords();
        _clearAttestations();
        delete _ruleState;
        emit RoundOpened(number, modelHash, block.timestamp + _terms.uploadSeconds);
    }

    /// @notice Anyone records one manifest for each client. Edges race to do so, so an entry that
    /// cannot count is skipped with its reason, and never reverts the batch.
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

    /// @notice An edge states which recorded uploads it holds, verified. The round seals as soon
    /// as no further attestation could change the cohort.
    function attest(uint256 number, bytes32 records, uint128 uploads) external {
        Round storage round = _during(number, Phase.Attesting);
        uint256 edge = _callingEdge();
        _match(records, _records);
        if (uploads & ~round.recorded != 0) revert NotRecorded(uploads & ~round.recorded);
        round.attested = _once(round.attested, edge);

        for (uint256 k = COLLUDING + FAULTY; k > 0; --k) {
            _attestations[k] |= _attestations[k - 1] & uploads;
        }
        _attestations[0] |= uploads;
        emit UploadsAttested(number, edge, uploads);

        bool complete = _attestations[COLLUDING + FAULTY] == round.recorded | FILLER;
        if (complete || round.attested == _edgeCount.everyone()) _seal(round);
    }

    /// @notice An edge posts its shares of the cohort's measurements.
    function post(uint256 number, bytes32 seal, bytes calldata shares) external {
        Round storage round = _during(number, Phase.Resolving);
        uint256 edge = _callingEdge();
        _match(seal, _sealOf(round));
        _checkLength(round, shares);
        if (!Field.isCanonical(shares)) revert WordOutsideField();
        round.posted = _once(round.posted, edge);

        for (uint256 chunk = 0; chunk < _chunks(shares.length); ++chunk) {
            _postHashes[number][edge][chunk] = _chunkHash(shares, chunk);
        }
        emit SharesPosted(number, edge, shares);
    }

    /// @notice Anyone reconstructs a chunk of the measurements from posts that agree.
    function resolve(uint256 number, Agreement calldata agreed) external {
        Round storage round = _during(number, Phase.Resolving);
        if (round.resolved.has(agreed.chunk)) revert ChunkAlreadyResolved(agreed.chunk);
        _checkAgreement(number, agreed);

        bytes memory values = Lagrange.secrets(agreed.edges, agreed.shares);
        _chunkHashes[agreed.chunk] = keccak256(values);
        round.resolved |= uint8(1 << agreed.chunk);
        if (round.resolved == _chunks(Measurements.size(round.cohort.count())).everyone()) {
            round.stage = Phase.Filtering;
        }
        emit DistancesReconstructed(number, agreed.chunk, agreed.edges, agreed.witnesses, values);
    }

    /// @notice Anyone names an edge whose post, in this round or an earlier one, is off the
    /// polynomial that the agreeing posts fix.
    function challenge(uint256 number, Agreement calldata agreed, uint256 edge) external {
        _checkAgreement(number, agreed);
        if (_fits(number, agreed, edge)) revert SharesAgree(edge);
        _rounds[number].named = _once(_rounds[number].named, edge);
        address account = ROSTER.getSeating(_rounds[number].seating).seats.edgeAccount(edge);
        emit EdgeNamed(number, edge, account, "posted wrong distance shares");
    }

    /// @notice Anyone has the rule weigh the reconstructed `measurements`.
    /// @param records What each `ManifestRecorded` logged, in order. Storage would cost more.
    /// @param state Empty, or what the round's latest `FilterPaused` logged.
    function filter(
        uint256 number,
        Record[] calldata records,
        bytes calldata measurements,
        bytes calldata state
    ) external {
        Round storage round = _during(number, Phase.Filtering);
        _checkLength(round, measurements);
        for (uint256 chunk = 0; chunk < _chunks(measurements.length); ++chunk) {
            _match(_chunkHash(measurements, chunk), _chunkHashes[chunk]);
        }
        _match(state.length == 0 ? bytes32(0) : keccak256(state), _ruleState);

        (uint256[] memory clients, Cohort memory cohort) =
            _screen(round.cohort.members(), _norms(records), measurements, state.length == 0);
        if (clients.length < _minClients) return _abort("too few clients passed their proofs");

        (bytes memory nextState, Verdict memory verdict) = RULE.judge(cohort, state);
        if (nextState.length == 0) return _fixWeights(round, clients, verdict);
        _ruleState = keccak256(nextState);
        emit FilterPaused(number, nextState);
    }

    /// @notice An edge votes for the model that it got from the opened sum. Of e + 1 equal votes
    /// one is honest, so they commit it.
    function vote(uint256 number, bytes32 weightsHash, bytes32 nextModel) external {
        Round storage round = _during(number, Phase.Opening);
        uint256 edge = _callingEdge();
        _match(weightsHash, _weightsHash);
        if (nextModel == 0) revert NoModel();
        round.voted = _once(round.voted, edge);
        emit ModelVoted(number, edge, nextModel);

        if (++_votes[number][nextModel] <= FAULTY) return;
        round.stage = Phase.Committed;
        modelHash = nextModel;
        ++_commits;
        emit ModelCommitted(number, nextModel);
    }

    /// @notice An edge says that it opened the sum of other weights, which a reorganisation has
    /// since replaced. It will not open a second, so e + 1 such reports end the round.
    function reportStaleOpening(uint256 number, bytes32 openedWeights) external {
        Round storage round = _during(number, Phase.Opening);
        uint256 edge = _callingEdge();
        if (openedWeights == _weightsHash) revert NotStale();
        round.voted = _once(round.voted, edge);
        emit StaleOpeningReported(number, edge, openedWeights);

        if (++round.staleReports > FAULTY) {
            _abort("a reorganisation changed the weights after a sum was opened");
        }
    }

    /// @notice Anyone moves a round past a missed deadline. Once weights are fixed there is none:
    /// a sum may be open by then, and a repeated round would open a second.
    function advance(uint256 number) external {
        Phase current = phase();
        Round storage round = _during(number, current);
        if (current == Phase.Attesting) {
            if (block.timestamp > _recordBy(round) + _terms.relaySeconds) return _seal(round);
        } else if (current == Phase.Resolving || current == Phase.Filtering) {
            if (block.timestamp > uint256(round.sealedAt) + _terms.resolveSeconds) {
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
            seats: keccak256(abi.encode(_seats.codehash, _terms)),
            nextSeating: nextSeating,
            models: ROSTER.getSeating(nextSeating).terms.models,
            round: round
        });
    }

    function getRound(uint256 number) external view returns (Round memory) {
        return _rounds[number];
    }

    function committed(uint256 number, bytes32 model) external view returns (bool) {
        return _votes[number][model] > FAULTY;
    }

    /// @notice Lists a set of clients or edges, such as a `Round`'s cohort.
    function members(uint128 bitmap) external pure returns (uint256[] memory) {
        return bitmap.members();
    }

    /// @notice Unpacks the row of the client at `position` in a cohort of `count`, from posted
    /// shares or from reconstructed measurements.
    function unpack(bytes calldata values, uint256 count, uint256 position)
        external
        pure
        returns (uint256 squaredNorm, bool proofHolds, uint256[] memory squaredDistances)
    {
        if (values.length != Measurements.size(count)) {
            revert WrongLength(values.length, Measurements.size(count));
        }
        squaredNorm = Measurements.squaredNorm(values, position);
        proofHolds = Measurements.proofHolds(values, position);
        squaredDistances = new uint256[](count);
        Measurements.readDistances(values, position, squaredDistances);
    }

    /// @notice The current round's phase. Recording ends by itself: at its deadline, or when every
    /// client is recorded.
    function phase() public view returns (Phase) {
        Round storage round = _rounds[_number];
        if (round.stage != Phase.Recording) return round.stage;
        bool over = round.recorded == _clientCount.everyone() || block.timestamp > _recordBy(round);
        return over ? Phase.Attesting : Phase.Recording;
    }

    function _adopt(Seating memory seating) private {
        (_seats, _clientCount, _edgeCount) = (seating.seats, seating.clients, seating.edges);
        (_minClients, _terms) = (seating.minClients, seating.terms);
    }

    /// @dev Adds to a client's record, and gives its account.
    function _note(uint256 client, bool rejected) private returns (address) {
        uint256 seat = _seatOf(client);
        ROSTER.note(Seats.idIn(seat), rejected);
        return Seats.accountIn(seat);
    }

    /// @dev The limit on seeds keeps t + e below 7.
    function _clearAttestations() private {
        for (uint256 k = 0; k <= COLLUDING + FAULTY; ++k) {
            _attestations[k] = FILLER;
        }
    }

    function _seal(Round storage round) private {
        round.cohort = _attestations[COLLUDING + FAULTY] ^ FILLER;
        round.sealedAt = uint40(block.timestamp);
        round.stage = Phase.Resolving;
        uint256[] memory cohort = round.cohort.members();
        emit RoundSealed(_number, _sealOf(round), cohort);
        if (cohort.length < _minClients) _abort("too few clients took part");
    }

    /// @dev Each client's declared norm, if these are the round's records.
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

    /// @dev Drops the clients whose proof or norm is wrong, and all their entries.
    function _screen(
        uint256[] memory sealedIn,
        uint256[] memory norms,
        bytes calldata values,
        bool announce
    ) private returns (uint256[] memory clients, Cohort memory cohort) {
        uint256 accepted = 0;
        for (uint256 i = 0; i < sealedIn.length; ++i) {
            string memory fault = Measurements.fault(values, i);
            if (bytes(fault).length == 0) {
                accepted |= 1 << i;
            } else if (announce) {
                emit ClientRejected(_number, sealedIn[i], _note(sealedIn[i], true), fault);
            }
        }
        clients = accepted.members();
        cohort.hostile = _terms.hostile;
        cohort.measurements = Measurements.keep(values, clients);
        cohort.norms = new uint256[](clients.length);
        cohort.sizes = new uint256[](clients.length);
        (address seats, uint256 edges) = (_seats, _edgeCount);
        for (uint256 i = 0; i < clients.length; ++i) {
            uint256 client = sealedIn[clients[i]];
            clients[i] = client;
            cohort.norms[i] = norms[client];
            cohort.sizes[i] = Seats.sizeIn(seats.clientSeat(edges, client));
        }
    }

    function _fixWeights(Round storage round, uint256[] memory clients, Verdict memory verdict)
        private
    {
        if (verdict.weights.length != clients.length || verdict.step >> 96 != 0) {
            revert BadVerdict();
        }
        for (uint256 i = 0; i < verdict.flags.length; ++i) {
            uint256 client = clients[verdict.flags[i].position];
            emit ClientFlagged(_number, client, _note(client, false), verdict.flags[i].score);
        }
        uint256[] memory weights = new uint256[](_clientCount);
        for (uint256 i = 0; i < clients.length; ++i) {
            if (verdict.weights[i] >> 192 != 0) revert BadVerdict();
            weights[clients[i]] = verdict.weights[i];
        }
        uint256 hostile = _terms.hostile;
        (bool met, bool capped) = CrowdFloor.enforce(weights, hostile);
        if (!met) return _abort("too few clients have weight to hide one another");

        if (clients.length < 2 * hostile + 4 || hostile == 0) {
            emit FilteringWeakened(_number, hostile == 0 ? "off" : "degraded", clients.length);
        }
        _weightsHash = keccak256(abi.encode(_sealOf(round), weights, verdict.step));
        (round.stage, round.weighed) = (Phase.Opening, true);
        emit WeightsFixed(_number, _weightsHash, weights, verdict.step, capped);
    }

    function _abort(string memory reason) private {
        _rounds[_number].stage = Phase.Aborted;
        emit RoundAborted(_number, reason);
    }

    /// @dev Why a manifest cannot be recorded; empty if it can.
    function _fault(uint256 number, SignedManifest calldata entry, uint256 recorded)
        private
        view
        returns (string memory)
    {
        if (entry.client >= _clientCount) return "unknown client";
        if (recorded.has(entry.client)) return "already recorded";
        if (entry.norm == 0 || entry.norm >= MAX_NORM) return "norm out of range";
        address account = Seats.accountIn(_seatOf(entry.client));
        bytes32 signed =
            keccak256(abi.encode(MANIFEST_TYPE, number, account, entry.norm, entry.manifestHash));
        (address signer,,) = ECDSA.tryRecover(_hashTypedDataV4(signed), entry.r, entry.vs);
        return signer == account ? "" : "bad signature";
    }

    /// @dev At most e of the 2t + 1 + e agreeing posts are wrong, so 2t + 1 honest ones lie on the
    /// polynomial, and fix it.
    function _checkAgreement(uint256 number, Agreement calldata agreed) private view {
        uint256 basis = 2 * COLLUDING + 1;
        if (
            agreed.edges.length != basis || agreed.shares.length != basis
                || agreed.witnesses.length != FAULTY
        ) revert WrongEdgeCount(agreed.edges.length, agreed.witnesses.length);

        uint256 seen = 0;
        for (uint256 i = 0; i < basis + FAULTY; ++i) {
            uint256 edge = i < basis ? agreed.edges[i] : agreed.witnesses[i - basis];
            if (seen.has(edge)) revert RepeatedEdge(edge);
            seen |= 1 << edge;
            if (i < basis) {
                _match(keccak256(agreed.shares[i]), _postHash(number, edge, agreed.chunk));
            } else if (!_fits(number, agreed, edge)) {
                revert SharesDisagree(edge);
            }
        }
    }

    function _fits(uint256 number, Agreement calldata agreed, uint256 edge)
        private
        view
        returns (bool)
    {
        bytes32 posted = _postHash(number, edge, agreed.chunk);
        return keccak256(Lagrange.sharesOf(agreed.edges, agreed.shares, edge)) == posted;
    }

    function _postHash(uint256 number, uint256 edge, uint256 chunk)
        private
        view
        returns (bytes32 posted)
    {
        posted = _postHashes[number][edge][chunk];
        if (posted == 0) revert NotPosted(edge);
    }

    function _seatOf(uint256 client) private view returns (uint256) {
        return _seats.clientSeat(_edgeCount, client);
    }

    /// @dev The count of edges, for an account that is none of them.
    function _edgeOf(address account) private view returns (uint256 edge) {
        (address seats, uint256 count) = (_seats, _edgeCount);
        unchecked {
            while (edge < count && seats.edgeAccount(edge) != account) ++edge;
        }
    }

    function _callingEdge() private view returns (uint256 edge) {
        edge = _edgeOf(msg.sender);
        if (edge == _edgeCount) revert NotAnEdge(msg.sender);
    }

    function _during(uint256 number, Phase needed) private view returns (Round storage) {
        if (number != _number) revert WrongRound(number, _number);
        if (phase() != needed) revert WrongPhase(phase(), needed);
        return _rounds[number];
    }

    function _checkLength(Round storage round, bytes calldata values) private view {
        uint256 expected = Measurements.size(round.cohort.count());
        if (values.length != expected) revert WrongLength(values.length, expected);
    }

    function _noRecords() private view returns (bytes32) {
        return keccak256(abi.encode(_domainSeparatorV4(), _number, modelHash));
    }

    function _sealOf(Round storage round) private view returns (bytes32) {
        return keccak256(abi.encode(_records, round.cohort));
    }

    function _recordBy(Round storage round) private view returns (uint256) {
        return uint256(round.openedAt) + _terms.uploadSeconds + _terms.relaySeconds;
    }

    function _chunks(uint256 length) private view returns (uint256) {
        return (length + CHUNK_BYTES - 1) / CHUNK_BYTES;
    }

    function _chunkHash(bytes calldata values, uint256 chunk) private view returns (bytes32) {
        bytes calldata rest = values[chunk * CHUNK_BYTES:];
        return keccak256(rest.length > CHUNK_BYTES ? rest[:CHUNK_BYTES] : rest);
    }

    function _chain(bytes32 records, uint256 client, uint256 norm, bytes32 manifestHash)
        private
        pure
        returns (bytes32)
    {
        return keccak256(abi.encode(records, client, norm, manifestHash));
    }

    function _once(uint64 edges, uint256 edge) private pure returns (uint64) {
        if (edges.has(edge)) revert AlreadyDone(edge);
        return edges | uint64(1 << edge);
    }

    function _match(bytes32 given, bytes32 expected) private pure {
        if (given != expected) revert WrongHash(given, expected);
    }
}
