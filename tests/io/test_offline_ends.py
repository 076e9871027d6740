"""Columns that bear on episode ends under other names, and the warnings about a dataset."""

import re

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
        "rolloutId": number,
        "episode_end": np.cumsum(lengths)[number],
        "meta/episode_ends": np.cumsum(lengths),
        "next": {"agents": {"done": np.stack([last, last | (time > 0)], axis=1)}},
        "isTerminal": data["terminals"],
        "absorbing": data["terminals"],
        "dones_no_max": data["terminals"],
        "was_truncated": data["timeouts"],
        "bad_masks": 1.0 - data["timeouts"],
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
        {"masks": [[1]] * 19 + [[1, 2]], "valids": "all"},
        {"discount": np.full(20, 0.99), "start": np.linspace(1, 2, 20), "masks": 3},
        {"path": [f"{i}.png" for i in range(20)], "terminal_cost": np.arange(20)},
        {"held_out": {"terminals": np.ones(7)}, "terminal_observation": np.ones((20, 2))},
        {"discount": 0.99, "start": np.ones((20, 2)), "steps": 20},
        {"episode_length": np.ones(20)},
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
        ({"dones": np.zeros((20, 3))}, "column dones .* in row 4"),
        ({"dones": {"agent": np.zeros(20)}}, "column dones .* one flag per step"),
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


def test_columns_that_are_not_needed_are_not_read(tmp_path):
    h5py, pa = pytest.importorskip("h5py"), pytest.importorskip("pyarrow")
    pickled = np.array([None] * 20)
    np.savez(tmp_path / "data.npz", **columns(), **{"notes": pickled, "infos/notes": pickled})
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(columns() | {"gone": h5py.SoftLink("/nothing"), "infos/x": 0})
        file["infos/loop"] = file["infos"]
    lists = {name: x.tolist() for name, x in columns().items()}
    table = pa.table(lists | {"infos": [None] + [{"x": 1}] * 19, "info": [[1]] + [[1, 2]] * 19})
    for source in (tmp_path / "data.npz", tmp_path / "data.h5", table):
        assert_holds(jreplay.from_arrays(source), closed())


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_timeouts_that_are_all_terminal_need_a_layout(dtype):
    data = closed()
    dones, timeouts = data["terminals"] | data["timeouts"], data["timeouts"]
    data |= {"terminals": dones.astype(dtype), "timeouts": timeouts.astype(dtype)}
    closed_by_hand = data | {"terminals": np.append(dones[:-1], False)}
    for doubtful in (data, closed_by_hand):
        with pytest.raises(ValueError, match=r'row 8.* layout="sb3" if .* layout="d4rl" if'):
            jreplay.from_arrays(doubtful)
    assert_holds(jreplay.from_arrays(data, layout="d4rl"), data)
    assert_holds(jreplay.from_arrays(data, layout="sb3"), data | {"terminals": dones & ~timeouts})


def test_one_row_with_both_flags_needs_a_layout():
    data = closed()
    data["timeouts"][13] = True  # A terminal row. Other timeouts are not terminal.
    with pytest.raises(ValueError, match=r'row 13.* layout="sb3" if .* layout="d4rl" if'):
        jreplay.from_arrays(data)
    assert_holds(jreplay.from_arrays(data, layout="d4rl"), data)
    lacking = {name: x for name, x in data.items() if name != "next_observations"}
    steps = jreplay.contents(jreplay.from_arrays(lacking, layout="d4rl"))
    assert steps.action[steps.terminated].tolist() == [4, 20, 42]
    data_as_sb3 = data | {"terminals": data["terminals"] & ~data["timeouts"]}
    assert_holds(jreplay.from_arrays(data, layout="sb3"), data_as_sb3)


@pytest.mark.parametrize("terminals", [[0, 1, 0, 1], [0, 0, 0, 1]])
@pytest.mark.parametrize("masks", ["all ones", "done"])
@pytest.mark.parametrize("timeouts", [{}, {"timeouts": [0] * 4}])
def test_masks_never_overrule_terminals_without_a_layout(terminals, masks, timeouts):
    obs = np.float32([0, 1, 2, 3])
    data = {"observations": obs, "next_observations": obs + 1, "actions": obs, "rewards": obs}
    data |= {"terminals": terminals, "masks": terminals if masks == "done" else [1] * 4} | timeouts
    with pytest.raises(ValueError, match=r'column masks .* layout="ogbench" if .* layout="d4rl"'):
        jreplay.from_arrays(data)
    steps = jreplay.contents(jreplay.from_arrays(data, layout="d4rl"))
    assert (steps.terminated.tolist(), steps.truncated.any()) == (terminals, False)


def test_masks_that_say_more_than_the_flags_are_refused():
    with pytest.raises(ValueError, match="column masks"):  # They mark padding.
        jreplay.from_arrays(columns() | {"masks": np.arange(20) < 17}, layout="d4rl")
    masks = ~(columns()["terminals"] | columns()["timeouts"])
    with pytest.raises(ValueError, match=r"column masks .* in row 8.* layout="):
        jreplay.from_arrays(columns(without="timeouts") | {"masks": masks})


def test_environments_side_by_side_get_advice_that_works():
    data = {name: np.stack([x[:9], x[11:]], axis=1) for name, x in closed().items()}
    with pytest.raises(ValueError, match="environments") as caught:
        jreplay.from_arrays(data)
    formula = re.findall("pass (.*) for each x", str(caught.value))[0]
    joined = {name: eval(formula, {"np": np, "x": x}) for name, x in data.items()}
    expected = {name: np.delete(x, [9, 10], axis=0) for name, x in closed().items()}
    assert_holds(jreplay.from_arrays(joined), expected)


@pytest.mark.parametrize(
    ("name", "row", "value"),
    [("observations", 5, np.inf), ("next_observations", 19, -np.inf)],
)
def test_observations_that_are_not_finite_get_a_warning(name, row, value):
    data = closed()
    data[name][row] = value
    with pytest.warns(UserWarning, match=f"not finite: {name} has {value} in row {row}\\."):
        assert_holds(jreplay.from_arrays(data), data)


def test_a_reward_that_is_not_finite_is_refused_unless_its_row_is_left_out():
    data = columns(without="next_observations")
    data["rewards"][8] = np.nan  # This row is a timeout.
    assert jreplay.size(jreplay.from_arrays(data, layout="d4rl")) == 17
    data["rewards"][11] = np.inf
    with pytest.raises(ValueError, match="rewards has inf in row 11"):
        jreplay.from_arrays(data, layout="d4rl")
