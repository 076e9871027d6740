"""Values that a transform reads from Python, and that then change."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jreplay
from jreplay import dqn
from tests.helpers.compilations import compilations
from tests.helpers.tables import DESCENT, KEY, batch_of

OBS = np.ones((1, 1), np.float32)
BATCH = batch_of(OBS, [0], 1, 0, OBS)
VARIABLES = {"params": {"kernel": np.zeros((1, 1), np.float32)}}
LINEAR = linen.Dense(1, use_bias=False)
WEIGHT = {"params": {"weight": np.float32(1)}}


class Normalizer:
    def __init__(self, scale):
        self.scale = scale

    def apply(self, data):
        return data.replace(reward=data.reward * self.scale)


def holding_the_batch():
    return jreplay.extend(jreplay.init(jax.tree.map(lambda x: x[0], BATCH.data), 2), BATCH.data)


def update(transform, **options):
    """Returns the TD error of a reward of 1, where the network gives 0."""
    learner = dqn.init(LINEAR, DESCENT, variables=VARIABLES)
    return dqn.update(learner, holding_the_batch(), KEY, 1, transform=transform, **options)[
        2
    ].td_error


@pytest.mark.parametrize("kind", [float, np.float32, lambda x: jnp.asarray(np.float32([x]))])
@pytest.mark.parametrize("form", ["method", "closure", "new closure"])
def test_a_transform_reads_the_present_values_and_compiles_once(kind, form):
    normalizer = Normalizer(kind(1))

    def transform():
        return normalizer.apply if form == "method" else lambda data: normalizer.apply(data)

    first = transform()
    assert update(first) == 1
    with compilations() as compiled:
        for scale in (2, 3):
            normalizer.scale = kind(scale)
            assert update(transform() if form == "new closure" else first).item() == scale
    assert not compiled


def test_a_transform_may_change_its_own_statistics_and_is_not_kept():
    class Counting(Normalizer):
        def apply(self, data):
            self.scale += np.asarray(data.reward)
            return super().apply(data)

    normalizer = Counting(np.zeros(1, np.float32))
    assert [update(normalizer.apply) for _ in range(3)] == [1, 2, 3]
    alive = weakref.ref(normalizer)
    del normalizer
    gc.collect()
    assert alive() is None


def test_an_array_may_change_in_place_as_soon_as_update_returns():
    # JAX shares the memory of an array that starts at a multiple of 64 bytes.
    room = np.zeros(4096 + 16, np.float32)
    rewards = room[-room.ctypes.data % 64 // 4 :][:4096]

    def transform(data):
        slow = jnp.sort(jnp.zeros(100_000) + data.reward)[0]
        return data.replace(reward=(slow * rewards).mean(keepdims=True))

    errors = []
    for _ in range(4):
        errors.append(update(transform))
        rewards += 1
    assert errors == [0, 1, 2, 3]


def test_under_jit_a_transform_can_index_its_numpy_arguments():
    def looked_up(data, table):
        return data.replace(reward=table[data.action])

    assert jax.jit(lambda: update(looked_up, transform_args=(np.float32([7, 8]),)))() == 7


def test_a_transform_may_put_settings_into_an_observation():
    class Picking(linen.Module):
        def __call__(self, obs):
            return jnp.full(
                (obs["rows"], 1), obs[obs["name"]] * self.get_variable("params", "weight")
            )

    obs = {"rows": 1, "name": "x", "x": 5.0, "fill": -np.inf}
    data = BATCH.data.replace(obs=obs, next_obs=obs)
    learner, buffer = dqn.init(Picking(), DESCENT, variables=WEIGHT), jreplay.init(0, 2)
    metrics = dqn.update(learner, jreplay.add(buffer, 0), KEY, 1, transform=lambda _: data)[2]
    assert metrics.q == 5
