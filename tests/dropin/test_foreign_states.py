"""States that other functions made: a vault, another buffer, a module, or jreplay's own."""

import flashbax
import jax
import numpy as np
import pytest
from flashbax.vault import Vault

import jreplay
import jreplay.flashbax as fbx
from tests.dropin import test_against_flashbax
from tests.dropin.test_against_flashbax import assert_equal, both, draw, outline, rows_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
KEY = jax.random.key(0)


def steps(first, *lead):
    """A vault cannot store tuples."""
    made = test_against_flashbax.steps(first, *lead)
    return made | {"obs": dict(zip("ab", made["obs"], strict=True))}


def read_from_vault(folder, streams):
    buffer = flashbax.make_trajectory_buffer(streams, 1, 1, 1, 1, max_length_time_axis=8)
    state = buffer.add(buffer.init(steps(0)), steps(1, streams, 7))
    vault = Vault("run", state.experience, rel_dir=str(folder))
    vault.write(state)
    return vault.read()


def assert_same_draws(buffers, states, rng):
    theirs, ours = (draw(*pair, rng) for pair in zip(buffers, states, strict=True))
    assert outline(ours) == outline(theirs)
    assert set(rows_of(ours)) == set(rows_of(theirs))


@pytest.mark.parametrize(
    ("maker", "args", "streams", "lead"),
    [
        ("make_item_buffer", (99, 50, 16, True, True), 1, (2, 2)),
        ("make_flat_buffer", (99, 50, 16, False, 2), 2, (2,)),
        ("make_trajectory_buffer", (1, 16, 3, 2, 50, 99), 2, (2, 4)),
    ],
)
def test_the_state_of_a_vault_works_as_in_flashbax(maker, args, streams, lead, tmp_path, rng):
    buffers, states = both(maker, *args), [read_from_vault(tmp_path, streams)] * 2
    for first in (100, 200, 300):
        assert all(buffer.can_sample(state) for buffer, state in zip(buffers, states, strict=True))
        assert_same_draws(buffers, states, rng)
        states = [b.add(s, steps(first, *lead)) for b, s in zip(buffers, states, strict=True)]
        assert_equal(*states)


def test_a_mixer_takes_the_state_of_a_vault_beside_ours(tmp_path):
    buffer = fbx.make_item_buffer(9, 1, 4)
    states = [read_from_vault(tmp_path, 2), buffer.add(buffer.init(steps(0)), steps(100))]
    mixer = fbx.make_mixer([buffer, buffer], 6, [2, 1])
    numbers = mixer.sample(states, KEY).experience["number"].tolist()
    assert mixer.can_sample(states)
    assert set(numbers[:4]) <= set(range(1, 15)) and numbers[4:] == [100, 100]


def test_drawing_from_a_state_of_flashbax_copies_none_of_it():
    state = jax.eval_shape(flashbax.make_item_buffer(2**20, 1, 1).init, np.zeros(4, np.float32))
    program = jax.jit(fbx.make_flat_buffer(9, 1, 4).sample).lower(state, KEY).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**20


def test_a_state_without_a_window_gives_zeros_or_is_refused():
    theirs = flashbax.make_item_buffer(2, 1, 1)
    state = theirs.add(theirs.init(0), np.int32(7))
    pairs, longer = fbx.make_flat_buffer(9, 1, 4), fbx.make_trajectory_buffer(1, 1, 3, 1, 3, 9)
    assert not pairs.can_sample(state) and not np.any(pairs.sample(state, KEY).experience)
    state = pairs.add(state, 8)
    assert pairs.can_sample(state) and not longer.can_sample(state)
    with pytest.raises(ValueError, match="time axis of 2 steps, too short for a sequence of 3"):
        longer.sample(state, KEY)


def test_a_uniform_buffer_draws_uniformly_from_a_prioritised_state():
    for library in (flashbax, fbx):
        weighted = library.make_prioritised_item_buffer(64, 1, 1, add_batches=True)
        state = weighted.add(weighted.init(0), np.int32([7, 8]))
        state = weighted.set_priorities(state, np.int32([0]), np.float32([0]))
        drawn = library.make_item_buffer(64, 1, 64).sample(state, KEY)
        assert set(drawn.experience.tolist()) == {7, 8}


