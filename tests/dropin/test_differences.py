"""Each row of the manual's table of differences from flashbax, and the errors of bad input."""

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
import jreplay.flashbax as fbx

KEY = jax.random.key(0)


def items(*numbers):
    """A buffer of 4 with linear priorities, and its state after these items."""
    buffer = fbx.make_prioritised_item_buffer(4, 1, 4, add_batches=True, priority_exponent=1.0)
    return buffer, buffer.add(buffer.init(0), np.int32(numbers))


def priorities(state):
    entries = jreplay.entries(state.buffer)
    data = jreplay.read(state.buffer, entries.id).data.reshape(len(entries.id), -1)
    pairs = zip(data[:, 0].tolist(), entries.priority.tolist(), entries.valid, strict=True)
    return {first: priority for first, priority, valid in pairs if valid}


def test_an_index_goes_stale_but_a_plain_one_names_the_slot():
    buffer, state = items(0, 1, 2, 3)
    drawn = buffer.sample(state, KEY)
    state = buffer.add(state, np.int32([4, 5]))
    state = buffer.set_priorities(state, drawn.indices, jnp.full(4, 0.5))
    assert priorities(state) == {4: 1, 5: 1, 2: 0.5, 3: 0.5}
    assert jreplay.stats(state.buffer).stale_ids == 2
    state = buffer.set_priorities(state, [0, 3, -1, 2], [7, -8, 9, np.nan])
    assert priorities(state) == {4: 7, 5: 1, 2: 0.5, 3: 8}


def test_the_index_of_a_window_goes_stale(layout):
    buffer = fbx.make_prioritised_trajectory_buffer(2, 4, 3, 2, 3, max_length_time_axis=6)
    steps = np.arange(9) + np.int32([[0], [10]])
    state = buffer.add(buffer.init(0), steps[:, :5])
    drawn = buffer.sample(state, KEY)
    state = buffer.add(state, steps[:, 5:8])
    state = buffer.set_priorities(state, drawn.indices, jnp.full(4, 5.0))
    state = buffer.add(state, steps[:, 8:])
    assert priorities(state) == {4: 1, 6: 5, 14: 1, 16: 5}
    assert jreplay.stats(state.buffer).stale_ids == 2


def test_indices_hold_when_the_serial_numbers_wrap():
    buffer = fbx.make_prioritised_item_buffer(3, 1, 3, add_batches=True)
    state = jax.tree_util.tree_map_with_path(
        lambda path, x: x - 2 if str(path[-1]) == ".serial" else x, buffer.init(0)
    )
    state = buffer.add(buffer.add(state, np.arange(2)), np.arange(2, 4))
    drawn = buffer.sample(state, KEY)
    assert (drawn.indices % 3 == drawn.experience % 3).all()
    state = buffer.set_priorities(state, drawn.indices, drawn.experience * 2)
    assert priorities(state) == {1: 2, 2: 4, 3: 6}


def test_the_largest_repeat_wins_and_a_new_item_gets_it_unrounded():
    buffer, state = items(0)
    state = buffer.add(buffer.set_priorities(state, [0, 0], [2.5, 1.5]), np.int32([1]))
    assert priorities(state) == {0: 2.5, 1: 2.5}
    theirs = flashbax.make_prioritised_item_buffer(4, 1, 4, priority_exponent=1.0)
    state = theirs.add(theirs.init(0.0), jnp.zeros(()))
    state = theirs.add(
        theirs.set_priorities(state, jnp.int32([0]), jnp.float32([2.5])), jnp.ones(())
    )
    np.testing.assert_allclose(np.unique(theirs.sample(state, KEY).probabilities), [4 / 9, 5 / 9])


def test_the_period_does_not_move_with_the_write_head():
    starts = []
    for library in (flashbax, fbx):
        buffer = library.make_trajectory_buffer(1, 64, 3, 3, 3, max_length_time_axis=9)
        state = buffer.add(buffer.add(buffer.init(0), jnp.arange(5)[None]), jnp.arange(5, 10)[None])
        starts.append(set(buffer.sample(state, KEY).experience[:, 0].tolist()))
    assert starts == [{1, 4, 7}, {3, 6}]


def test_a_full_ring_without_a_whole_window_cannot_sample():
    buffer = fbx.make_trajectory_buffer(1, 2, 2, 2, 2, max_length_time_axis=2)
    state, opened = buffer.init(0), []
    for step in range(4):
        state = buffer.add(state, np.int32([[step]]))
        opened.append(bool(buffer.can_sample(state)))
    assert opened == [False, True, False, True]


def test_an_empty_buffer_gives_zeros_whose_indices_name_nothing():
    buffer, state = items()
    drawn = buffer.sample(state, KEY)
    assert not drawn.experience.any() and not drawn.probabilities.any()
    state = buffer.set_priorities(buffer.add(state, np.arange(4)), drawn.indices, jnp.full(4, 9.0))
    assert priorities(state) == dict.fromkeys(range(4), 1)


def test_a_queue_keeps_what_it_accepted():
    queue = fbx.make_trajectory_queue(3, 1, 2, 2)
    state = queue.add(queue.add(queue.init(0), np.int32([[1, 2]])), np.int32([[3, 4]]))
    state, first = queue.sample(state)
    assert [first.experience.tolist(), queue.sample(state)[1].experience.tolist()] == [
        [[1, 2]],
        [[3, 0]],
    ]
    assert jreplay.stats(state.buffer).rejected == 1


