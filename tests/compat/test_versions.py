"""What jreplay does about the faults of older versions of JAX."""

import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jreplay

PROGRAM = """
import sys, jax, jreplay, numpy as np
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for sampler in (jreplay.Uniform(replace=False), jreplay.Ranked(alpha=0.0)):
    buffer = jreplay.init(0, 5000, sampler=sampler)
    for items in np.arange(2000).reshape(10, 200):
        buffer = jreplay.extend(buffer, items, priority=items % 7)
    print(*jreplay.sample(buffer, jax.random.key(0), 2000).data.tolist())
"""


@pytest.mark.skipif(jax.__version_info__ >= (0, 6, 1), reason="this JAX does not have the fault")
def test_programs_read_from_the_persistent_cache_draw_as_fresh_ones_do(tmp_path):
    command, root = [sys.executable, "-c", PROGRAM, tmp_path], Path(jreplay.__file__).parents[1]
    fresh, cached = (subprocess.check_output(command, cwd=root).split() for _ in range(2))
    assert len(set(fresh[:2000])) == 2000 and any(tmp_path.iterdir())
    assert cached == fresh
