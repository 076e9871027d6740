"""`from_arrays` and `from_minari`, against episodes that the tests keep as lists."""

import dataclasses
import gc
import warnings

import jax
import numpy as np
import pytest

import jreplay
from jreplay._datasets import loader
from jreplay._datasets.columns import as_column
from tests.helpers.datasets import ENDINGS, assert_holds, closed, columns, episodes, stacked
from tests.helpers.devices import over


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_STEPS", 3)


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


def test_every_step_is_held_and_drawable_in_just_enough_room(capsys):
    buffer = jreplay.from_arrays(columns())
    assert_holds(buffer, closed())
    assert jreplay.size(buffer) == 20
    assert jreplay.space(buffer) == 0
    assert "100%" in capsys.readouterr().err


def test_windows_stop_at_every_kind_of_end(small_chunks):
    view, sampler = jreplay.Transitions(n=3, gamma=0.5, stack=2), jreplay.Uniform(replace=False)
    buffer = jreplay.from_arrays(columns(), view=view, sampler=sampler)
    data = jax.device_get(jreplay.sample(buffer, jax.random.key(0), 20).data)
    assert sorted(data.action) == sorted(columns()["actions"])
    for i, action in enumerate(data.action):
        window = episodes()[action // 10][action % 10 :][:3]
        assert data.reward[i] == sum(row["rewards"] * 0.5**k for k, row in enumerate(window))
        assert data.discount[i] == (0 if window[-1]["terminals"] else 0.5 ** len(window))
        assert data.next_obs[i, -1].tolist() == window[-1]["next_observations"].tolist()


@pytest.mark.parametrize("view", [jreplay.Transitions(), jreplay.Items()])
def test_a_missing_final_observation_is_never_borrowed(view, small_chunks):
    expected = []
    for episode in episodes():
        if episode[-1]["terminals"]:
            episode[-1]["next_observations"] = np.zeros(2, np.float32)
        elif episode := episode[:-1]:
            episode[-1]["timeouts"] = True
        expected += episode
    with pytest.warns(UserWarning, match="3 of 20 rows end an episode") as caught:
        buffer = jreplay.from_arrays(columns(without="next_observations"), view=view)
    assert caught[0].filename == __file__
    assert_holds(buffer, stacked(expected))
    assert jreplay.size(buffer) == 17


@pytest.mark.parametrize("streams", [(), 9])
def test_breaks_become_truncations_in_just_enough_room(streams, small_chunks):
    expected = closed()
    expected["timeouts"] &= ~expected["terminals"]
    buffer = jreplay.from_arrays(columns(without="timeouts"), streams=streams)
    assert_holds(buffer, expected)
    assert (jreplay.size(buffer), jreplay.space(buffer).min()) == (20, 0)
    # Among 9 streams, each episode has its own, so no step comes after a break.
    assert jreplay.stats(buffer).misfits == (0 if streams else 2)


@pytest.mark.parametrize("view", [jreplay.Transitions(n=2, stack=2), jreplay.Hindsight(3)])
def test_breaks_load_like_timeouts(view):
    flagged = jreplay.from_arrays(columns(), view=view, streams=2)
    unflagged = jreplay.from_arrays(columns(without="timeouts"), view=view, streams=2)
    assert (jreplay.size(unflagged), unflagged.capacity) == (20, flagged.capacity)
    batches = (jreplay.sample(x, jax.random.key(0), 200).data for x in (flagged, unflagged))
    jax.tree.map(np.testing.assert_array_equal, *batches)


def test_breaks_take_no_room_if_the_view_does_not_check_joins():
    view = jreplay.Transitions(check_joins=False)
    buffer = jreplay.from_arrays(columns(without="timeouts"), view=view)
    assert (jreplay.size(buffer), buffer.capacity) == (20, 24)


def test_shuffled_rows_keep_their_own_next_observation():
    data = {name: column[::-1] for name, column in columns().items()}
    assert_holds(jreplay.from_arrays(data, view=jreplay.Items()), data)
    expected = data | {"timeouts": data["timeouts"] | ~data["terminals"]}
    assert_holds(jreplay.from_arrays(data), expected)


def test_rounding_is_no_break():
    data = closed()
    data["next_observations"] = np.nextafter(data["next_observations"], np.float32(9))
    buffer = jreplay.from_arrays(data)
    assert buffer.capacity == 26
    assert jreplay.contents(buffer).truncated.tolist() == data["timeouts"].tolist()


def test_nan_and_another_precision_are_no_jump():
    data = closed()
    for name in ("observations", "next_observations"):
        data[name] = data[name].astype(float) * [np.nan, 0.1]
    single = {name: data[name].astype(np.float32) for name in ("observations", "next_observations")}
    with pytest.warns(UserWarning, match="not finite"):
        buffer = jreplay.from_arrays(data | {"observations": single["observations"]})
    assert_holds(buffer, data | single)


@pytest.mark.parametrize(
    "change",
    [
        lambda name, x: x.reshape(20, -1),
        lambda name, x: x.astype(float) if x.dtype == bool else x,
        lambda name, x: x.astype(np.uint8)[:, None] if x.dtype == bool else x,
        lambda name, x: x.tolist(),
        lambda name, x: tuple(x) if x.ndim == 1 else list(x),
        lambda name, x: jax.device_put(x),
        lambda name, x: x.astype(x.dtype.newbyteorder(">")),
        lambda name, x: np.asfortranarray(x),
    ],
    ids=["N,1", "floats", "bytes", "lists", "tuples", "jax", "big-endian", "fortran"],
)
def test_other_spellings_of_the_columns(change):
    buffer = jreplay.from_arrays({name: change(name, x) for name, x in columns().items()})
    assert_holds(buffer, closed())
    steps = jreplay.contents(buffer)
    assert steps.action.shape == steps.reward.shape == (20,)


def test_float_actions_keep_their_axis_and_rewards_are_floats():
    data = columns() | {"actions": np.ones((20, 1)), "rewards": np.arange(20)}
    steps = jreplay.contents(jreplay.from_arrays(data))
    assert (steps.action.shape, steps.reward.dtype) == ((20, 1), np.float32)


def nested():
    data = closed()
    for name in ("observations", "next_observations"):
        data[name] = {"episode": data[name][:, 0], "more": {"t": data[name][:, 1:].astype("u1")}}
    return data | {"extras": {"row": np.arange(20)}}


def flattened(data):
    leaves = jax.tree.leaves_with_path(data | {"metadata": {"version": np.array("one")}})
    return {"/".join(key.key for key in path): leaf for path, leaf in leaves}


def test_dict_observations():
    assert_holds(jreplay.from_arrays(nested()), nested())


def test_a_slash_makes_a_group_only_at_the_top():
    data = closed() | {"extras": {"walker/joints": np.arange(20)}}
    assert_holds(jreplay.from_arrays(data), data)


def test_npz(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez_compressed(tmp_path / "data.npz", **flattened(nested()))
    assert_holds(jreplay.from_arrays("~/data.npz"), nested())
    with np.load(tmp_path / "data.npz") as file:
        assert_holds(jreplay.from_arrays(file), nested())


def test_hdf5(tmp_path, h5py):
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        for name, column in flattened(nested()).items():
            file[name] = file[f"train/{name}"] = column if column.ndim else "one"
    assert_holds(jreplay.from_arrays(str(tmp_path / "data.hdf5")), nested())
    with h5py.File(tmp_path / "data.hdf5") as file:
        assert_holds(jreplay.from_arrays(file["train"]), nested())


def test_columns_are_read_a_chunk_at_a_time(small_chunks):
    lengths = []

    class Watched:
        shape, dtype = (20, 2), np.dtype(np.float32)

        def __len__(self):
            return 20

        def __getitem__(self, rows):
            lengths.append(rows.stop - rows.start)
            return columns()["observations"][rows]

    assert_holds(jreplay.from_arrays(columns() | {"observations": Watched()}), closed())
    assert max(lengths) == 3


def test_many_streams_share_one_read(monkeypatch):
    reads, actions = [], as_column("actions", columns()["actions"])
    counted = dataclasses.replace(actions, take=lambda x: reads.append(x) or actions.take(x))
    monkeypatch.setattr(loader, "_CHUNK_STEPS", 3)
    assert_holds(jreplay.from_arrays(columns() | {"actions": counted}, streams=9), closed())
    assert len(reads) == 1


def test_a_file_is_not_read_through_wide_gaps():
    slices, values = [], np.arange(2**16, dtype=np.int32)

    class Watched:
        shape, dtype = values.shape, values.dtype

        def __getitem__(self, rows):
            slices.append((rows.start, rows.stop))
            return values[rows]

    rows = [3, 3, 9, 60_000, 60_001]
    assert as_column("x", Watched()).take(np.array(rows)).tolist() == rows
    assert slices == [(3, 10), (60_000, 60_002)]


@pytest.mark.parametrize("streams", [2, (2, 3), 9])
def test_streams_get_whole_episodes(streams, small_chunks):
    buffer = jreplay.from_arrays(columns(), streams=streams)
    assert_holds(buffer, closed())
    assert jreplay.size(buffer) == 20
    assert jreplay.space(buffer).min() == 0


def test_items_are_divided_evenly():
    buffer = jreplay.from_arrays(columns(), streams=3, view=jreplay.Items())
    assert_holds(buffer, columns())
    assert sorted(jreplay.space(buffer).tolist()) == [0, 0, 1]


def test_sharding_gives_every_device_episodes():
    buffer = jreplay.from_arrays(columns(), sharding=over(4))
    assert_holds(buffer, closed())
    batch = jreplay.sample(buffer, jax.random.key(0), 8)
    assert np.asarray(batch.valid).all()
    assert len(batch.valid.sharding.device_set) == 4
    with pytest.raises(ValueError, match="leaves 3 of 4 shards with nothing to draw"):
        jreplay.from_arrays(stacked(episodes()[0]), sharding=over(4))


def test_a_view_longer_than_the_data_still_fits():
    buffer = jreplay.from_arrays(columns(), view=jreplay.Sequences(50, stride=50))
    assert jreplay.size(buffer) == len(ENDINGS)


def test_online_steps_do_not_join_the_last_episode():
    buffer = jreplay.from_arrays(columns(), capacity=1e2)
    last = jax.tree.map(lambda leaf: leaf[-1], jreplay.contents(buffer))
    data = {name: np.concatenate([x, x[-1:]]) for name, x in closed().items()}
    data["observations"][-1] = last.next_obs  # So only the flag keeps the two apart.
    assert_holds(jreplay.add(buffer, last.replace(obs=last.next_obs)), data)


def test_only_a_reservoir_may_drop_steps():
    with pytest.raises(ValueError, match=r"capacity=25 would drop part of the data.*needs 26"):
        jreplay.from_arrays(columns(), capacity=25)
    items = {"view": jreplay.Items(), "capacity": 5}
    with pytest.raises(ValueError, match="needs 20"):
        jreplay.from_arrays(columns(), when_full=jreplay.Reject(), **items)
    buffer = jreplay.from_arrays(columns(), when_full=jreplay.Reservoir(jax.random.key(0)), **items)
    assert len(set(jreplay.contents(buffer).action) & set(columns()["actions"])) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "no column named rewards"),
        ({"terminals": None, "dones": np.zeros(20)}, "no column named terminals.*'dones'"),
        ({"timeouts": None, "next_observations": None}, "timeouts or next_observations"),
        ({"timeouts": None, "truncations": np.zeros(20)}, "truncations but none named timeouts"),
        ({"next_observations": None, "next_obs": np.zeros(20)}, "none named next_observations"),
        ({"next_observations": None, "next.obs": np.zeros(20)}, "named next.obs but none"),
        ({"rewards": np.array(["1,5"] * 20, object)}, "rewards .* got text such as '1,5'"),
        ({"actions": np.zeros(19)}, "actions has 19 rows, but observations has 20"),
        ({"extras": {"a": np.zeros(20), "b": np.zeros(21)}}, "extras/b has 21 rows"),
        ({"actions": [[0]] * 19 + [[0, 1]]}, "actions must be an array"),
        ({"actions": np.array(["left"] * 20)}, "actions must be an array or a number"),
        ({"actions": [{"a": 0}] * 20}, "actions must be an array or a number"),
        ({"actions": np.full(20, 2**40)}, "actions is stored as int32.*jax_enable_x64"),
        ({"extras": (np.zeros(20),) * 20}, "extras is a tuple of arrays.* as a dict"),
        ({"extras": {"a": ([0] * 20, [1] * 20)}}, "extras/a is a tuple of arrays"),
        ({"rewards": 1.0}, "rewards must have one row per step"),
        ({"rewards": {}}, "rewards holds no arrays"),
        ({"terminals": np.zeros((20, 2))}, r"terminals must have shape \[N\] or \[N, 1\]"),
        ({"terminals": np.full(20, 0.99)}, "terminals .* 0 to 1, got 0.99"),
        ({"timeouts": np.full(20, np.nan)}, "timeouts .* 0 to 1, got nan"),
        ({"next_observations": np.zeros((20, 3))}, r"next_observations .* \(2,\), got \(3,\)"),
        ({"next_observations": None, "terminals": [0] * 20, "timeouts": [1] * 20}, "No row"),
    ],
)
def test_bad_columns_are_named(changes, message):
    data = {name: x for name, x in (columns() | changes).items() if x is not None}
    with pytest.raises((TypeError, ValueError), match=message):
        jreplay.from_arrays(data)


