"""Checks of what callers hand to `LocalFederation`."""

from collections.abc import Callable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_chain.chain.rule import rule_contract
from fl_chain.config.functions import name_of
from fl_chain.errors import InputError
from fl_chain.lab.catalogue import DEFENCES
from fl_chain.lab.defence import Defence
from fl_chain.protocol.parameters import MAX_SIZE
from fl_chain.protocol.rules import RULES


def private_rule(rule: str | Callable[..., Any], artifacts: Path) -> str:
    """The name of the contract that runs a rule. For a plaintext rule, the error says why none
    can."""
    name = name_of(rule)
    if name not in RULES and (name in DEFENCES or ":" in name):
        reason = DEFENCES[name].not_private if name in DEFENCES else Defence.not_private
        raise InputError(
            f"the rule {name} cannot run privately, as {reason}: choose {', '.join(RULES)}, or "
            "simulate it with private=false"
        )
    return rule_contract(name, artifacts)


def as_sizes(sizes: Sequence[int] | None, clients: int) -> list[int]:
    """Checks the clients' sizes. By default each is 1."""
    if sizes is None:
        return [1] * clients
    if len(sizes) != clients:
        raise InputError(f"sizes has {len(sizes)} entries for {clients} clients")
    for client, size in enumerate(sizes):
        if not isinstance(size, Integral) or not 1 <= int(size) <= MAX_SIZE:
            raise InputError(f"client {client}'s size must be a whole number from 1 to 2^32 − 1")
    return [int(size) for size in sizes]


def as_vectors(updates: Sequence[Any], clients: int) -> tuple[list[NDArray[Any] | None], int]:
    """Checks the updates, and returns them as arrays with their common length. None stays None."""
    if len(updates) != clients:
        raise InputError(
            f"got {len(updates)} updates for {clients} clients: pass None for an absent client"
        )
    vectors = [None if u is None else _as_vector(u, client) for client, u in enumerate(updates)]
    lengths = {client: v.size for client, v in enumerate(vectors) if v is not None}
    if not lengths:
        raise InputError("every update is None")
    first, dimension = next(iter(lengths.items()))
    for client, length in lengths.items():
        if length != dimension:
            raise InputError(
                f"updates differ in length: client {first}'s has {dimension} values, and "
                f"client {client}'s {length}"
            )
    return vectors, dimension


def _as_vector(update: Any, client: int) -> NDArray[Any]:
    if hasattr(update, "detach"):  # a torch tensor, known without importing torch
        update = update.detach().cpu()
        if update.is_floating_point() and update.element_size() < 4:
            update = update.float()  # numpy has no bfloat16
    try:
        vector = np.asarray(update)
    except ValueError:
        raise InputError(f"client {client}'s update is ragged: join it into one vector") from None
    if vector.dtype.kind not in "fiu":
        raise InputError(f"client {client}'s update must hold real numbers, not {vector.dtype}")
    if vector.ndim != 1 or vector.size == 0:
        raise InputError(
            f"client {client}'s update must be 1-D and not empty, but has shape {vector.shape}"
        )
    return vector
