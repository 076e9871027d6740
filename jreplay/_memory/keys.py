"""The random keys of a memory's draws."""

import hashlib
import itertools
import multiprocessing
import os
from typing import Any

import jax
import numpy as np

from jreplay._base import checks

_UNSEEDED = {False: itertools.count(), True: itertools.count()}
_FORKS = [0]
"""How often each ancestor of this process had forked, and last how often this one has."""


class Keys:
    """Threefry gives unrelated bits for any two keys, so counting replaces a split."""

    def __init__(self, seed: Any, *, is_sharded: bool) -> None:
        self.is_seeded = seed is not None
        if self.is_seeded:
            self.words = [0, checks.whole_number("seed", seed, least=0, most=2**32 - 1)]
        else:
            self.words = _unique_words(is_sharded)

    def next(self, place: int = 0) -> np.ndarray:
        """Returns the next key. Memories with one seed draw apart in each `place` of a mix."""
        count, seed = self.words
        return np.array(((count + 1) % 2**32, seed ^ place << 16), np.uint32)

    def advance(self) -> None:
        """Uses up that key. A call that fails does not."""
        self.words = [(self.words[0] + 1) % 2**32, self.words[1]]


def typed(words: jax.Array | np.ndarray) -> jax.Array:
    """Returns the key that `Keys.next` gave, inside a program."""
    return jax.random.wrap_key_data(jax.numpy.asarray(words), impl="threefry2x32")


def _unique_words(is_sharded: bool) -> list[int]:
    """Returns a key that no other memory has, and that the next run of the script repeats.

    All hosts of a sharded memory need the same key, whatever else each of them has made.
    """
    process = "" if is_sharded else f"{multiprocessing.current_process().name} {_FORKS}"
    name = f"{process} {next(_UNSEEDED[is_sharded])}"
    return np.frombuffer(hashlib.blake2b(name.encode(), digest_size=8).digest(), ">u4").tolist()


def forks() -> int:
    """Returns how often this process has forked."""
    return _FORKS[-1]


def _count_fork() -> None:
    _FORKS[-1] += 1


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_count_fork, after_in_child=lambda: _FORKS.append(0))
