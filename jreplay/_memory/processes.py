"""Keeps a memory in the process that made it, and gives each memory draws of its own."""

import hashlib
import itertools
import multiprocessing
import os
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

_MEMORIES: weakref.WeakSet[Any] = weakref.WeakSet()
_UNSEEDED = {False: itertools.count(), True: itertools.count()}
_FORKS = [0]
"""How often each ancestor of this process had forked, and last how often this one has."""
_FIX = (
    "Use threads, or send the steps to the memory's process through a queue. For a copy of its "
    "own, let the other process use Memory.load or pickle.loads."
)


def next_key(*, is_sharded: bool) -> int:
    """Returns a 64-bit key that no other memory has, and that the next run of the script repeats.

    All hosts of a sharded memory need the same key, whatever else each of them has made.
    """
    process = "" if is_sharded else f"{multiprocessing.current_process().name} {_FORKS}"
    name = f"{process} {next(_UNSEEDED[is_sharded])}"
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def keep_here(memory: Any) -> None:
    """Makes `multiprocessing` refuse to send the memory, and a forked child to use it."""
    _MEMORIES.add(memory)
    ForkingPickler.register(type(memory), _refuse_sending)


def _refuse_sending(_: Any) -> NoReturn:
    raise TypeError(
        f"A Memory cannot be passed to another process, which would change only a copy. {_FIX}"
    )


class _Inherited:
    """Takes the place of the lock, which every method needs."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            f"This Memory belongs to the process that this one was forked from. {_FIX}"
        )

    def __exit__(self, *_: object) -> None:
        pass


def _count_fork() -> None:
    _FORKS[-1] += 1


def _disown() -> None:
    _FORKS.append(0)
    for memory in _MEMORIES:
        memory._lock = _Inherited()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_count_fork, after_in_child=_disown)
