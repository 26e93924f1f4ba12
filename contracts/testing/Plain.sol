// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice What each piece of assembly means, in plain Solidity, under `Harness`'s names.
contract Plain {
    uint256 private constant P = 2 ** 61 - 1;

    function read(address target, bytes calldata first, bytes calldata second)
        external
        view
        returns (bytes memory firstAnswer, bytes memory secondAnswer)
    {
        (, firstAnswer) = target.staticcall(first);
        (, secondAnswer) = target.staticcall(second);
    }

    function isCanonical(bytes calldata words, bytes calldata) external pure returns (bool) {
        for (uint256 i = 0; i < words.length / 8; ++i) {
            if (_word(words, i) >= P) return false;
        }
        return true;
    }

    function wordAt(bytes calldata chunk, uint256 start, uint256 offset)
        external
        pure
        returns (uint256)
    {
        if (offset < start || offset >= start + chunk.length) return 0;
        return _word(chunk, (offset - start) / 8);
    }

    function combine(bytes[] calldata vectors, uint256[] calldata factors)
        external
        pure
        returns (bytes memory sum)
    {
        for (uint256 i = 0; i < vectors[0].length / 8; ++i) {
            uint256 total = 0;
            for (uint256 k = 0; k < vectors.length; ++k) {
                total = (total + factors[k] * _word(vectors[k], i)) % P;
            }
            sum = abi.encodePacked(sum, uint64(total));
        }
    }

    function keep(bytes calldata values, uint256[] calldata positions)
        external
        pure
        returns (bytes memory kept)
    {
        for (uint256 i = 0; i < positions.length; ++i) {
            for (uint256 column = 0; column < 3 + i; ++column) {
                uint256 from = column < 3 ? column : 3 + positions[column - 3];
                kept = abi.encodePacked(kept, uint64(_cell(values, positions[i], from)));
            }
        }
    }

    function largest(uint256[] calldata values, uint256 count)
        external
        pure
        returns (uint256 least, uint256 sumOfLargest, uint256 sumOfRest)
    {
        uint256[] memory sorted = _sort(values);
        if (count != 0) least = sorted[sorted.length - count];
        for (uint256 i = 0; i < sorted.length; ++i) {
            if (i < sorted.length - count) sumOfRest += sorted[i];
            else sumOfLargest += sorted[i];
        }
    }

    /// @notice Multi-Krum's score at position i, from the law of cosines.
    function krumScore(bytes calldata values, uint256[] calldata norms, uint256 i, uint256 hostile)
        external
        pure
        returns (uint256 score)
    {
        uint256[] memory row = readDistances(values, norms.length, i);
        for (uint256 j = 0; j < row.length; ++j) {
            (uint256 own, uint256 other) = (_cell(values, i, 0), _cell(values, j, 0));
            uint256 product = norms[i] * norms[j];
            row[j] = norms[i] ** 2 * own + norms[j] ** 2 * other + product * row[j];
            row[j] -= product * (own + other);
        }
        row = _sort(row);
        for (uint256 j = 1; j < row.length - hostile - 1; ++j) {
            score += row[j];
        }
    }

    function readDistances(bytes calldata values, uint256 count, uint256 i)
        public
        pure
        returns (uint256[] memory row)
    {
        row = new uint256[](count);
        for (uint256 j = 0; j < count; ++j) {
            if (j != i) row[j] = j < i ? _cell(values, i, 3 + j) : _cell(values, j, 3 + i);
        }
    }

    function _sort(uint256[] memory values) private pure returns (uint256[] memory) {
        for (uint256 i = 1; i < values.length; ++i) {
            for (uint256 j = i; j > 0 && values[j - 1] > values[j]; --j) {
                (values[j - 1], values[j]) = (values[j], values[j - 1]);
            }
        }
        return values;
    }

    function _cell(bytes calldata values, uint256 row, uint256 column)
        private
        pure
        returns (uint256)
    {
        uint256 index = column;
        for (uint256 earlier = 0; earlier < row; ++earlier) {
            index += 3 + earlier;
        }
        return _word(values, index);
    }

    function _word(bytes calldata words, uint256 index) private pure returns (uint256) {
        return uint64(bytes8(words[8 * index:8 * index + 8]));
    }
}
