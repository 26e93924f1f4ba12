"""What a client checks before it shares its first update with a federation."""

from collections.abc import Callable, Iterable

from fl_chain.chain.node import to_hex
from fl_chain.chain.provenance import code_hashes
from fl_chain.deployment.party import Party
from fl_chain.errors import InputError, Refusal
from fl_chain.protocol.model import Model
from fl_chain.protocol.rules import RULES


def check_version_1(party: Party) -> None:
    """Those contracts are public, and their files say neither that nor the hash of a rule."""
    file, contract = party.file, party.contract
    if contract.kind.version > 1:
        return
    if not file.states_distances:
        raise InputError(
            "this federation's distances are public, so any member can question this client's "
            f'data: have its owner run `fl-chain owner upgrade`, or add distances = "public" to '
            f"{file.path} to accept that"
        )
    if file.settings().rule not in RULES and "rule" not in file.plan.chain.code:
        raise InputError(
            f"the rule is not one of fl-chain's: to accept it, add rule = \""
            f'{to_hex(code_hashes(contract)["rule"])}" to the table [chain.code] of {file.path}'
        )


def check_first_model(party: Party, own: Iterable[Model], differs: Callable[[], str]) -> None:
    """Refuses a first model that the owner may have chosen: a trap in one can route a site's
    records into coordinates of their own. `own` are those that the client makes from the seed,
    and `differs` may say how the federation's departs from them."""
    published = party.contract.lineage[0].first_event("ModelCommitted")
    if published is None:
        raise Refusal("the chain shows no first model")
    first = published.args["modelHash"]
    if first != party.file.plan.first_model and all(model.hash != first for model in own):
        raise Refusal(
            f"not training, as the first model is not the one that the seed gives{differs()}. If "
            f'you trust where it is from, add first_model = "{first.hex()}" at the top of '
            f"{party.file.path}"
        )
