"""Choosing the library that multiplies matrices on CPU ranks, whatever the processor would choose."""

from contextlib import contextmanager

import pytest

from hf_parallel.ops import onednn

_ON_RANKS = pytest.MonkeyPatch()


def _choose(with_onednn):
    _ON_RANKS.setattr(onednn, "_is_mkl_slow", lambda: with_onednn)
    _ON_RANKS.setattr(onednn, "_SMALLEST_MATRIX", 1)


def _choose_as_usual():
    _ON_RANKS.undo()


@contextmanager
def two_ranks_multiplying(pool, *, with_onednn):
    pool.run(2, _choose, with_onednn)
    try:
        yield
    finally:
        pool.run(2, _choose_as_usual)
