// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

/// @notice What each piece of assembly means, in plain Solidity, under `Harness`'s names.
contract Plain {
    uint256 private constant P = 2 ** 61 - 1;
    uint256 private constant UNIT = 2 ** 23 - 2 ** 15;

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

    function copy(uint256[] calldata values) external pure returns (uint256[] memory) {
        return values;
    }

    function cosinesTimes(bytes calldata values, int256[] calldata mix, uint256[2] calldata span)
        external
        pure
        returns (int256[] memory products, uint256[] memory nearness)
    {
        (products, nearness) = (new int256[](mix.length), new uint256[](mix.length));
        for (uint256 i = 0; i < mix.length; ++i) {
            uint256[] memory row = readDistances(values, mix.length, i);
            for (uint256 j = 0; j < row.length; ++j) {
                int256 cosine = 2 ** 14 - int256(row[j] / ((2 * UNIT ** 2) / 2 ** 14));
                if (j >= span[0] && j < span[1]) products[i] += cosine * mix[j];
                uint256 lifted = uint256(cosine + 2 ** 15);
                if (j != i && lifted > nearness[i]) nearness[i] = lifted;
            }
        }
    }

    function centre(int256[] calldata given, int256[] calldata weights, uint256 total)
        external
        pure
        returns (int256[] memory values, uint256 reach)
    {
        values = given;
        int256 sum = 0;
        for (uint256 i = 0; i < values.length; ++i) {
            sum += (values[i] >>= 14) * weights[i];
        }
        int256 mean = sum / int256(total) - (sum % int256(total) < 0 ? int256(1) : int256(0));
        for (uint256 i = 0; i < values.length; ++i) {
            values[i] -= mean;
            uint256 size = uint256(values[i] < 0 ? -values[i] : values[i]);
            if (size > reach) reach = size;
        }
        ++reach;
    }

    function scale(int256[] calldata a, int256[] calldata b, uint256 factor)
        external
        pure
        returns (int256[] memory out)
    {
        out = new int256[](a.length);
        for (uint256 i = 0; i < a.length; ++i) {
            out[i] = (a[i] * b[i] * int256(factor)) >> 32;
        }
    }

    function positiveDot(int256[] calldata a, int256[] calldata b) external pure returns (uint256) {
        int256 sum = 0;
        for (uint256 i = 0; i < a.length; ++i) {
            sum += a[i] * b[i];
        }
        return sum < 0 ? 0 : uint256(sum);
    }

    function pivot(uint256[] calldata nearness, int256[] calldata weights)
        external
        pure
        returns (uint256 position, uint256 total)
    {
        for (uint256 i = 0; i < weights.length; ++i) {
            total += uint256(weights[i]);
            uint256 most = nearness[position] * uint256(weights[position]);
            if (nearness[i] * uint256(weights[i]) > most) position = i;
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
