// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {CrowdFloor} from "../libraries/CrowdFloor.sol";
import {Field} from "../libraries/Field.sol";
import {Ranks} from "../libraries/Ranks.sol";
import {Lagrange} from "../libraries/Lagrange.sol";
import {Measurements} from "../libraries/Measurements.sol";

/// @notice Opens the libraries to tests.
contract Harness {
    function secrets(uint8[] calldata edges, bytes[] calldata shares)
        external
        view
        returns (bytes memory)
    {
        return Lagrange.secrets(edges, shares);
    }

    function sharesOf(uint8[] calldata edges, bytes[] calldata shares, uint256 edge)
        external
        view
        returns (bytes memory)
    {
        return Lagrange.sharesOf(edges, shares, edge);
    }

    /// @dev Judges the first `words.length` bytes of `followed`, so that junk comes after them.
    function isCanonical(bytes calldata words, bytes calldata followed)
        external
        pure
        returns (bool)
    {
        return Field.isCanonical(followed[:words.length]);
    }

    function combine(bytes[] calldata vectors, uint256[] calldata factors)
        external
        pure
        returns (bytes memory)
    {
        return Field.combine(vectors, factors);
    }

    function readDistances(bytes calldata values, uint256 count, uint256 i)
        external
        pure
        returns (uint256[] memory row)
    {
        row = new uint256[](count);
        Measurements.readDistances(values, i, row);
    }

    function keep(bytes calldata values, uint256[] calldata positions)
        external
        pure
        returns (bytes memory)
    {
        return Measurements.keep(values, positions);
    }

    function largest(uint256[] calldata values, uint256 count)
        external
        pure
        returns (uint256 least, uint256 sumOfLargest, uint256 sumOfRest)
    {
        uint256[] memory reordered = values;
        sumOfRest = Ranks.sumWithoutLargest(reordered, count);
        if (count != 0) least = reordered[reordered.length - count];
        sumOfLargest = Ranks.sumWithoutLargest(reordered, 0) - sumOfRest;
    }

    function smallest(uint256[] calldata values, uint256 rank) external pure returns (uint256) {
        return Ranks.smallest(values, rank);
    }

    function crowdFloor(uint256[] calldata proportions, uint256 hostile)
        external
        pure
        returns (bool met, bool capped, uint256[] memory weights)
    {
        weights = proportions;
        (met, capped) = CrowdFloor.enforce(weights, hostile);
    }
}
