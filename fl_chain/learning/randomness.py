"""Sets the global random generators of torch, numpy and Python, on which users' datasets and
training code draw: from the run's seed in a simulation, and secretly in a deployed client."""

import logging
import os
import random
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from fl_chain.errors import SetupError

logger = logging.getLogger(__name__)

# A Mersenne Twister's state is 624 words of 32 bits. torch stores each in 64, after 3 of its own.
_TWISTER_WORDS, _TORCH_HEADER_WORDS = 624, 3

_is_secret = ContextVar("is_secret", default=False)


def seeded(*key: int) -> AbstractContextManager[None]:
    """Makes the global randomness depend on `key` alone for the length of a `with` block, and
    restores the caller's afterwards.

    Within `secret`, the key is ignored and the block gets fresh secret randomness. So code that
    simulations and deployments share cannot make a deployed client's randomness public by mistake.
    """
    return secret() if _is_secret.get() else _keyed(*key)


def agreed(seed: int) -> AbstractContextManager[None]:
    """Marks a part of a `seeded(seed)` block whose result all parties must have alike, such as a
    new module. It draws from the public seed even within `secret`."""
    return _keyed(seed) if _is_secret.get() else nullcontext()


@contextmanager
def secret() -> Iterator[None]:
    """Fills the global generators from the operating system for the length of a `with` block, and
    restores the caller's afterwards. Those of a `DataLoader`'s workers are filled too."""
    with _restored(), _secret_loader_workers():
        _fill_generators()
        seed, token = torch.initial_seed(), _is_secret.set(True)
        try:
            yield
        finally:
            _is_secret.reset(token)
        if torch.initial_seed() != seed:
            logger.warning(
                "your own code seeds torch's global generator, so what it draws after that can be "
                "regenerated: remove its torch.manual_seed"
            )


@contextmanager
def _keyed(*key: int) -> Iterator[None]:
    seed = int(np.random.SeedSequence([len(key), *key]).generate_state(1, np.uint64)[0])
    with _restored():
        torch.default_generator.manual_seed(seed)
        if _gpus_in_use():
            torch.cuda.manual_seed_all(seed)
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
        yield


@contextmanager
def _restored() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=_gpus_in_use()):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _gpus_in_use() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]


def _fill_generators() -> None:
    """Gives each global generator a whole state of secret bits. A seed would not do: torch's CPU
    generator keeps 32 bits of one, and those can all be tried."""
    # This also reaches every GPU, even one that starts later. Their generators keep all 64 bits.
    torch.manual_seed(seed := secrets.randbits(64))
    for gpu in _gpus_in_use():
        torch.cuda.default_generators[gpu].set_offset(4 * secrets.randbits(60))
    state = torch.get_rng_state()
    words = state.numpy().view(np.uint64)[_TORCH_HEADER_WORDS:][:_TWISTER_WORDS]
    if len(words) < _TWISTER_WORDS or words[0] != seed % 2**32:
        raise SetupError(f"cannot make the generator of torch {torch.__version__} secret")
    words[:] = _secret_words()
    torch.set_rng_state(state)
    np.random.seed(_secret_words())
    random.seed(os.urandom(4 * _TWISTER_WORDS))


def _secret_words() -> list[int]:
    words: list[int] = np.frombuffer(os.urandom(4 * _TWISTER_WORDS), np.uint32).tolist()
    return words


@contextmanager
def _secret_loader_workers() -> Iterator[None]:
    """Has each `DataLoader` fill its workers' generators. torch seeds them anew in every worker,
    which would leave a dataset's noise with 32 secret bits."""
    iterate = DataLoader.__iter__

    def iterate_secretly(loader: DataLoader[Any]) -> Any:
        own = loader.worker_init_fn
        loader.worker_init_fn = partial(_start_worker, own)
        try:
            return iterate(loader)
        finally:
            loader.worker_init_fn = own

    DataLoader.__iter__ = iterate_secretly  # type: ignore[method-assign]
    try:
        yield
    finally:
        DataLoader.__iter__ = iterate  # type: ignore[method-assign]


def _start_worker(own: Callable[[int], None] | None, worker: int) -> None:
    if own:
        own(worker)
    _fill_generators()
