// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Countdown} from "../libraries/Countdown.sol";
import {CrowdFloor} from "../libraries/CrowdFloor.sol";
import {Field} from "../libraries/Field.sol";
import {Ranks} from "../libraries/Ranks.sol";
import {Lagrange} from "../libraries/Lagrange.sol";
import {Measurements} from "../libraries/Measurements.sol";
import {RawBytes} from "../libraries/RawBytes.sol";
import {Cosines, Matrix} from "../rules/spectral/Cosines.sol";

/// @notice Lets tests call the libraries.
contract Harness {
    uint128[3] private _digits;

    /// @dev Gives the seats that have finished after each of `steps`.
    function countDown(uint256 start, uint128[] calldata steps)
        external
        returns (uint128[] memory finished)
    {
        finished = new uint128[](steps.length);
        Countdown.reset(_digits, start);
        for (uint256 i = 0; i < steps.length; ++i) {
            Countdown.step(_digits, start, steps[i]);
            finished[i] = Countdown.finished(_digits, start);
        }
    }

    /// @dev Reads twice, so that a second answer would spoil a first that was not allocated.
    function read(address target, bytes calldata first, bytes calldata second)
        external
        view
        returns (bytes memory, bytes memory)
    {
        return (RawBytes.read(target, first), RawBytes.read(target, second));
    }

    function reply(bytes calldata answer) external pure {
        RawBytes.reply(answer);
    }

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

    function wordAt(bytes calldata chunk, uint256 start, uint256 offset)
        external
        pure
        returns (uint256)
    {
        return Field.wordAt(chunk, start, offset);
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

    function copy(uint256[] calldata values) external pure returns (uint256[] memory) {
        return Ranks.copy(values);
    }

    function cosinesTimes(bytes calldata values, int256[] calldata mix, uint256[2] calldata span)
        external
        pure
        returns (int256[] memory products, uint256[] memory nearness)
    {
        Matrix memory cosines = Cosines.read(values, mix.length);
        return (Cosines.times(cosines, mix, span[0], span[1]), cosines.nearness);
    }

    function centre(int256[] calldata given, int256[] calldata weights, uint256 total)
        external
        pure
        returns (int256[] memory values, uint256 reach)
    {
        values = given;
        reach = Cosines.centre(values, weights, total);
    }

    function scale(int256[] calldata a, int256[] calldata b, uint256 factor)
        external
        pure
        returns (int256[] memory out)
    {
        Cosines.scale(out = new int256[](a.length), a, b, factor);
    }

    function positiveDot(int256[] calldata a, int256[] calldata b) external pure returns (uint256) {
        return Cosines.positiveDot(a, b);
    }

    function pivot(uint256[] calldata nearness, int256[] calldata weights)
        external
        pure
        returns (uint256, uint256)
    {
        return Cosines.pivot(nearness, weights);
    }

    function crowdFloor(uint256[] calldata proportions, uint256 hostile)
        external
        pure
        returns (bool met, uint256 capped, uint256[] memory weights)
    {
        weights = proportions;
        (met, capped) = CrowdFloor.enforce(weights, hostile);
    }
}
