"""Each library's layout, and Arrow, written out from episodes that are kept as lists."""

import contextlib

import jax
import numpy as np
import pytest

import jreplay
from tests.helpers.datasets import assert_holds, closed, columns, episodes, stacked


def loses_rows():
    return pytest.warns(UserWarning, match="rows end an episode without terminating it")


def without_final_observations(played):
    """What remains of episodes whose next observations were not recorded."""
    kept = []
    for episode in played:
        *rows, last = episode
        if last["terminals"]:
            rows.append(last | {"next_observations": np.zeros(2, np.float32), "timeouts": False})
        elif rows:
            rows[-1] = rows[-1] | {"timeouts": not rows[-1]["terminals"]}
        kept += rows
    return stacked(kept)


def test_ogbench_terminates_where_the_mask_is_zero():
    obs = np.float32([0, 1, 2, 10, 11, 12])
    data = {"observations": obs, "next_observations": obs + 1, "actions": obs, "rewards": obs}
    data |= {"terminals": [0, 0, 1, 0, 0, 1], "masks": [1, 0, 1, 1, 1, 1]}
    for more in ({}, {"timeouts": [0] * 6}):
        steps = jreplay.contents(jreplay.from_arrays(data | more, layout="ogbench"))
        assert steps.terminated.tolist() == [0, 1, 0, 0, 0, 0]
        assert steps.truncated.tolist() == [0, 0, 1, 0, 0, 1]
        assert steps.next_obs.tolist() == [1, 2, 3, 11, 12, 13]


def ogbench(form, goals):
    """Returns the columns, and the steps that they stand for. `goals` are the solved actions."""
    rows, steps = [], []
    for episode in episodes():
        for step in episode:
            is_last, solved = step is episode[-1], step["actions"] in (goals or ())
            row = {name: step[name] for name in ("observations", "actions")}
            row["terminals"] = float(is_last and form != "file")
            row |= {"valids": 1.0} if form == "compact" else {}
            row |= {"next_observations": step["next_observations"]} if form == "regular" else {}
            row |= {} if goals is None else {"rewards": solved - 1.0, "masks": 1.0 - solved}
            rows.append(row)
            flags = {"terminals": solved, "timeouts": is_last and not solved}
            steps.append(step | flags | {"rewards": row.get("rewards", 0.0)})
        if form != "regular":
            final = {"observations": step["next_observations"], "actions": -1, "terminals": 1.0}
            rows.append(row | final | ({"valids": 0.0} if form == "compact" else {}))
    return stacked(rows), stacked(steps)


@pytest.mark.parametrize("form", ["regular", "compact"])
@pytest.mark.parametrize("goals", [(), (1, 2, 13, 20, 55)])
def test_ogbench_with_a_single_task(form, goals):
    data, expected = ogbench(form, goals)
    with pytest.raises(ValueError, match='layout="ogbench"'):
        jreplay.from_arrays(data)
    assert_holds(jreplay.from_arrays(data, layout="ogbench"), expected)


@pytest.mark.parametrize("form", ["file", "regular", "compact"])
def test_ogbench_without_rewards(form):
    data, expected = ogbench(form, None)
    with pytest.raises(ValueError, match=r'no column named rewards.* layout="ogbench"'):
        jreplay.from_arrays(data)
    data["qpos"] = data["observations"]
    assert_holds(jreplay.from_arrays(data, layout="ogbench"), expected)
    with pytest.raises(ValueError, match="named reward but none named rewards"):
        jreplay.from_arrays(data | {"reward": data["terminals"]}, layout="ogbench")


def test_d4rl_leaves_out_the_row_of_a_timeout_without_a_warning():
    data = columns(without="next_observations")
    buffer = jreplay.from_arrays(data, layout="d4rl")
    assert_holds(buffer, without_final_observations(episodes()))


def sb3(size, steps):
    """The attributes of a `ReplayBuffer` of two environments, and the steps that it still holds."""
    rows = [row for episode in episodes() for row in episode]
    played = [rows[:steps], rows[10 : 10 + steps]]
    ring = {name: np.zeros((size, 2), np.float32) for name in ("rewards", "dones", "timeouts")}
    ring |= {name: np.zeros((size, 2, 2), "f4") for name in ("observations", "next_observations")}
    ring["actions"] = np.zeros((size, 2, 1), np.int64)
    for environment, run in enumerate(played):
        for time, row in enumerate(run):
            for name, array in ring.items():
                done = row["terminals"] or row["timeouts"]
                array[time % size, environment] = row.get(name, done)
        run[-1]["timeouts"] = not run[-1]["terminals"]
    others = {"pos": steps % size, "full": steps >= size, "n_envs": 2, "device": object()}
    others["optimize_memory_usage"] = False
    return ring | others, stacked([row for run in played for row in run[-size:]])


