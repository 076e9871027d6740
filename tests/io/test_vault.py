"""`from_vault`, on vaults that flashbax writes."""

import json
import shutil
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import jreplay
from jreplay._datasets import loader
from tests.helpers.datasets import assert_holds, closed, columns
from tests.helpers.devices import over

fbx, chex = pytest.importorskip("flashbax"), pytest.importorskip("chex")
Vault = pytest.importorskip("flashbax.vault").Vault
State = fbx.buffers.trajectory_buffer.TrajectoryBufferState


def write(folder, tree):
    """Writes leaves `[rows, time, ...]`, and returns the path of the vault."""
    tree = jax.tree.map(jax.device_put, tree)
    vault = Vault("test.vlt", tree, rel_dir=str(folder), vault_uid="Good")
    length = jax.tree.leaves(tree)[0].shape[1]
    vault.write(State(experience=tree, current_index=length, is_full=False))
    return folder / "test.vlt/Good"


def in_rows(tree, rows=1):
    return jax.tree.map(lambda x: x.reshape(rows, -1, *x.shape[1:]), tree)


class Seen(NamedTuple):
    pixels: Any
    speed: Any


@chex.dataclass
class Item:
    seen: Seen
    time: Any


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Two rows of 12 items, written from a ring of 8 that wraps around."""
    time = np.arange(24, dtype=np.int32).reshape(2, 12)
    pixels, speed = time[..., None].astype(np.uint8).repeat(3, -1), time.astype(jax.numpy.bfloat16)
    items = Item(seen=Seen(pixels, speed), time=time)
    ring = fbx.make_trajectory_buffer(2, 1, 1, 1, 1, max_length_time_axis=8)
    state = ring.init(jax.tree.map(lambda x: x[0, 0], items))
    folder, add = tmp_path_factory.mktemp("a vault"), jax.jit(ring.add)
    vault = Vault("test.vlt", state.experience, rel_dir=str(folder), vault_uid="Good")
    for times in np.arange(12).reshape(4, 3):
        state = add(state, jax.tree.map(lambda x, times=times: x[:, times], items))
        vault.write(state)
    return folder / "test.vlt/Good", {"seen": {"pixels": pixels, "speed": speed}, "time": time}


@pytest.mark.parametrize("streams", [{}, {"streams": ()}])
def test_items_are_those_that_were_written(recorded, streams, monkeypatch):
    monkeypatch.setattr(loader, "_CHUNK_STEPS", 5)
    path, items = recorded
    buffer = jreplay.from_vault(str(path), **streams)
    assert buffer.streams == streams.get("streams", (2,))
    stored = in_rows(jreplay.contents(buffer), 2)
    chex.assert_trees_all_equal(stored, items)
    chex.assert_trees_all_equal_dtypes(stored, items)


def test_windows_stay_within_a_row(recorded):
    view = jreplay.Windows(4)
    buffer = jreplay.from_vault(recorded[0], view=view)
    time = np.asarray(jreplay.sample(buffer, jax.random.key(0), 512).data["time"])
    starts = [*range(9), *range(12, 21)]
    assert np.unique(time, axis=0).tolist() == [list(range(t, t + 4)) for t in starts]
    with pytest.raises(ValueError, match="would join the vault's 2 rows"):
        jreplay.from_vault(recorded[0], view=view, streams=3)


def test_every_shard_gets_items(recorded):
    buffer = jreplay.from_vault(recorded[0], sharding=over(4))
    assert buffer.streams == (4,)
    assert jreplay.contents(buffer)["time"].tolist() == list(range(24))


def test_the_reader_leaves_the_vault_as_it_was(recorded):
    def files():
        return {x: x.read_bytes() for x in recorded[0].rglob("*") if x.is_file()}

    before = files()
    jreplay.from_vault(recorded[0])
    assert files() == before


def test_a_vault_of_steps(tmp_path):
    data = closed() | {"extras": {"row": np.arange(20)}}
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    fields = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    steps = dict(zip(fields, map(data.get, names), strict=True), extras=data["extras"])
    assert_holds(jreplay.from_vault(write(tmp_path, in_rows(steps))), data)


def test_an_episode_does_not_run_from_one_row_into_the_next(tmp_path):
    path, expected = write(tmp_path, in_rows(columns(), 5)), closed()
    expected["timeouts"][3::4] |= ~expected["terminals"][3::4]
    buffer = jreplay.from_vault(path)
    assert_holds(buffer, expected)
    assert buffer.streams == (5,)
    assert_holds(jreplay.from_vault(path, streams=()), expected)


def team(terminals, truncations):
    """The fields of OG-MARL, for two agents. Each string has one agent's flags."""
    time = np.arange(len(terminals[0]), dtype=np.float32)
    by_agent = time[:, None] + np.float32([0, 100])
    return {
        "observations": by_agent[..., None],
        "actions": by_agent.astype(np.int32),
        "rewards": -by_agent,
        "terminals": np.float32([list(flags) for flags in terminals]).T,
        "truncations": np.float32([list(flags) for flags in truncations]).T,
        "infos": {"state": time, "legals": np.ones((len(time), 2, 3), bool)},
    }


