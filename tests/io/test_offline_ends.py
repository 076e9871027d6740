"""Columns that bear on episode ends under other names, and the warnings about a dataset."""

import numpy as np
import pytest

import jreplay
from tests.helpers.datasets import assert_holds, closed, columns, episodes, stacked


def other_columns(played):
    """The ends of these episodes, as various datasets spell them."""
    data = stacked([row for episode in played for row in episode])
    lengths = np.array([len(episode) for episode in played])
    number = np.repeat(np.arange(len(played)), lengths)
    time = np.concatenate([np.arange(length) for length in lengths])
    last = time == lengths[number] - 1
    return {
        "dones": last,
        "dones_float": last.astype(float),
        "next.done": last.tolist(),
        "is_last": last.astype(object),
        "is_first": time == 0,
        "episode_starts": np.flatnonzero(time == 0),
        "episode_ends": np.cumsum(lengths),
        "traj_lengths": lengths,
        "episode_index": number,
        "episode_id": np.array([f"run {i}" for i in number], object),
        "timestep": time,
        "terminated": data["terminals"],
        "truncated": data["timeouts"],
        "not_done": ~data["terminals"][:, None],
        "discount": 0.99 * ~data["terminals"],
        "masks": 0.99 * ~last,
        "infos/TimeLimit.truncated": data["timeouts"],
        "infos": [{"TimeLimit.truncated": True} if x else {} for x in data["timeouts"]],
    }


@pytest.mark.parametrize("name", other_columns(episodes()))
def test_a_column_that_knows_of_another_end_is_named(name):
    first, *rest = episodes()
    first[1] |= {"terminals": True, "timeouts": True}
    other = other_columns([first[:2], first[2:], *rest])[name]
    with pytest.raises(ValueError, match=f"column {name}.* bears on where episodes end"):
        jreplay.from_arrays(columns() | {name: other})


def test_columns_that_repeat_the_flags_are_accepted():
    for name, other in other_columns(episodes()).items():
        assert_holds(jreplay.from_arrays(columns() | {name: other}), closed())


@pytest.mark.parametrize(
    "others",
    [
        {"masks": np.zeros((20, 4)), "valids": np.zeros((20, 4))},  # Legal actions.
        {"masks": ~columns()["terminals"], "valids": np.ones(20)},
        {"discount": 0.99, "start": np.ones((20, 2)), "steps": 20},
        {"infos": np.array(None), "path": "data.npz", "t": np.linspace(0, 1, 20)},
    ],
)
def test_similar_names_with_other_meanings_are_accepted(others):
    assert_holds(jreplay.from_arrays(columns() | others), closed())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"masks": np.ones(20)}, "column masks .* in row"),
        ({"masks": np.ones(20), "timeouts": np.zeros(20)}, "column masks .* in row"),
        ({"valids": np.arange(20) < 18}, "column valids .* in row 18"),
        ({"dones": np.zeros((20, 3))}, "column dones .* one flag per step"),
        ({"dones": np.zeros(19)}, "column dones .* 19 rows, not 20"),
        ({"dones": ["no"] * 20}, "column dones .* does not hold numbers"),
        ({"dones": [[0]] * 19 + [[0, 1]]}, "dones has rows of different shapes"),
    ],
)
def test_a_column_that_cannot_be_squared_with_the_flags_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        jreplay.from_arrays(columns() | changes)


@pytest.mark.parametrize(
    ("others", "advice"),
    [
        ({"episode_index": np.zeros(20)}, "Make timeouts from episode_index"),
        ({"masks": ~columns()["terminals"]}, "If none was, pass timeouts that are all False"),
    ],
)
def test_unknown_cuts_are_refused_with_advice_that_fits(others, advice):
    data = columns(without="next_observations") | others
    del data["timeouts"]
    with pytest.raises(ValueError, match=advice):
        jreplay.from_arrays(data)


def test_timeouts_that_are_all_terminal_get_a_warning_whose_advice_works():
    data = closed()
    data["terminals"] = dones = data["terminals"] | data["timeouts"]
    with pytest.warns(UserWarning, match="All 4 timeouts are also terminals") as caught:
        assert_holds(jreplay.from_arrays(data), data)
    assert caught[0].filename == __file__
    timeouts = data["timeouts"]
    for choice in ({"terminals": dones & ~timeouts}, {"timeouts": timeouts & ~dones}):
        assert_holds(jreplay.from_arrays(data | choice), data | choice)


@pytest.mark.parametrize(
    ("name", "row", "value"),
    [("rewards", 7, np.nan), ("observations", 5, np.inf), ("next_observations", 19, -np.inf)],
)
def test_values_that_are_not_finite_get_a_warning(name, row, value):
    data = closed()
    data[name][row] = value
    with pytest.warns(UserWarning, match=f"not finite: {name} has {value} in row {row}\\."):
        assert_holds(jreplay.from_arrays(data), data)
