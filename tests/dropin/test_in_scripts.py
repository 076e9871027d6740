"""What training scripts do with a state: transform it, store it, and reach its `Buffer`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flashbax.vault import Vault
from flax import serialization

import jreplay
import jreplay.flashbax as fbx

KEY = jax.random.key(0)
BUFFER = fbx.make_prioritised_trajectory_buffer(2, 4, 2, 1, 3, max_length_time_axis=2**11)


def filled(steps=3):
    return BUFFER.add(BUFFER.init({"x": 0.0}), {"x": np.arange(2.0 * steps).reshape(2, steps)})


def step(state, value, key):
    state = BUFFER.add(state, {"x": jnp.full((2, 1), value)})
    drawn = BUFFER.sample(state, key)
    return BUFFER.set_priorities(state, drawn.indices, drawn.experience["x"][:, 1]), drawn


def test_a_broadcast_and_replicated_state_runs_under_pmap_over_vmap():
    devices, lead = jax.devices("cpu")[:2], (2, 3)
    states = jax.tree.map(lambda x: np.broadcast_to(x, lead + x.shape), filled())
    values = np.arange(10, 16, dtype=np.float32).reshape(lead)
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(0), lead))
    states, drawn = jax.pmap(jax.vmap(step), devices=devices)(states, values, keys)
    assert BUFFER.can_sample(states).tolist() == [[True] * 3] * 2
    assert (states.current_index == 4).all() and states.is_full.shape == lead
    np.testing.assert_array_equal(np.asarray(states.experience["x"])[:, :, 0, 3], values)
    alone = jax.jit(step)(filled(), values[1, 2], keys[1, 2])
    taken = jax.tree.map(lambda x: np.asarray(x)[1, 2], (states, drawn))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), taken, alone)


def test_can_sample_is_shared_by_seeds_so_that_a_cond_on_it_stays_a_branch(layout):
    def train(key):
        def body(state, value):
            state, _ = step(state, value, key)
            return state, BUFFER.can_sample(state)

        return jax.lax.scan(body, BUFFER.init({"x": 0.0}), jax.random.normal(key, (4,)))[1]

    opened = jax.eval_shape(jax.vmap(train, out_axes=None), jax.random.split(KEY, 3))
    assert opened.shape == (4,)


def test_a_donated_step_works_in_place():
    jreplay.assert_in_place(jax.jit(step, donate_argnums=0), filled(), 1.0, KEY)


def test_calls_move_over_one_at_a_time():
    state = filled()
    state = state.replace(buffer=jreplay.add(state.buffer, {"x": jnp.float32([8, 9])}))
    batch = jreplay.sample(state.buffer, KEY, 6)
    state = BUFFER.set_priorities(state, batch.id, 1.0 * (batch.data["x"][:, 1] == 9))
    assert BUFFER.sample(state, KEY).experience["x"].tolist() == [[5, 9]] * 4
    state = state.replace(buffer=jreplay.clear(state.buffer))
    assert state.current_index == 0 and not BUFFER.can_sample(state)


@pytest.mark.parametrize("maker", [fbx.make_flat_buffer, fbx.make_prioritised_flat_buffer])
def test_the_functions_of_a_buffer_and_a_mixer_are_pickled_and_take_keywords(maker):
    buffer = maker(8, 1, 2, add_sequences=True)
    buffer, mixer = pickle.loads(pickle.dumps((buffer, fbx.make_mixer([buffer], 2, [1]))))
    state = buffer.add(state=buffer.init(experience=0), batch=np.int32([7, 8]))
    assert buffer.can_sample(state=state) and mixer.can_sample(states=[state])
    for drawn in (buffer.sample(state, rng_key=KEY), mixer.sample([state], key=KEY)):
        assert np.stack(drawn.experience).tolist() == [[7, 7], [8, 8]]


def test_the_functions_of_a_queue_are_pickled():
    queue = pickle.loads(pickle.dumps(fbx.make_trajectory_queue(3, 1, 2, 2)))
    state = queue.add(queue.init(0), np.int32([[7, 8]]))
    assert queue.can_sample(state) and not queue.can_add(state)
    assert queue.sample(state)[1].experience.tolist() == [[7, 8]]


def test_a_state_is_saved_by_flax_and_its_buffer_by_jreplay(tmp_path):
    state, empty = filled(), BUFFER.init({"x": 0.0})
    jreplay.save(tmp_path / "saved", state.buffer)
    for loaded in (
        serialization.from_bytes(empty, serialization.to_bytes(state)),
        empty.replace(buffer=jreplay.load(tmp_path / "saved")),
    ):
        jax.tree.map(
            np.testing.assert_array_equal, *(BUFFER.sample(x, KEY) for x in (loaded, state))
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_a_vault_of_flashbax_takes_the_state_through_wrap_around(tmp_path):
    buffer = fbx.make_trajectory_buffer(2, 1, 1, 1, 1, max_length_time_axis=5)
    state, steps = buffer.init({"x": 0}), np.arange(24, dtype=np.int32).reshape(2, 12)
    vault = Vault("run", state.experience, rel_dir=str(tmp_path))
    for start in range(0, 12, 3):
        state = buffer.add(state, {"x": steps[:, start : start + 3]})
        vault.write(state)
    np.testing.assert_array_equal(vault.read().experience["x"], steps)


def test_the_functions_have_names():
    buffer = fbx.make_flat_buffer(8, 2, 2)
    assert (buffer.add.__name__, buffer.sample.__name__) == ("add", "sample")