def test_the_functions_of_trajectory_buffer_do_what_those_of_flashbax_do(rng):
    modules = flashbax.trajectory_buffer, fbx.trajectory_buffer
    buffers = [
        x.replace(sample=jax.jit(lambda state, key, m=m: m.sample(state, key, 16, 3, 2)))
        for x, m in zip(both("make_item_buffer", 1, 1, 1), modules, strict=True)
    ]
    states = [module.init(steps(0), 2, 7) for module in modules]
    for first in (10, 20, 30, 40):
        states = [m.add(s, steps(first, 2, 3)) for m, s in zip(modules, states, strict=True)]
        theirs, ours = (
            (s.experience, s.current_index, m.can_sample(s, 6), m.can_sample(s, 9))
            for m, s in zip(modules, states, strict=True)
        )
        assert_equal(ours, theirs)
        counts = flashbax.utils.get_timestep_count, fbx.utils.get_timestep_count
        assert len({int(count(state)) for count in counts for state in states}) == 1
        assert_same_draws(buffers, states, rng)


def test_the_functions_of_trajectory_queue_do_what_those_of_flashbax_do():
    logs = []
    for module in (flashbax.trajectory_queue, fbx.trajectory_queue):
        state, log = module.init(0, 2, 5), []
        for turn in range(8):
            log.append([bool(module.can_add(state, 3, 5)), bool(module.can_sample(state, 2, 5))])
            if log[-1][0]:
                state = module.add(state, steps(10 * turn, 2, 3)["number"])
            else:
                state, drawn = module.sample(state, 2)
                log.append(drawn.experience.tolist())
        logs.append(log)
    assert logs[1] == logs[0]


def test_a_queue_shorter_than_a_sequence_never_opens_and_refuses_to_give_one():
    module = fbx.trajectory_queue
    state = module.init(0, 1, 2)
    assert not module.can_add(state, 3, 2)
    state = module.add(state, np.int32([[7, 8]]))
    assert not module.can_sample(state, 3, 2)
    with pytest.raises(ValueError, match="time axis of 2 steps, too short for a sequence of 3"):
        module.sample(state, 3)


@pytest.mark.parametrize("exponent", [1.0, 0.25, 0.0])
def test_priorities_are_set_with_the_exponent_of_the_buffer_that_sets_them(exponent):
    def made(exponent):
        return both("make_prioritised_item_buffer", 4, 1, 4, True, priority_exponent=exponent)

    mass = np.array([1, 4**exponent, 0, 1])
    for first, later in zip(made(0.5), made(exponent), strict=True):
        state = first.add(first.init(0), np.arange(4, dtype=np.int32))
        state = later.set_priorities(state, np.int32([1, 2]), np.float32([4, 0]))
        drawn = later.sample(state, KEY)
        expected = mass[np.asarray(drawn.experience)] / mass.sum()
        np.testing.assert_allclose(drawn.probabilities, expected, rtol=1e-5)


def test_streams_that_a_mask_left_uneven_are_each_read_to_their_own_end():
    def uneven(buffer):
        state = buffer.add(buffer.init(0), np.int32([[1], [11]]))
        steps, mask = (
            np.int32([[2, 12], [3, 13], [4, 14]]),
            np.array([[1, 1], [1, 0], [1, 0]], bool),
        )
        return state.replace(buffer=jreplay.extend(state.buffer, steps, mask=mask))

    buffer = fbx.make_trajectory_buffer(2, 1, 1, 1, 3, max_length_time_axis=4)
    state = uneven(buffer)
    assert not buffer.can_sample(state) and not state.is_full
    assert fbx.utils.get_timestep_count(state) == 6
    drawn = fbx.trajectory_buffer.sample(state, KEY, 2000, 2, 1).experience
    windows, counts = np.unique(drawn, axis=0, return_counts=True)
    assert windows.tolist() == [[1, 2], [2, 3], [3, 4], [11, 12]]
    np.testing.assert_allclose(counts, 500, atol=80)
    with pytest.raises(ValueError, match="share no index"):
        _ = state.current_index

    queue = fbx.make_trajectory_queue(5, 2, 2, 3)
    assert not queue.can_add(uneven(queue)) and not queue.can_sample(uneven(queue))