@pytest.mark.parametrize("size", [7, 10, 16], ids=["wrapped", "just full", "not full"])
def test_a_replay_buffer_of_sb3(size):
    attributes, expected = sb3(size, steps=10)
    with pytest.raises(ValueError, match='layout="sb3"'):
        jreplay.from_arrays(attributes)
    assert_holds(jreplay.from_arrays(attributes, layout="sb3"), expected)


def test_sb3_as_rows_in_a_file(tmp_path):
    expected = closed()
    data = expected | {"dones": expected["terminals"] | expected["timeouts"]}
    del data["terminals"]
    np.savez(tmp_path / "data.npz", **data, notes=np.array([None]))
    assert_holds(jreplay.from_arrays(tmp_path / "data.npz", layout="sb3"), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pos": None}, r"pass vars\(replay\)"),  # Unwritten rows could not be told from others.
        ({"pos": 16}, "pos must be a whole number from 0 to 15"),
        ({"rewards": np.zeros(32)}, r"every column must be \[time, environments"),
        ({"next_observations": None}, "no column named next_observations"),
        ({"next_observations": None, "optimize_memory_usage": True}, "optimize_memory_usage=False"),
    ],
)
def test_bad_replay_buffers_are_named(changes, message):
    data = {name: x for name, x in (sb3(16, 10)[0] | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        jreplay.from_arrays(data, layout="sb3")


def test_layout_is_that_of_the_dataset():
    with pytest.raises(ValueError, match="layout must be one of 'd4rl', 'sb3', 'ogbench'"):
        jreplay.from_arrays(columns(), layout="gpu")


def test_d3rlpy_columns():
    data = columns(without="next_observations")
    data["episode_terminals"] = (data.pop("timeouts") | data["terminals"]).astype(np.float32)
    with loses_rows():
        buffer = jreplay.from_arrays(data | {"discrete_action": True, "version": "1.0"})
    assert_holds(buffer, without_final_observations(episodes()))


@pytest.mark.parametrize("is_tuple", [False, True])
def test_d3rlpy_file_of_episodes(tmp_path, is_tuple):
    h5py, played = pytest.importorskip("h5py"), episodes() * 2  # Episode 10 comes after 9.
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["columns"] = ["observations", "actions", "rewards", "terminated"]
        file["num_episodes"], file["version"] = len(played), "2.1"
        for i, episode in enumerate(map(stacked, played)):
            obs = episode["observations"]
            for suffix, part in ({"_0": obs, "_1": -obs} if is_tuple else {"": obs}).items():
                file[f"observations_{i}{suffix}"] = part
            for name in ("actions", "rewards"):
                file[f"{name}_{i}"] = episode[name][:, None]
            file[f"terminated_{i}"] = episode["terminals"][-1]
    expected = without_final_observations(played)
    for name in ("observations", "next_observations") * is_tuple:
        expected[name] = {"0": expected[name], "1": -expected[name]}
    with loses_rows():
        assert_holds(jreplay.from_arrays(tmp_path / "data.h5"), expected)
    with h5py.File(tmp_path / "data.h5", "a") as file:
        del file["rewards_3"]
        with pytest.raises(ValueError, match="12 episodes, but no rewards_3"):
            jreplay.from_arrays(file)


def demonstrations():
    """The task of the first is solved two steps before its recording stops."""
    played = episodes()
    played[0][2]["terminals"] = played[0][3]["terminals"] = True
    for episode in played:
        episode[-1]["timeouts"] = not episode[-1]["terminals"]
    return played


def robomimic(played, has_next=True):
    data = {}
    for number, episode in zip([0, 1, 2, 9, 10, 100], map(stacked, played), strict=True):
        demo = {"obs/object": episode["observations"], "dones": episode["terminals"].astype(int)}
        demo |= {name: episode[name] for name in ("actions", "rewards")}
        demo |= {"next_obs/object": episode["next_observations"]} if has_next else {}
        demo["states"] = np.zeros((len(episode["actions"]), number))
        data |= {f"data/demo_{number}/{name}": x for name, x in demo.items()}
    return data


def in_groups(data):
    return data | {name: {"object": data[name]} for name in ("observations", "next_observations")}


def test_robomimic(tmp_path):
    h5py, played = pytest.importorskip("h5py"), demonstrations()
    with h5py.File(tmp_path / "low_dim.hdf5", "w") as file:
        file.update(robomimic(played) | {"mask/valid": np.array([b"demo_10", b"demo_1"])})
    expected = in_groups(stacked([row for episode in played for row in episode]))
    assert_holds(jreplay.from_arrays(tmp_path / "low_dim.hdf5"), expected)
    with h5py.File(tmp_path / "low_dim.hdf5") as file:
        chosen = {name: file["data"][name] for name in file["mask/valid"].asstr()}
        assert_holds(jreplay.from_arrays(chosen), in_groups(stacked(played[1] + played[4])))


def test_robomimic_with_an_npz_for_each_demonstration(tmp_path):
    played, demos = demonstrations(), {}
    for path, column in robomimic(played).items():
        _, demo, name = path.split("/", 2)
        demos.setdefault(demo, {})[name] = column
    with contextlib.ExitStack() as files:
        for demo, arrays in demos.items():
            np.savez(tmp_path / demo, **arrays, notes=np.array([None]))
            demos[demo] = files.enter_context(np.load(tmp_path / f"{demo}.npz"))
        buffer = jreplay.from_arrays(demos)
    assert_holds(buffer, in_groups(stacked([row for episode in played for row in episode])))


def test_robomimic_without_next_observations():
    with loses_rows():
        buffer = jreplay.from_arrays(robomimic(demonstrations(), has_next=False))
    assert_holds(buffer, in_groups(without_final_observations(demonstrations())))


def test_robomimic_dones_at_every_end_need_a_sign_of_success_or_a_layout():
    played = episodes()
    for episode in played:
        for row in episode:
            row["terminals"] = row is episode[-1]
            row["rewards"] = float(row["terminals"])

    def check(**options):
        buffer = jreplay.from_arrays(robomimic(played, has_next=False), **options)
        assert_holds(buffer, in_groups(without_final_observations(played)))

    check()
    played[1][-1]["rewards"] = 0.0
    with pytest.raises(ValueError, match=r'1 of 6 show no sign .* layout="d4rl"'):
        check()
    check(layout="d4rl")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"demo_0/obs/object": None}, "demo_0 has no obs. Extract them"),
        ({"demo_9/dones": None}, "demo_9/dones is missing"),
        ({"demo_1/rewards": np.zeros(3)}, "demo_1/rewards has 3 rows, but its obs/object has 4"),
        ({"demo_1/obs/object": np.zeros((4, 3))}, r"demo_1/obs/object has rows of shape \(3,\)"),
        ({"demo_2/dones": np.array([2])}, "dones .* 0 to 1, got 2"),
        ({"take_two/actions": np.zeros(1)}, "take_two is among robomimic's demonstrations"),
    ],
)
def test_bad_demonstrations_are_named(changes, message):
    data = robomimic(episodes()) | {f"data/{name}": x for name, x in changes.items()}
    with pytest.raises(ValueError, match=message):
        jreplay.from_arrays({name: x for name, x in data.items() if x is not None})