def test_agents_end_their_episode_together(tmp_path):
    # All die, one after the other; then one dies and the other runs out of time; then all die.
    data = team(["01100110", "00100000"], ["00000000", "00000010"])
    data["terminals"][-1] = 1
    with pytest.warns(UserWarning, match="1 of 8 rows end an episode"):
        steps = jreplay.contents(jreplay.from_vault(write(tmp_path, in_rows(data))))
    rows = [0, 1, 2, 3, 4, 5, 7]
    assert steps.terminated.tolist() == [0, 0, 1, 0, 0, 0, 1]
    assert steps.truncated.tolist() == [0, 0, 0, 0, 0, 1, 0]
    assert steps.next_obs[:, 1, 0].tolist() == [101, 102, 0, 104, 105, 106, 0]
    kept = jax.tree.map(lambda x: x[rows], data)
    chex.assert_trees_all_equal(
        [steps.obs, steps.action, steps.reward, steps.extras],
        [kept.pop("observations"), kept.pop("actions"), kept.pop("rewards"), kept],
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (team(["0100", "0001"], ["0000"] * 2), "in row 0 at time 1 and starts another"),
        (team(["0001"] * 2, ["0000"] * 3), "different numbers of agents"),
        (
            team(["0001"] * 2, ["0000"] * 2) | {"done": np.array([0, 1, 0, 1])},
            r"done bears on where episodes end.*view=Items\(\)",
        ),
    ],
)
def test_flags_that_make_no_steps_are_refused(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        jreplay.from_vault(write(tmp_path, in_rows(data)))


def test_timeouts_that_are_all_terminal_need_a_layout(tmp_path):
    data = closed()
    path = write(tmp_path, in_rows(data | {"terminals": data["terminals"] | data["timeouts"]}))
    with pytest.raises(ValueError, match='layout="sb3"'):
        jreplay.from_vault(path)
    data["terminals"] &= ~data["timeouts"]
    assert_holds(jreplay.from_vault(path, layout="sb3"), data)
    with pytest.raises(ValueError, match="Items keeps the vault's fields as they are"):
        jreplay.from_vault(path, layout="sb3", view=jreplay.Items())


def test_the_dones_of_sb3(tmp_path):
    data = closed()
    data["dones"] = data.pop("terminals") | data["timeouts"]
    assert_holds(jreplay.from_vault(write(tmp_path, in_rows(data)), layout="sb3"), closed())


def test_masks_that_disagree_need_a_layout(tmp_path):
    masks = {"masks": np.ones(20, np.float32)}
    path = write(tmp_path, in_rows(closed() | masks))
    with pytest.raises(ValueError, match=r'masks bears on .* layout="d4rl"'):
        jreplay.from_vault(path)
    assert_holds(jreplay.from_vault(path, layout="d4rl"), closed() | {"extras": masks})


def test_steps_with_both_flags_need_no_layout(tmp_path):
    data = closed()
    data["timeouts"] |= data["terminals"]
    steps = jreplay.contents(jreplay.from_arrays(data, layout="d4rl"))
    names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
    path = write(tmp_path, in_rows({name: getattr(steps, name) for name in names}))
    assert_holds(jreplay.from_vault(path), data)


def test_items_that_are_not_finite_get_a_warning(tmp_path):
    path = write(tmp_path, {"reward": np.float32([[0, 0, 0], [0, 0, np.nan]])})
    with pytest.warns(UserWarning, match="reward has nan in row 1 at time 2"):
        jreplay.from_vault(path)


def test_wrong_paths_and_views(recorded, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"Add the name of one of those in it: \['Good'\]"):
        jreplay.from_vault(recorded[0].parent)
    with pytest.raises(FileNotFoundError, match="is not a vault"):
        jreplay.from_vault(tmp_path / "nothing")
    with pytest.raises(ValueError, match=r"no field named observations .* \['seen', 'time'\]"):
        jreplay.from_vault(recorded[0], view=jreplay.Transitions())
    Vault("test.vlt", {"x": np.zeros((1, 2), np.int32)}, rel_dir=str(tmp_path), vault_uid="new")
    with pytest.raises(ValueError, match="is empty"):
        jreplay.from_vault(tmp_path / "test.vlt/new")


def test_damaged_vaults(recorded, tmp_path):
    path = shutil.copytree(recorded[0], tmp_path / "copy")
    whole = (path / "metadata.json").read_text()
    for text, message in [
        (whole[:20], r"metadata\.json cannot be read"),
        ("[]", "has no version"),
        (json.dumps(json.loads(whole) | {"version": 2.0}), r"format version 2\.0"),
        (whole.replace('"time"', '"other"'), "cannot be read. Copy or unpack"),
    ]:
        (path / "metadata.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            jreplay.from_vault(path)
    (path / "metadata.json").write_text(whole)
    for remove, name in [(shutil.rmtree, "d"), (lambda x: x.unlink(), "manifest.ocdbt")]:
        remove(path / name)
        with pytest.raises(ValueError, match="Copy or unpack the vault again"):
            jreplay.from_vault(path)


@pytest.mark.parametrize("percentiles", [(0, 100), (25, 60), (90.5, 100)])
def test_a_slice_is_the_one_that_flashbax_reads(percentiles, tmp_path):
    path = write(tmp_path, {"x": np.arange(42, dtype=np.int32).reshape(2, 21)})
    vault = Vault("test.vlt", rel_dir=str(tmp_path), vault_uid="Good")
    memory = jreplay.from_vault(path, percentiles=percentiles, into=jreplay.Memory(None))
    wanted = vault.read(percentiles=percentiles).experience["x"]
    assert memory.contents()["x"].tolist() == wanted.ravel().tolist()
    for wrong in ((50, 50), (1, 2), 50):
        with pytest.raises(ValueError, match="percentiles"):
            jreplay.from_vault(path, percentiles=wrong)
