// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {MerkleProof} from "@openzeppelin/contracts/utils/cryptography/MerkleProof.sol";
import {IRounds} from "./IRounds.sol";

/// @notice Registers marks before they are trained into the model, and checks claims to them.
/// @dev A trigger's label follows from its secret salt and from a model that did not exist at the
/// registration, so nobody can choose it.
contract Watermarks {
    /// @notice A registered mark.
    /// @param root The root of a Merkle tree with a leaf for each trigger; see `leaf`.
    /// @param afterRound The federation's round at the registration. Its model may be known by
    /// then, so only a later round's counts.
    struct Mark {
        address owner;
        uint32 afterRound;
        uint16 triggers;
        uint40 registeredAt;
        uint32 classes;
        bytes32 root;
    }

    /// @notice The model that a mark's labels follow from: the first to be committed by a round
    /// that began after the registration.
    struct Binding {
        uint256 round;
        bytes32 modelHash;
    }

    /// @notice One revealed trigger, with the Merkle proof of its leaf.
    struct Reveal {
        bytes32 inputHash;
        bytes32 salt;
        bytes32[] proof;
    }

    IRounds public immutable FEDERATION;

    Mark[] private _marks;

    event MarkRegistered(uint256 indexed id, address owner, bytes32 root, uint256 triggers);
    event MarkOpened(uint256 indexed id, address owner, uint256 first, uint256[] labels);

    error BadMark(uint256 triggers, uint256 classes);
    error UnknownMark(uint256 id);
    error WrongBinding(uint256 round, bytes32 modelHash);
    error WrongOpening(uint256 index);

    constructor(IRounds federation) {
        FEDERATION = federation;
    }

    /// @notice Registers a mark for the caller. Anyone may. Of two marks that a model carries, the
    /// earlier has the better claim.
    function register(bytes32 root, uint16 triggers, uint32 classes) external {
        if (triggers == 0 || classes < 2) revert BadMark(triggers, classes);
        uint32 round = uint32(FEDERATION.status().number);
        emit MarkRegistered(_marks.length, msg.sender, root, triggers);
        _marks.push(Mark(msg.sender, round, triggers, uint40(block.timestamp), classes, root));
    }

    /// @notice Reveals triggers on record, and logs their labels. They are then public, and can be
    /// unlearned.
    function open(uint256 id, Binding calldata binding, uint256 first, Reveal[] calldata openings)
        external
    {
        uint256[] memory found = labels(id, binding, first, openings);
        emit MarkOpened(id, _marks[id].owner, first, found);
    }

    /// @notice How many marks are registered. Their ids count from 0.
    function count() external view returns (uint256) {
        return _marks.length;
    }

    function getMark(uint256 id) public view returns (Mark memory) {
        if (id >= _marks.length) revert UnknownMark(id);
        return _marks[id];
    }

    /// @notice Gives the labels of revealed triggers, from the index `first` on. Reverts unless
    /// each belongs to the mark, and `binding` is the mark's.
    function labels(
        uint256 id,
        Binding calldata binding,
        uint256 first,
        Reveal[] calldata openings
    ) public view returns (uint256[] memory found) {
        Mark memory mark = getMark(id);
        _checkBinding(mark.afterRound, binding);
        found = new uint256[](openings.length);
        for (uint256 i = 0; i < openings.length; ++i) {
            Reveal calldata reveal = openings[i];
            bytes32 hash = leaf(mark.owner, first + i, reveal.inputHash, reveal.salt);
            bool proven = MerkleProof.verifyCalldata(reveal.proof, mark.root, hash);
            if (!proven || first + i >= mark.triggers) revert WrongOpening(first + i);
            bytes32 draw = keccak256(abi.encode(reveal.salt, binding.modelHash));
            found[i] = uint256(draw) % mark.classes;
        }
    }

    /// @notice The hash of a trigger's leaf in a mark's Merkle tree.
    /// @dev It covers the mark owner, so a copied root is of no use to anyone else. A leaf hashes
    /// four words and an inner node two, so neither passes for the other.
    function leaf(address owner, uint256 index, bytes32 inputHash, bytes32 salt)
        public
        pure
        returns (bytes32)
    {
        return keccak256(abi.encode(owner, index, inputHash, salt));
    }

    function _checkBinding(uint256 afterRound, Binding calldata binding) private view {
        uint256 round = afterRound + 1;
        while (FEDERATION.getRound(round).stage == IRounds.Phase.Aborted) ++round;
        if (round != binding.round || !FEDERATION.committed(round, binding.modelHash)) {
            revert WrongBinding(binding.round, binding.modelHash);
        }
    }
}
