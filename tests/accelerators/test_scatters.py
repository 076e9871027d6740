"""What an H100's compiler makes of the writes of the user's data. No device is needed."""

import re

import jax
import numpy as np
import pytest

import jreplay
import jreplay.flashbax as fbx
from benchmarks import devices
from jreplay._kernels import platforms
from tests.helpers.setups import constant_steps

pytestmark = pytest.mark.skipif(not devices.has_compiler("gpu"), reason="needs the GPU compiler")

STREAMS, CAPACITY, FRAME = 8, 2**19, (64, 64, 4)
SETUPS = {
    "items": {},
    "reservoir": {"when_full": jreplay.Reservoir(np.zeros(2, np.uint32))},
    "windows": {"view": jreplay.Windows(2)},
    "transitions": {"view": jreplay.Transitions(n=3, stack=4)},
}


def frames(*lead):
    frame = np.zeros((*lead, *FRAME), np.uint8)
    return constant_steps(np.float32(0), *lead).replace(obs=frame, next_obs=frame, extras=frame)


def every_write(buffer, step, id):
    buffer = jreplay.truncate(jreplay.add(buffer, step), mask=step.truncated)
    extras = jreplay.read(buffer, id).data.extras
    return jreplay.rewrite(buffer, id, {"extras": ~extras})


def compiled(name, **options):
    with platforms.forced("gpu"):
        buffer = jax.eval_shape(
            lambda: jreplay.init(frames(), CAPACITY, streams=STREAMS, **SETUPS[name])
        )
        args = devices.placed((buffer, frames(STREAMS), np.zeros((4, 2), np.uint32)), "gpu")
        lowered = jax.jit(every_write, donate_argnums=0).lower(*args)
        return lowered.compile(devices.OPTIONS["gpu"] | options).as_text()


@pytest.mark.parametrize("name", SETUPS)
def test_deterministic_writes_of_frames_stay_whole_rows(name):
    """Otherwise XLA numbers each pixel with an int32, and pixels `2**32` apart collide."""
    text = compiled(name, xla_gpu_deterministic_ops=True)
    scatters = re.findall(r"= (?:u8|pred)\[.* scatter\(.*", text)
    assert len([line for line in scatters if "64,64,4]" in line]) >= 3
    assert [line for line in scatters if "unique_indices=true" not in line] == []
    assert " while(" not in text


@pytest.mark.parametrize("name", ["reservoir", "transitions"])
def test_no_byte_is_written_by_compare_and_swap(name, tmp_path):
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program dumps nothing.
    try:
        compiled(name, xla_dump_to=str(tmp_path))
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    code = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert "st.global" in code and ".cas." not in code


@pytest.mark.filterwarnings("ignore:::flashbax")
def test_the_drop_in_writes_whole_rows_of_flashbax_s_own_state():
    flashbax = pytest.importorskip("flashbax.buffers.trajectory_buffer")
    state = jax.eval_shape(lambda: flashbax.init(np.zeros(FRAME, np.uint8), STREAMS, 2**16))
    args = devices.placed((state, np.zeros((STREAMS, 2, *FRAME), np.uint8)), "gpu")
    lowered = jax.jit(fbx.trajectory_buffer.add, donate_argnums=0).lower(*args)
    text = lowered.compile(devices.OPTIONS["gpu"] | {"xla_gpu_deterministic_ops": True}).as_text()
    assert "unique_indices=true" in text and " sort(" not in text
