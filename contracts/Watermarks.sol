// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {IAggregation} from "./IAggregation.sol";
import {IRoster} from "./IRoster.sol";
import {IRounds} from "./IRounds.sol";

/// @notice Registers marks before they are trained into the model, and checks claims to them.
/// @dev A root fixes exactly one trigger for each index. A trigger's label follows from that root
/// and from a model that did not exist at the registration. So nobody can choose a label, and
/// whoever changes one trigger draws all the labels again.
contract Watermarks {
    /// @notice A registered mark.
    /// @param root The root of a Merkle tree of `DEPTH` levels, with trigger i's `leaf` at place i.
    /// A node hashes its left child and then its right.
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

    /// @notice Consecutive triggers, from the index `first` on.
    /// @param form A hash of the triggers' shape and pattern. With it, a seed gives a trigger.
    /// @param proof The nodes beside them, from the leaves up, and the left before the right.
    struct Reveal {
        bytes32 form;
        uint256 first;
        bytes32[] seeds;
        bytes32[] proof;
    }

    uint256 public constant DEPTH = 10;
    IRounds public immutable FEDERATION;

    Mark[] private _marks;

    event MarkRegistered(uint256 indexed id, address owner, bytes32 root, uint256 triggers);
    event MarkOpened(uint256 indexed id, address owner, uint256 first, uint256[] labels);

    error NotTheClient(address account, uint256 client);
    error BadMark(uint256 triggers, uint256 classes);
    error UnknownMark(uint256 id);
    error WrongBinding(uint256 round, bytes32 modelHash);
    error WrongReveal(uint256 first, uint256 count);

    constructor(IRounds federation) {
        FEDERATION = federation;
    }

    /// @notice Registers a mark for the caller, which must be the enrolled client with this id. Of
    /// two marks that a model carries, the earlier has the better claim.
    function register(uint16 client, bytes32 root, uint16 triggers, uint32 classes) external {
        IRoster.Member[] memory found = FEDERATION.ROSTER().members(client, 1);
        if (found.length == 0 || found[0].place == 0 || found[0].account != msg.sender) {
            revert NotTheClient(msg.sender, client);
        }
        if (triggers == 0 || triggers > 1 << DEPTH || classes < 2) {
            revert BadMark(triggers, classes);
        }
        uint32 round = uint32(FEDERATION.status().number);
        emit MarkRegistered(_marks.length, msg.sender, root, triggers);
        _marks.push(Mark(msg.sender, round, triggers, uint40(block.timestamp), classes, root));
    }

    /// @notice Reveals triggers on record, and logs their labels. They are then public, and can be
    /// unlearned.
    function open(uint256 id, Binding calldata binding, Reveal calldata reveal) external {
        uint256[] memory found = labels(id, binding, reveal);
        emit MarkOpened(id, _marks[id].owner, reveal.first, found);
    }

    /// @notice How many marks are registered. Their ids count from 0.
    function count() external view returns (uint256) {
        return _marks.length;
    }

    function getMark(uint256 id) public view returns (Mark memory) {
        if (id >= _marks.length) revert UnknownMark(id);
        return _marks[id];
    }

    /// @notice Gives the labels of revealed triggers. Reverts unless each is the mark's trigger at
    /// its index, and `binding` is the mark's.
    function labels(uint256 id, Binding calldata binding, Reveal calldata reveal)
        public
        view
        returns (uint256[] memory found)
    {
        Mark memory mark = getMark(id);
        _checkBinding(mark.afterRound, binding);
        if (!_belongsTo(mark, reveal)) revert WrongReveal(reveal.first, reveal.seeds.length);
        found = new uint256[](reveal.seeds.length);
        bytes memory drawn = abi.encode(mark.root, mark.triggers, mark.classes, binding.modelHash);
        for (uint256 i = 0; i < found.length; ++i) {
            bytes32 draw = keccak256(abi.encodePacked(drawn, reveal.first + i, reveal.seeds[i]));
            found[i] = uint256(draw) % mark.classes;
        }
    }

    /// @notice The hash of a trigger's leaf in a mark's Merkle tree.
    /// @dev It covers the mark owner, so a copied root is of no use to anyone else. A node hashes
    /// two words, a leaf four and a label six, so none passes for another.
    function leaf(address owner, uint256 index, bytes32 form, bytes32 seed)
        public
        pure
        returns (bytes32)
    {
        return keccak256(abi.encode(owner, index, form, seed));
    }

    function _checkBinding(uint256 afterRound, Binding calldata binding) private view {
        uint256 round = afterRound + 1;
        while (FEDERATION.getRound(round).stage == IAggregation.Phase.Aborted) ++round;
        if (round != binding.round || !FEDERATION.committed(round, binding.modelHash)) {
            revert WrongBinding(binding.round, binding.modelHash);
        }
    }

    /// @dev Hashes the revealed leaves up to the root, a level at a time. `nodes` holds those from
    /// the place `low` to the place `high` of the present level.
    function _belongsTo(Mark memory mark, Reveal calldata reveal) private pure returns (bool) {
        bytes32[] memory nodes = new bytes32[](reveal.seeds.length);
        uint256 low = reveal.first;
        if (nodes.length == 0 || low >= mark.triggers || nodes.length > mark.triggers - low) {
            return false;
        }
        for (uint256 i = 0; i < nodes.length; ++i) {
            nodes[i] = leaf(mark.owner, low + i, reveal.form, reveal.seeds[i]);
        }
        (uint256 high, uint256 used) = (low + nodes.length - 1, 0);
        for (uint256 level = 0; level < DEPTH; ++level) {
            uint256 next = used + (low & 1) + (~high & 1);
            if (next > reveal.proof.length) return false;
            for (uint256 left = low & ~uint256(1); left <= high; left += 2) {
                bytes32 first = left < low ? reveal.proof[used] : nodes[left - low];
                bytes32 second = left == high ? reveal.proof[next - 1] : nodes[left + 1 - low];
                nodes[left / 2 - low / 2] = keccak256(abi.encode(first, second));
            }
            (low, high, used) = (low / 2, high / 2, next);
        }
        return used == reveal.proof.length && nodes[0] == mark.root;
    }
}