def test_other_refusals():
    with pytest.raises(ValueError, match="no rows"):
        jreplay.from_arrays({name: x[:0] for name, x in columns().items()})
    with pytest.raises(TypeError, match=r"columns must be a dict .* got a list"):
        jreplay.from_arrays(episodes())
    with pytest.raises(ValueError, match="Hindsight draws final observations"):
        jreplay.from_arrays(columns(without="next_observations"), view=jreplay.Hindsight(3))
    with pytest.raises(TypeError, match="capcity"):
        jreplay.from_arrays(columns(), capcity=100)
    with pytest.raises(TypeError, match=r"minari\.load_dataset"):
        jreplay.from_minari("cartpole/random-v0")


def test_bad_files(tmp_path, h5py):
    path = tmp_path / "data.npz"
    with pytest.raises(FileNotFoundError):
        jreplay.from_arrays(path)
    np.savez(path, **columns() | {"observations": {"x": np.zeros(20)}})
    with pytest.raises(ValueError, match="observations cannot be read as an array"):
        jreplay.from_arrays(path)
    np.savez_compressed(path, **columns())
    whole = path.read_bytes()
    for at, message in [
        (whole.index(b"observations.npy") + 36, "observations cannot be read.*decompressing"),
        (whole.index(b"PK\x01\x02"), r"not a whole \.npz file"),  # The table of contents.
    ]:
        path.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        with pytest.raises(ValueError, match=message):
            jreplay.from_arrays(path)
    path.write_bytes(whole[:300])
    with pytest.raises(ValueError, match=r"not a whole \.npz file"):
        jreplay.from_arrays(path)
    path.write_text("observations,actions\n0,1\n")
    with pytest.raises(ValueError, match=r"neither an \.npz nor an HDF5 file"):
        jreplay.from_arrays(path)


