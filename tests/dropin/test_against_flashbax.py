"""The same seeded programs on flashbax and on the drop-in, through several laps of the ring."""

import inspect
import math
import re
import warnings

import flashbax
import jax
import numpy as np
import pytest

import jreplay.flashbax as fbx
from tests.test_docs import ROOT

MAKERS = [name for name in dir(flashbax) if name.startswith("make_")]
DRAWS = 1024
"""So many draws from at most 30 windows miss one with a chance below 1e-13."""


def both(maker, *args, **options):
    """Returns the jitted functions of flashbax, and ours."""
    with warnings.catch_warnings(action="ignore"):  # flashbax warns of ordinary arguments.
        made = [getattr(library, maker)(*args, **options) for library in (flashbax, fbx)]
    return [x.replace(**{name: jax.jit(f) for name, f in x.items()}) for x in made]


def steps(first, *lead):
    """Every step has a number of its own, from `first`."""
    number = first + np.arange(math.prod(lead), dtype=np.int32).reshape(lead)
    floats = np.float32(number[..., None] + [0.25, 0.5])
    return {"number": number, "obs": (floats, number % 3 == 0)}


def assert_equal(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, theirs)


def rows_of(sample):
    """Returns each drawn row's data as a tuple, whose first entry is its first step's number."""
    leaves = [np.asarray(x, np.float64) for x in jax.tree.leaves(sample.experience)]
    return list(map(tuple, np.hstack([x.reshape(len(x), -1) for x in leaves]).tolist()))


