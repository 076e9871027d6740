"""A column of 5.4 GB, in which the rows of two streams lie exactly `2**32` elements apart."""

import jax
import numpy as np

import jreplay

STREAMS, SLOTS, FRAME = 5, 2**16, (64, 64, 4)


def test_every_pixel_is_stored_and_drawn(rng):
    frames = rng.integers(1, 256, (3, STREAMS, *FRAME), np.uint8)
    buffer = jreplay.init(frames[0, 0], STREAMS * SLOTS, streams=STREAMS)
    add = jax.jit(jreplay.add, donate_argnums=0)
    for step in frames:
        buffer = add(buffer, step)
    np.testing.assert_array_equal(jreplay.contents(buffer), np.concatenate(frames.swapaxes(0, 1)))
    batch = jax.device_get(jreplay.sample(buffer, jax.random.key(0), 256))
    age = np.asarray(jreplay.entries(buffer, batch.id).age)
    np.testing.assert_array_equal(batch.data, frames[-1 - age, batch.stream])
