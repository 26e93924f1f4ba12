"""Refuses data that cannot fit in memory, before any is spent on it."""

import os
from contextlib import suppress
from functools import cache
from math import inf
from pathlib import Path

from fl_chain.errors import InputError


def check_fits(size: float, what: object) -> None:
    """Raises `InputError` if `what` needs `size` bytes, and the machine has fewer."""
    if size > _memory():
        raise InputError(
            f"{what} needs about {size / 1e9:,.1f} GB of memory or more, and there are "
            f"{_memory() / 1e9:,.1f}: use a part of it, or a torch dataset that reads on demand"
        )


@cache
def _memory() -> float:
    limits = [inf]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):  # a container's own limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
