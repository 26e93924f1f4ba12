// SPDX-License-Identifier: MIT
pragma solidity ^0.8.24;

import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {Field} from "./Field.sol";

/// @notice Interpolates through edges' shares. Edge k holds the polynomials' values at k + 1.
library Lagrange {
    uint256 private constant P = Field.P;

    /// @notice The secrets, which are the values at 0. `edges` must be distinct.
    function secrets(uint8[] calldata edges, bytes[] calldata shares)
        internal
        view
        returns (bytes memory)
    {
        return Field.combine(shares, _factors(edges, 0));
    }

    /// @notice The shares that `edge` must hold if `edges`, all distinct, hold `shares`.
    function sharesOf(uint8[] calldata edges, bytes[] calldata shares, uint256 edge)
        internal
        view
        returns (bytes memory)
    {
        return Field.combine(shares, _factors(edges, edge + 1));
    }

    /// @dev The factor of each edge's share in the value at `point`.
    function _factors(uint8[] memory edges, uint256 point)
        private
        view
        returns (uint256[] memory factors)
    {
        factors = new uint256[](edges.length);
        for (uint256 i = 0; i < edges.length; ++i) {
            uint256 numerator = 1;
            uint256 denominator = 1;
            for (uint256 j = 0; j < edges.length; ++j) {
                if (j == i) continue;
                unchecked {
                    numerator = mulmod(numerator, P + point - edges[j] - 1, P);
                    denominator = mulmod(denominator, P + edges[i] - edges[j], P);
                }
            }
            factors[i] = mulmod(numerator, Math.invModPrime(denominator, P), P);
        }
    }
}
