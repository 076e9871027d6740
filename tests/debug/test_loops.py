"""Ordinary training loops change their buffers in place."""

import jax
import pytest

import jreplay
from tests.helpers.loops import LOOPS

# Each of these would copy for a reason of its own. The others vary them.
QUICK = ("two_adds", "learning_under_cond", "learn_then_add", "four_bit_integers")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in LOOPS]
)
def test_a_loop_runs_in_place(name):
    make, run = LOOPS[name]
    buffer = jax.eval_shape(lambda: make(2**16))
    jreplay.assert_in_place(jax.jit(run, donate_argnums=0), buffer, 0.5, jax.random.key(0))
