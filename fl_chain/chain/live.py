"""Sends transactions on a real chain, where fees change and a transaction can get stuck."""

import logging
import time
from dataclasses import dataclass
from decimal import Decimal

from eth_hash.auto import keccak
from eth_utils.address import to_checksum_address

from fl_chain.chain.node import Node, RpcError, Transaction, to_hex
from fl_chain.errors import ChainError, OutOfEther
from fl_chain.protocol.identity import Identity
from fl_chain.protocol.parameters import Address

logger = logging.getLogger(__name__)

GWEI = 10**9
DEFAULT_MAX_FEE = 500 * GWEI
# Another edge's transaction may come first, so that this one seals the round, logs the
# verdict's flags or commits the model.
_SPARE_GAS = 400_000
_ATTEMPTS = 6


def ether(wei: int) -> str:
    return f"{Decimal(wei) / 10**18:.4g} ether"


@dataclass(frozen=True)
class Fees:
    """What a transaction offers, in wei for each gas. Before EIP-1559 a chain has no `tip`, and
    `most` is the price."""

    most: int
    tip: int | None

    def raised(self, market: "Fees") -> "Fees":
        """The fees of a replacement: a quarter more, and no less than the market's. geth and Besu
        ask for a tenth more of both."""
        most, tip = (value + -(-value // 4) for value in (self.most, self.tip or 0))
        return Fees(max(most, market.most), None if market.tip is None else max(tip, market.tip))

    def fields(self) -> dict[str, int]:
        if self.tip is None:
            return {"gasPrice": self.most}
        return {"maxFeePerGas": self.most, "maxPriorityFeePerGas": min(self.tip, self.most)}


class LiveNode(Node):
    """An RPC node of a real chain, through which a stuck transaction is sent again.

    An account has one transaction under way, under the first nonce that is not mined. So a restart
    needs no memory: whatever was left in the pool is replaced, or is mined first.

    After `patience` seconds a transaction is sent again with higher fees, up to `max_fee`.
    """

    def __init__(self, url: str, patience: float = 30, max_fee: int = DEFAULT_MAX_FEE) -> None:
        super().__init__(url, timeout=30)
        self.patience, self.gas_used = patience, 0
        self._max_fee = max_fee
        self._offered: dict[Address, tuple[int, Fees]] = {}

    def send(self, sender: Identity, to: Address | None, data: bytes) -> Transaction:
        account = sender.address
        nonce, gas = self.nonce(account), self._gas(account, to, data)
        versions: dict[str, bytes] = {}
        obstacle = "it is still in the pool"
        for _ in range(_ATTEMPTS):
            fees = self._next_fees(account, nonce)
            try:
                self._check_funds(account, gas * fees.most)
                raw = self.sign(sender, to, data, nonce=nonce, gas=gas, **fees.fields())
                versions[to_hex(keccak(raw))] = raw
                self._offered[account] = nonce, fees
                self.request("eth_sendRawTransaction", to_hex(raw))
                wait = self.patience
            except RpcError as refusal:
                obstacle = str(refusal)
                # An earlier version may be in the pool, and may yet be mined.
                outbid = 0 < fees.most < self._max_fee and self._is_outbid(account, nonce, versions)
                wait = 0 if outbid else self.patience
            if mined := self._await(account, nonce, versions, wait):
                self.gas_used += mined.gas
                return mined
            logger.info("transaction %d is not mined yet: %s", nonce, obstacle)
        raise ChainError(
            f"a transaction was not mined at {fees.most / GWEI:g} gwei, where --max-fee is "
            f"{self._max_fee / GWEI:g}: {obstacle}"
        )

    def _is_outbid(self, account: Address, nonce: int, versions: dict[str, bytes]) -> bool:
        """Whether the pool holds another transaction under this nonce than those just sent."""
        if self.nonce(account, pending=True) <= nonce:
            return False
        return not any(self.request("eth_getTransactionByHash", hash_) for hash_ in versions)

    def _gas(self, account: Address, to: Address | None, data: bytes) -> int:
        """Estimates the gas, with a margin. A transaction that would fail raises here, for free."""
        call = {"from": to_hex(account), "data": to_hex(data)} | ({"to": to_hex(to)} if to else {})
        estimate = int(self.request("eth_estimateGas", call), 16)
        return min(estimate + estimate // 8 + _SPARE_GAS, self.gas_limit)

    def _next_fees(self, account: Address, nonce: int) -> Fees:
        market = self._market()
        last_nonce, last = self._offered.get(account, (-1, market))
        fees = last.raised(market) if last_nonce == nonce else market
        return Fees(min(fees.most, self._max_fee), fees.tip)

    def _market(self) -> Fees:
        # Only the base fee is read: proof-of-authority chains bend the rest of a header.
        base = self.request("eth_getBlockByNumber", "latest", False).get("baseFeePerGas")
        price = self.gas_price()
        if base is None or price == 0:
            return Fees(price, None)
        # The suggested price is the base fee and a tip. Twice the base outlasts five full blocks.
        tip = max(price - int(base, 16), 1)
        return Fees(2 * int(base, 16) + tip, tip)

    def _check_funds(self, account: Address, cost: int) -> None:
        if cost and (balance := self.balance(account)) < cost:
            raise OutOfEther(
                f"the account {to_checksum_address(account)} is out of ether: it has "
                f"{ether(balance)}, and its next transaction may cost {ether(cost)}; send it more"
            )

    def _await(
        self, account: Address, nonce: int, versions: dict[str, bytes], seconds: float
    ) -> Transaction | None:
        """Waits for any version to be mined. None if the nonce is still free after `seconds`."""
        deadline, pause = time.monotonic() + seconds, 0.005
        while True:
            # A node may count the nonce a moment before it has indexed the receipt.
            spent = self.nonce(account) > nonce
            for _ in range(20 if spent else 0):
                for hash_, raw in versions.items():
                    if receipt := self.request("eth_getTransactionReceipt", hash_):
                        return Transaction(raw, receipt)
                time.sleep(self.patience / 100)
            if spent:
                raise ChainError(f"another transaction of this account took the nonce {nonce}")
            if time.monotonic() >= deadline:
                return None
            time.sleep(pause)
            pause = min(2 * pause, self.patience / 10, 1)
