"""Keeping the numerical libraries to one thread."""

import contextlib
import functools
import sys
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Jobs run side by side, and OpenMP's threads do not survive the fork that starts a worker."""
    with _pools(modules=len(sys.modules)).limit(limits=1):
        yield


@functools.lru_cache(maxsize=1)
def _pools(modules: int) -> ThreadpoolController:
    """Finding them is slow, and must be done again once an import may have loaded another library."""
    return ThreadpoolController()