@pytest.fixture
def minari(tmp_path, monkeypatch, h5py):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return pytest.importorskip("minari")


def record(minari, name, steps, **options):
    """Returns a dataset of random play, and the steps as the environment gave them."""
    gymnasium, rows = pytest.importorskip("gymnasium"), []
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and a link.
        env = minari.DataCollector(gymnasium.make(name, **options))
        env.action_space.seed(0)
        obs, _ = env.reset(seed=0)
        for t in range(steps):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            cut = truncated or (t == steps - 1 and not terminated)
            rows.append((obs, action, reward, next_obs, terminated, cut))
            obs = env.reset(seed=t + 1)[0] if terminated or truncated else next_obs
        dataset = env.create_dataset("test/random-v0")
        env.close()
        del env
        gc.collect()  # The collector leaves its temporary folders to their finalizers.
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dataset, dict(zip(names, jax.tree.map(lambda *x: np.array(x), *rows), strict=True))


def test_minari_equals_the_environment_step_by_step(minari, monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_STEPS", 32)
    dataset, played = record(minari, "CartPole-v1", 200, max_episode_steps=18)
    assert played["terminals"].sum() > 2 < (played["timeouts"] & ~played["terminals"]).sum()
    buffer = jreplay.from_minari(dataset, view=jreplay.Transitions(n=3))
    assert_holds(buffer, played)
    assert (jreplay.size(buffer), jreplay.space(buffer)) == (200, 0)
    assert_holds(jreplay.from_minari(dataset, streams=3), played)
    assert_holds(jreplay.from_minari(dataset, streams=3, view=jreplay.Items()), played)

    ends = played["terminals"] | played["timeouts"]
    odd = (np.cumsum(ends) - ends) % 2 == 1
    buffer = jreplay.from_minari(dataset.filter_episodes(lambda episode: episode.id % 2 == 1))
    assert_holds(buffer, {name: x[odd] for name, x in played.items()})
    with pytest.raises(ValueError, match="no episodes"):
        jreplay.from_minari(dataset.filter_episodes(lambda episode: False))


def test_minari_with_tuple_observations(minari):
    dataset, played = record(minari, "Blackjack-v1", 30)
    assert_holds(jreplay.from_minari(dataset), played)


def written(minari, space, *episodes):
    spaces = pytest.importorskip("gymnasium").spaces
    with warnings.catch_warnings(action="ignore"):
        return minari.create_dataset_from_buffers(
            "test/written-v0",
            [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes],
            observation_space=spaces.Dict(x=space(spaces)),
            action_space=spaces.Discrete(2),
        )


def episode(obs, rewards=(0, 0), terminations=(False, False)):
    return {
        "observations": {"x": obs},
        "actions": [0, 1],
        "rewards": list(rewards),
        "terminations": list(terminations),
        "truncations": [False, False],
    }


def test_minari_with_flags_missing_or_inside_an_episode(minari):
    first, second = episode([1, 2, 3]), episode([4, 5, 6], (0.5, 1.5), (True, True))
    buffer = jreplay.from_minari(written(minari, lambda s: s.Discrete(9), first, second))
    steps = dataclasses.asdict(jax.tree.map(np.ndarray.tolist, jreplay.contents(buffer)))
    assert (steps["obs"], steps["next_obs"]) == ({"x": [1, 2, 4, 5]}, {"x": [2, 3, 5, 6]})
    assert steps["reward"] == [0, 0, 0.5, 1.5]
    assert steps["truncated"] == [False, True, False, False]


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (lambda s: s.Text(1), ["a", "b", "c"], r"observations\['x'\] must be an array"),
        (lambda s: s.Discrete(9), [1, 2], "Episode 0 has 2 steps, so it needs 3 observations"),
    ],
)
def test_bad_minari_episodes_are_named(minari, space, obs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jreplay.from_minari(written(minari, space, episode(obs)))


def test_minari_leaves_out_text(minari):
    def space(s):
        return s.Dict(
            cell=s.Discrete(9), mission=s.Text(9), pair=s.Tuple([s.Text(1), s.Discrete(9)])
        )

    obs = {"cell": [1, 2, 3], "mission": ["go"] * 3, "pair": (["a"] * 3, [4, 5, 6])}
    dataset = written(minari, space, episode(obs))
    steps = jreplay.contents(jreplay.from_minari(dataset, exclude=["x/mission", "x/pair/0"]))
    assert jax.tree.map(np.ndarray.tolist, steps.next_obs) == {
        "x": {"cell": [2, 3], "pair": ([5, 6],)}
    }
    for exclude, message in [
        ((), "got text. Leave it out with exclude='x/mission'"),
        ("x/mission", "exclude='x/pair/0'"),
        ("mission", "exclude names 'mission', but .*'x/mission'"),
        ("x", "leaves nothing of the observations"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jreplay.from_minari(dataset, exclude=exclude)


def test_minari_refuses_a_reward_that_is_not_finite(minari):
    episodes = episode([1, 2, 3]), episode([4, 5, 6], (0.5, np.inf), (True, True))
    with pytest.raises(ValueError, match="rewards has inf in episode 1"):
        jreplay.from_minari(written(minari, lambda s: s.Discrete(9), *episodes))


def test_minari_warns_of_an_observation_that_is_not_finite(minari):
    dataset = written(minari, lambda s: s.Box(-np.inf, np.inf, ()), episode([1, 2, np.inf]))
    with pytest.warns(UserWarning, match=r"observations\['x'\] has inf in episode 0") as caught:
        assert jreplay.contents(jreplay.from_minari(dataset)).next_obs["x"].tolist() == [2, np.inf]
    assert caught[0].filename == __file__