def draw(buffer, state, rng):
    """Returns many samples as one."""
    size = len(jax.tree.leaves(jax.eval_shape(buffer.sample, state, jax.random.key(0)))[0])
    keys = rng.integers(2**32, size=(-(-DRAWS // size), 2), dtype=np.uint32)
    samples = jax.device_get(jax.vmap(buffer.sample, (None, 0))(state, keys))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), samples)


def outline(sample):
    shapes = [(x.shape, x.dtype) for x in jax.tree.leaves(sample)]
    return type(sample).__name__, type(sample.experience).__name__, sorted(sample), shapes


def check_priorities(buffers, states, samples, windows, rng, exponent):
    """Compares the chances, and returns the states with new priorities for half of the windows."""
    rows = list(map(rows_of, samples))
    theirs, ours = (
        dict(zip(r, s.probabilities, strict=True)) for r, s in zip(rows, samples, strict=True)
    )
    np.testing.assert_allclose([ours[row] for row in theirs], list(theirs.values()), rtol=1e-3)
    theirs, ours = (
        dict(zip(r, s.indices, strict=True)) for r, s in zip(rows, samples, strict=True)
    )
    assert {row: index % windows for row, index in ours.items()} == theirs
    chosen = [list(theirs)[i] for i in rng.integers(len(theirs), size=4)]
    # flashbax rounds the mass of a new window down to an integer, so no larger mass is a fraction.
    choices = [0.5, 1, 2, 3, 4] if exponent == 1 else [0.25, 0.5, 1]
    value = {row: rng.choice(choices) for row in chosen}
    priorities = np.float32([value[row] for row in chosen])
    return [
        buffer.set_priorities(state, np.int32([index[row] for row in chosen]), priorities)
        for buffer, state, index in zip(buffers, states, (theirs, ours), strict=True)
    ]


def trajectory(streams, length, period, least, rows):
    return (streams, 16, length, period, least), {"max_length_time_axis": rows}


# The arguments, the leading axes of each add, and the windows that a prioritised one has room for.
CASES = {
    "item": [
        (((7, 3, 7), {}), [()], 7),
        (((11, 0, 8, True), {}), [(1,), (4,)], 11),
        (((10, 10, 8), {"add_batches": True}), [(3,)], 10),
        (((13, 7, 8, True, True), {}), [(2, 3)], 13),
    ],
    "flat": [
        (((6, 3, 6), {}), [()], 6),
        (((9, 0, 8, True), {}), [(1,), (4,)], 9),
        (((17, 7, 16), {"add_batch_size": 3}), [(3,)], 15),
        (((16, 8, 16, True, 2), {}), [(2, 3), (2, 8)], 16),
    ],
    "trajectory": [
        (trajectory(2, 4, 1, 1, 9), [(2, 1), (2, 5)], 18),
        (trajectory(3, 5, 2, 8, 12), [(3, 2), (3, 6)], 18),
        (((2, 16, 2, 3, 2), {"max_size": 25}), [(2, 3)], 8),
    ],
}
# Before the ring is full, or under priorities, flashbax's period is fixed too.
UNALIGNED = (trajectory(2, 5, 3, 13, 14), [(2, 1), (2, 4)], 8)
PROGRAMS = [
    pytest.param(f"make_{prefix}{kind}_buffer", *case, id=f"{prefix}{kind}-{number}")
    for prefix in ("", "prioritised_")
    for kind, cases in CASES.items()
    for number, case in enumerate(cases + [UNALIGNED] * (prefix + kind == "prioritised_trajectory"))
]


@pytest.mark.parametrize(("maker", "arguments", "leads", "windows"), PROGRAMS)
def test_a_buffer_does_what_flashbax_does(maker, arguments, leads, windows, rng):
    is_prioritised, exponent = "prioritised" in maker, 1 if windows % 3 == 0 else 0.6
    options = arguments[1] | ({"priority_exponent": exponent} if is_prioritised else {})
    buffers = both(maker, *arguments[0], **options)
    states, written = [buffer.init(steps(0)) for buffer in buffers], 1
    while written < 3 * states[0].experience["number"].size:
        batch = steps(written, *leads[rng.integers(len(leads))])
        written += batch["number"].size
        states = [buffer.add(state, batch) for buffer, state in zip(buffers, states, strict=True)]
        theirs, ours = (
            (state.experience, state.current_index, state.is_full, buffer.can_sample(state))
            for buffer, state in zip(buffers, states, strict=True)
        )
        assert_equal(ours, theirs)
        if theirs[-1]:
            samples = [draw(*pair, rng) for pair in zip(buffers, states, strict=True)]
            assert outline(samples[1]) == outline(samples[0])
            assert set(rows_of(samples[1])) == set(rows_of(samples[0]))
            if is_prioritised:
                states = check_priorities(buffers, states, samples, windows, rng, exponent)
    assert states[0].is_full


@pytest.mark.parametrize(("rows", "steps_in", "steps_out"), [(7, 3, 2), (6, 2, 6), (5, 5, 1)])
def test_a_queue_does_what_flashbax_does(rows, steps_in, steps_out, rng):
    queues = both("make_trajectory_queue", 99, 2, steps_in, steps_out, max_size=2 * rows + 1)
    states, written = [queue.init(steps(0)) for queue in queues], 1
    while written < 12 * rows:
        theirs, ours = (
            (q.can_add(s), q.can_sample(s), s.experience, s.write_index, s.read_index, s.is_full)
            for q, s in zip(queues, states, strict=True)
        )
        assert_equal(ours, theirs)
        if theirs[0] and not (theirs[1] and rng.random() < 0.4):
            batch, written = steps(written, 2, steps_in), written + 2 * steps_in
            states = [queue.add(state, batch) for queue, state in zip(queues, states, strict=True)]
        else:
            states, samples = zip(*map(lambda q, s: q.sample(s), queues, states), strict=True)
            assert_equal(samples[1].experience, samples[0].experience)


@pytest.mark.parametrize(
    ("maker", "size", "proportions"),
    [("make_flat_buffer", 7, [1, 1, 1]), ("make_prioritised_item_buffer", 8, [0.1, 0.6, 0.3])],
)
def test_a_mixer_does_what_flashbax_does(maker, size, proportions):
    results = []
    for library, buffer in zip((flashbax, fbx), both(maker, 8, 3, 8, True), strict=True):
        mixer = library.make_mixer([buffer] * 3, size, proportions)
        states, opened = [buffer.init(steps(0))] * 3, []
        for turn in range(12):
            source = turn % 3
            states[source] = buffer.add(states[source], steps(100 * source + 3 * turn, 3))
            opened.append(bool(mixer.can_sample(states)))
        sample = jax.jit(mixer.sample)(states, jax.random.key(0))
        results.append((opened, outline(sample), [row[0] // 100 for row in rows_of(sample)]))
    assert results[1] == results[0]


@pytest.mark.parametrize(
    ("maker", "args", "other_args", "lead"),
    [
        ("make_item_buffer", (4, 2.5, 1), None, ()),
        ("make_flat_buffer", (4, 2.5, 1), None, ()),
        ("make_trajectory_buffer", (1, 1, 2, 1, 2.5, 4), None, (1, 1)),
        ("make_item_buffer", (8, 6, 1), (4, 1, 1), ()),
        ("make_trajectory_queue", (8, 1, 1, 2), (4, 1, 1, 2), (1, 1)),
    ],
)
def test_the_gates_with_a_fractional_minimum_or_a_shorter_state(maker, args, other_args, lead):
    gates = []
    for buffer, other in zip(both(maker, *args), both(maker, *other_args or args), strict=True):
        state, asks = other.init(0), [f for name, f in buffer.items() if name.startswith("can_")]
        for _ in range(4):
            state = buffer.add(state, np.zeros(lead, np.int32))
            gates.append([bool(ask(state)) for ask in asks])
    assert gates[4:] == gates[:4]


@pytest.mark.parametrize("maker", MAKERS)
def test_the_arguments_and_defaults_are_the_same(maker):
    theirs, ours = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (getattr(flashbax, maker), getattr(fbx, maker))
    )
    assert ours == theirs


@pytest.mark.parametrize("module", [x for x in fbx.buffers.__all__ if x not in MAKERS])
def test_a_module_has_the_types_that_flashbax_defines_there(module):
    theirs, ours = getattr(flashbax, module), getattr(fbx, module)
    types = {
        name
        for name, value in vars(theirs).items()
        if inspect.isclass(value) and value.__module__ == theirs.__name__
    }
    assert types <= set(ours.__all__) <= set(vars(theirs))
    for name in types:
        parameters = getattr(getattr(theirs, name), "__parameters__", ())
        assert len(getattr(getattr(ours, name), "__parameters__", ())) >= len(parameters)


def test_a_function_of_flashbax_has_the_same_parameters_or_is_listed_as_absent():
    section = (ROOT / "docs/flashbax.md").read_text().split("## What is absent")[1].split("##")[0]
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", section, re.MULTILINE)
    listed = {(module, name) for module, row in rows for name in re.findall(r"`(\w+)`", row)}
    absent = set()
    for module in [x for x in fbx.__all__ if x not in MAKERS]:
        theirs, ours = getattr(flashbax, module), getattr(fbx, module)
        for name, function in inspect.getmembers(theirs, inspect.isfunction):
            if function.__module__ != theirs.__name__ or name.startswith(("_", "validate_")):
                continue
            if name in ours.__all__:
                parameters = (inspect.signature(f).parameters for f in (function, vars(ours)[name]))
                assert len(set(map(tuple, parameters))) == 1, name
            else:
                absent.add((module, name))
    assert listed == absent


# The arguments, and the leading axes of the most that one call can add.
LONGEST = [
    *[
        (f"make_{prefix}{kind}_buffer", *case)
        for prefix in ("", "prioritised_")
        for kind, *case in [
            ("item", (6, 1, 1, True, True), (2, 3)),
            ("flat", (7, 1, 1, True, 2), (2, 3)),
            ("flat", (7, 1, 1, True), (7,)),
        ]
    ],
    ("make_trajectory_buffer", (2, 1, 2, 2, 2, 11), (2, 5)),
    ("make_prioritised_trajectory_buffer", (2, 1, 2, 2, 2, 11), (2, 4)),
    ("make_trajectory_queue", (5, 2, 1, 1), (2, 5)),
]


@pytest.mark.parametrize(("maker", "args", "lead"), LONGEST)
def test_what_flashbax_refuses_to_add_is_refused(maker, args, lead):
    theirs, ours = both(maker, *args)
    for example, shape, dtype, error, message in [
        (np.int32(0), (*lead[:-1], lead[-1] + 1), np.int32, ValueError, "would be lost"),
        (np.uint8(0), lead, np.int32, TypeError, r"\['x'\] is stored as uint8.*every int32"),
        (np.int32(0), lead, np.uint32, TypeError, "int32, which cannot hold every uint32"),
        (np.float16(0), lead, np.float32, TypeError, "float16, which cannot hold every float32"),
    ]:
        states = [jax.eval_shape(buffer.init, {"x": example}) for buffer in (theirs, ours)]
        with pytest.raises(AssertionError):
            theirs.add.eval_shape(states[0], {"x": np.zeros(shape, dtype)})
        with pytest.raises(error, match=message):
            ours.add.eval_shape(states[1], {"x": np.zeros(shape, dtype)})
    for buffer, state in zip((theirs, ours), states, strict=True):
        buffer.add.eval_shape(state, {"x": np.zeros(lead, np.float16)})


@pytest.mark.parametrize(
    ("maker", "args", "options", "named"),
    [
        ("make_item_buffer", (4, 5, 2), {}, "min_length"),
        ("make_item_buffer", (4, 1, 5), {}, "sample_batch_size"),
        ("make_flat_buffer", (7, 1, 2), {"add_batch_size": 4}, "add_batch_size"),
        ("make_flat_buffer", (9, 8, 2), {"add_batch_size": 2}, "min_length"),
        ("make_prioritised_flat_buffer", (9, 1, 2), {"priority_exponent": 2}, "priority_exponent"),
        ("make_trajectory_buffer", (1, 1, 2, 1, 2, 8, 8), {}, "max_size"),
        ("make_trajectory_buffer", (2, 1, 5, 1, 2, 8), {}, "sample_sequence_length"),
        ("make_trajectory_buffer", (2, 1, 2, 1, 5, 8), {}, "min_length_time_axis"),
        ("make_trajectory_queue", (4, 1, 1, 5), {}, "sample_sequence_length"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:flashbax")
def test_what_flashbax_refuses_is_refused(maker, args, options, named):
    with pytest.raises(ValueError):
        getattr(flashbax, maker)(*args, **options)
    with pytest.raises(ValueError, match=named):
        getattr(fbx, maker)(*args, **options)
