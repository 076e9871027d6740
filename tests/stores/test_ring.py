"""The ring's arithmetic at a capacity too large to allocate."""

import jax.numpy as jnp

from jreplay._stores.ring import Ring


def test_nothing_overflows_at_the_largest_capacity():
    slots = 2**30
    ring = Ring.empty(1, slots, waits=False)
    ring = ring.replace(tail=ring.tail + slots - 2, held=ring.held + slots)
    expected = [slots - 2, slots - 1, 0, 1, 2]
    assert ring.band(ring.ready, 5)[1].ravel().tolist() == expected
    ring, position = ring.push(jnp.ones((5, 1), bool))
    assert position.ravel().tolist() == expected
    assert ring.position_of(*ring.id_of(position[:, 0])).tolist() == expected
    assert ring.nth_ready(jnp.arange(slots - 5, slots)).tolist() == expected
