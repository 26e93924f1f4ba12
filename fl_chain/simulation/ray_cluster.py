"""A connection to Ray, which is an optional extra."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fl_chain.errors import FlChainError, SetupError


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Connects to a running cluster, and yields the `ray` module. A connection that the caller has
    made already is used as it is, and left open."""
    # Starting a cluster queries the cloud's metadata service, so that is left to the user.
    if address == "local":
        raise SetupError("ray is the address of a running cluster, or auto: start one first")
    try:
        import ray
    except ImportError:
        raise SetupError("the setting ray needs the extra `ray`: install it") from None
    own = not ray.is_initialized()
    try:
        if own:
            ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise SetupError(f"cannot reach Ray at {address}: {error}") from None
    try:
        yield ray
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise (
            cause if isinstance(cause, FlChainError) else SetupError(f"Ray failed: {cause!r}")
        ) from error
    finally:
        if own:
            ray.shutdown()