@pytest.fixture
def pa():
    return pytest.importorskip("pyarrow")


@pytest.mark.parametrize("kind", ["list", "large list", "fixed list", "tensor"])
def test_arrow_lists(pa, kind):
    def column(x):
        if x.ndim == 1:
            return pa.array(x)
        if kind == "tensor":
            return pa.FixedShapeTensorArray.from_numpy_ndarray(x)
        make = pa.large_list if kind == "large list" else pa.list_
        return pa.array(x.tolist(), make(pa.float32(), *[2] * (kind == "fixed list")))

    # A slice starts inside its buffers, and a joined table has several chunks.
    table = pa.table({name: column(np.concatenate([x[-2:], x])) for name, x in columns().items()})
    table = pa.concat_tables([table.slice(2, 7), table.slice(9, 0), table.slice(9)])
    assert_holds(jreplay.from_arrays(table), closed())
    assert_holds(jreplay.from_arrays({name: table[name] for name in table.column_names}), closed())


def test_arrow_structs_of_nested_lists(pa):
    expected = closed() | {"extras": {"grid": np.arange(120).reshape(20, 2, 3)}}
    data = {name: x.tolist() for name, x in columns().items()}
    data["extras"] = [{"grid": grid.tolist()} for grid in expected["extras"]["grid"]]
    assert_holds(jreplay.from_arrays(pa.table(data | {"note": ["text"] * 20})), expected)


def test_arrays_of_arrays_as_pandas_makes_them():
    rows = np.empty(20, object)
    rows[:] = list(columns()["observations"])
    assert_holds(jreplay.from_arrays(columns() | {"observations": rows}), closed())


@pytest.mark.parametrize(
    ("last", "message"),
    [(None, "has nulls"), ([0.0, None], "has nulls"), ([0.0], "has lists of 1 and of 2 values")],
)
def test_bad_arrow_lists_are_named(pa, last, message):
    data = jax.tree.map(np.ndarray.tolist, columns())
    data["observations"][-1] = last
    with pytest.raises(ValueError, match=f"observations {message}"):
        jreplay.from_arrays(pa.table(data))
