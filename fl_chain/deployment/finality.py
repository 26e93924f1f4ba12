"""Chooses how long a deployed party waits for the chain, and says if the deadlines allow for it."""

import logging

from fl_chain.chain.contract import FederationContract
from fl_chain.chain.finality import Finality, has_finalized_block, is_bft
from fl_chain.chain.node import Node
from fl_chain.deployment.federation_file import FederationFile
from fl_chain.errors import InputError

logger = logging.getLogger(__name__)

# The lag varies: on Ethereum from two epochs to three. The round needs time of its own as well.
_LAG_MARGIN = 2


def choose_finality(file: FederationFile, node: Node, *, local: bool) -> Finality:
    """The finality that the file sets, or else the one that the chain itself offers. `local` says
    that it is a development chain on this machine.

    Raises `InputError` if there is neither, and `ChainError` if the RPC node cannot tell now.
    """
    written = file.confirmations
    if written in (None, 0) and (local or is_bft(node)):
        return Finality(0)
    if written in (None, "finalized") and has_finalized_block(node):
        return Finality("finalized")
    if written == "finalized" or (written is None and not _is_of_version_1(file, node)):
        raise InputError(
            f"the RPC node of chain {node.chain_id} has no finalized block. Use one that has, or "
            f"have the owner set `confirmations` in {file.path} to the number of blocks after "
            "which this chain is final"
        )
    if not written:
        logger.warning(
            "no block is waited for, though chain %d may reorganise, and a client could then learn "
            "another's update: the owner should run `fl-chain owner set` with confirmations=N, "
            "for the depth at which the chain is final",
            node.chain_id,
        )
    return Finality(written or 0)


def warn_of_short_deadlines(file: FederationFile, node: Node, finality: Finality) -> None:
    """Warns of deadlines that may pass while parties wait for a final block: clients do so before
    they train, and edges before they post.

    It is no refusal, as the lag of a chain that makes blocks on demand includes its idle time.
    """
    lag = 0 if finality.is_immediate else finality.lag_seconds(node)
    for name, seconds in (("upload", file.deadlines.upload), ("resolve", file.deadlines.resolve)):
        if seconds < _LAG_MARGIN * lag:
            logger.warning(
                "deadlines.%s is %d s, but a block now takes %d s to become final, so rounds may "
                "abort: the owner should allow at least %d s",
                *(name, seconds, lag, _LAG_MARGIN * lag),
            )


def _is_of_version_1(file: FederationFile, node: Node) -> bool:
    """Whether version 1, which asked for no depth, deployed the file's contract."""
    contract = file.plan.chain.contract
    return contract is not None and FederationContract(node, contract).kind.version == 1
