"""Keeps a callback that fails on purpose from disturbing later tests."""

from concurrent.futures import ThreadPoolExecutor

import jax


def apart(function):
    """Calls it in a thread. JAX raises a thread's last failure again at a barrier, and at exit."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: jax.block_until_ready(function())).result()