def test_an_axis_of_length_one_is_broadcast_as_in_flashbax():
    for library in (flashbax, fbx):
        buffer = library.make_flat_buffer(4, 2, 1, add_batch_size=2)
        state = buffer.add(buffer.init(jnp.zeros(3)), jnp.float32([[1], [2]]))
        assert state.experience[:, 0].tolist() == [[1, 1, 1], [2, 2, 2]]


def test_a_buffer_is_sampled_until_its_share_of_a_mixed_sample_is_full():
    buffer = fbx.make_item_buffer(100, 1, 2, add_batches=True)
    states = [buffer.add(buffer.init(0), first + np.arange(100)) for first in (0, 100)]
    drawn = fbx.make_mixer([buffer, buffer], 16, [1, 15]).sample(states, KEY).experience
    assert (drawn // 100).tolist() == [0] + [1] * 15
    assert len(set(drawn.tolist())) > 10  # One sample repeated would have two values.


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Casts that overflow.
def test_a_dtype_is_accepted_only_if_the_field_holds_all_its_values():
    names = "bool int4 uint8 int8 int16 uint16 float8_e4m3fn float8_e5m2 float16 bfloat16"
    buffer, accepted = fbx.make_item_buffer(2**16, 1, 1, add_batches=True), set()
    for stored in map(jnp.dtype, [*names.split(), "int32", "uint32", "float32"]):
        state = jax.eval_shape(buffer.init, np.zeros((), stored))
        for got in map(jnp.dtype, names.split()):
            bits = np.arange({"bool": 2, "int4": 16}.get(got.name, 256**got.itemsize))
            values = bits.astype(f"u{got.itemsize}").view(got)
            try:
                jax.eval_shape(buffer.add, state, values)
            except TypeError as error:
                assert got != stored and f"cannot hold every {got}" in str(error)
            else:
                accepted.add((got.name, stored.name))
                exact = values.astype(np.float64)
                np.testing.assert_array_equal(exact.astype(stored).astype(np.float64), exact)
    assert {("bool", "float32"), ("uint8", "int32"), ("bfloat16", "float32")} <= accepted


def test_python_and_numpy_numbers_are_taken_as_under_jit():
    buffer = fbx.make_item_buffer(4, 1, 1)
    for add in (buffer.add, jax.jit(buffer.add)):
        assert add(add(buffer.init(0.0), 2), np.float64(0.5)).experience.tolist() == [
            [2, 0.5, 0, 0]
        ]
        for example, value in [(np.uint8(0), 3), (np.float16(0), 1.0), (0.0, np.int32(1))]:
            with pytest.raises(TypeError, match="cannot hold every"):
                add(buffer.init(example), value)


FLAT = fbx.make_flat_buffer(8, 1, 2, add_sequences=True, add_batch_size=2)
PAIRS = fbx.make_prioritised_flat_buffer(8, 1, 2)


def add_flat(**shapes):
    state = FLAT.init({"a": 0.0, "b": np.zeros(3)})
    return FLAT.add(state, {name: np.zeros(shape) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *_: add_flat(a=(3, 2), b=(3, 2, 3)), r"\['a'\].*\(add_batch_size=2, time\)"),
        (lambda *_: add_flat(a=(), b=(3,)), r"\['a'\].*\(add_batch_size=2, time\)"),
        (lambda *_: add_flat(a=(2, 2), b=(2, 1, 3)), r"\['b'\].*the same axes"),
        (lambda *_: add_flat(a=(2, 3), b=(2, 3)), r"\['b'\].*time, 3\), got \(2, 3\)"),
        (lambda *_: add_flat(a=(2, 2)), r"batch\['b'\] is missing"),
        (lambda b, s: b.add(s, np.float32([0.5])), "int32"),
        (lambda b, s: b.sample(KEY, s), "rng_key|state must be"),
        (lambda b, s: b.can_sample(s.buffer), "state must be a TrajectoryBufferState"),
        (lambda b, s: b.sample(flashbax.make_item_buffer(4, 1, 1).init(0), KEY), "from_vault"),
        (lambda b, s: PAIRS.sample(s, KEY), r"priorities for Items\(\).*draws Windows"),
        (lambda *_: fbx.make_item_buffer(4, 1, 1).add(FLAT.init(0), 1), "state has 2 streams"),
        (lambda *_: fbx.utils.get_tree_shape_prefix([np.ones(1), np.ones(2)]), "must share"),
        (lambda b, s: s.replace(current_index=0), "cannot be given current_index.*clear"),
        (lambda b, s: b.set_priorities(s, [0.5], [0]), "indices must be integers"),
        (lambda b, s: b.set_priorities(s, [0, 1], [[1], [2]]), r"priorities must have shape \(2,"),
        (lambda b, s: fbx.make_mixer([b, b], 4, [1]), "proportions must be a list"),
        (lambda b, s: fbx.make_mixer([b, b], 4, [2, -1]), "proportions must be finite"),
        (lambda b, s: fbx.make_mixer([FLAT, b], 4, [1, 1]), "all be prioritised"),
        (lambda b, s: fbx.make_mixer([b, b], 4, [1, 1]).sample(s, KEY), "states must be a list"),
        (lambda *_: fbx.make_trajectory_buffer(1, 1, 1, 1, 1), "exactly one of max_size"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*items(1))
