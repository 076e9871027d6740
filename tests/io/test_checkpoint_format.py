"""Checkpoints of every format must open for good. Never write the files in tests/data anew."""

import dataclasses
import hashlib
import json
import shutil
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jreplay
from jreplay._saving import description
from tests.helpers.checkpoints import manifest_of, stored_array
from tests.helpers.pytrees import assert_same

VERSION_1 = Path(__file__).parents[1] / "data" / "checkpoint_v1"
VERSION_2 = VERSION_1.with_name("checkpoint_v2")


def key_data(seeds):
    return [[0, seed] for seed in seeds]


def test_episodes_under_a_ranked_sampler(layout):
    """Two streams of 6 slots took steps t = 0 to 6; stream 0 terminated at t = 3.

    With x = 10 * stream + t: obs x, next_obs x + 1, action -x, reward t, key x, priority x + 1.
    """
    buffer = jreplay.load(VERSION_1 / "episodes")
    steps, x = jreplay.contents(buffer), np.array([3, 4, 5, 6, 12, 13, 14, 15, 16])
    assert steps.obs["x"].tolist() == x.tolist()
    assert steps.next_obs["x"].tolist() == (x + 1).tolist()
    assert steps.action.tolist() == (-x).tolist()
    assert steps.reward.dtype == jnp.bfloat16 and steps.reward.tolist() == (x % 10).tolist()
    assert steps.terminated.tolist() == (x == 3).tolist()
    assert steps.truncated.tolist() == (x % 10 == 6).tolist()  # These episodes are open.
    assert jax.random.key_data(steps.extras).tolist() == key_data(x)
    assert jreplay.stats(buffer).max_priority == 17

    # Transitions(n=2, gamma=0.5) and Ranked(alpha=1). Ending the open episodes frees 6 and 16.
    for state, drawable in [(buffer, x[x % 10 < 6]), (jreplay.truncate(buffer), x)]:
        batch = jreplay.sample(state, jax.random.key(0), 64)
        drawn = np.asarray(batch.data.obs["x"])
        assert set(drawn) == set(drawable)
        rank = (drawable[None] >= drawn[:, None]).sum(1)
        total = (1 / np.arange(1, len(drawable) + 1)).sum()
        np.testing.assert_allclose(batch.probability, 1 / rank / total, rtol=1e-6)
        t, single = drawn % 10, (drawn == 3) | (drawn % 10 == 6)
        np.testing.assert_array_equal(batch.data.reward, np.where(single, t, t + (t + 1) / 2))
        discount = np.where(drawn == 3, 0, np.where(single, 0.5, 0.25))
        np.testing.assert_array_equal(batch.data.discount, discount)


def test_a_memory_with_a_prioritized_reservoir(layout):
    """A reservoir of 4 was offered [n, (key n,)] at priority n, for n = 1 to 10, and one NaN."""
    memory = jreplay.Memory.load(VERSION_1 / "reservoir")
    n, (keys,) = memory.contents()
    assert n.tolist() == [1, 7, 3, 4]
    assert jax.random.key_data(keys).tolist() == key_data(n)
    assert memory.is_full() and memory.stats().nonfinite_priorities == 1
    batch = memory.sample(64)
    np.testing.assert_allclose(batch.probability, batch.data[0] / n.sum(), rtol=1e-6)


def test_a_stack_of_sharded_sequences():
    """Two buffers, each with two streams of 8 slots on two devices, took steps t = 0 to 7.

    With x = 100 * buffer + 10 * stream + t: obs x, next_obs x + 1, action x, reward t.
    Step 2 terminated, with next_obs x + 0.5.
    """
    stack = jreplay.load(VERSION_1 / "sequences")
    saved = manifest_of(VERSION_1 / "sequences")["buffer"]
    assert description.describe(stack) == description.complete(saved)
    batch = jax.jit(jax.vmap(lambda b: jreplay.sample(b, jax.random.key(0), 32)))(stack)
    batch = jax.device_get(batch)
    base = (np.array([[0], [100]]) + 10 * batch.stream)[..., None]
    # Sequences(2, burn_in=1, stride=2, cross_episodes=True). Step 1 is gone, and step 7 waits.
    t = batch.data.obs - base
    assert set(base.ravel()) == {0, 10, 100, 110}
    assert set(map(tuple, t.reshape(-1, 4))) == {(2.5, 3, 4, 5), (4, 5, 6, 7)}
    t, is_step = t[..., :-1], t[..., :-1] != 2.5
    np.testing.assert_array_equal(batch.data.mask, is_step)
    np.testing.assert_array_equal(batch.data.first, t == 3)
    np.testing.assert_array_equal(batch.data.reward, t * is_step)
    np.testing.assert_array_equal(batch.data.action, (base + t) * is_step)
    assert (batch.probability == 1 / 4).all()


def described(example=0, **options):
    return description.describe(jax.eval_shape(lambda: jreplay.init(example, 16, **options)))


def test_the_stored_names_of_settings():
    step = jreplay.Step(obs=0, action=0, reward=0, next_obs=0, terminated=False, truncated=False)
    weighted = {"stratified": True, "normalize": "batch"}
    window = {
        "burn_in": 0,
        "stride": 1,
        "cross_episodes": False,
        "time_major": False,
        "full": False,
    }
    goals = {"horizon": 3, "n": 1, "beyond": "renormalize"}
    chunk = {"length": 2, "history": 1, "check_joins": True}
    frames = {"stack": None, "pad": "zero", "check_joins": True}
    initial = {"initial": "max_ever"}
    for role, setting, kind, static, numbers in [
        ("view", jreplay.Items(), "Items", {}, []),
        ("view", jreplay.Transitions(), "Transitions", {"n": 1} | frames, ["gamma"]),
        ("view", jreplay.Hindsight(3), "Hindsight", goals | frames, ["gamma"]),
        ("view", jreplay.Chunks(2), "Chunks", chunk, ["gamma"]),
        ("view", jreplay.Sequences(2), "Sequences", {"length": 2} | frames | window, []),
        ("sampler", jreplay.Uniform(), "Uniform", {"replace": True}, []),
        (
            "sampler",
            jreplay.Prioritized(),
            "Prioritized",
            weighted | initial,
            ["alpha", "beta", "eps"],
        ),
        ("sampler", jreplay.Ranked(), "Ranked", weighted, ["alpha", "beta"]),
    ]:
        saved = described(step, **{role: setting})
        assert saved[role] == {"type": kind} | static
        assert sorted(setting._arguments(static=False)) == numbers
        assert description.complete(saved) == saved
    rules = jreplay.Overwrite(), jreplay.Reject(), jreplay.Reservoir(jax.random.key(0))
    names = [description.complete(described(when_full=rule))["when_full"] for rule in rules]
    assert names == ["Overwrite", "Reject", "Reservoir"]


def test_the_stored_names_of_records():
    transition = "obs action reward discount next_obs steps extras"
    for kind, names in {
        "Step": "obs action reward next_obs terminated truncated extras",
        "Transition": transition,
        "HindsightTransition": transition + " future_obs future_steps",
        "Sequence": "obs action reward terminated truncated first mask extras",
        "Chunk": "obs action reward discount next_obs mask steps extras",
        "Batch": "data id stream probability weight valid",
        "Stats": "size max_priority stale_ids nonfinite_priorities misfits rejected",
    }.items():
        record = getattr(jreplay, kind)
        example = record(**{field.name: 0 for field in dataclasses.fields(record)})
        node = description.complete(described(example))["item"]
        # The order numbers the stored arrays.
        assert (node["type"], [name for name, _ in node["children"]]) == (kind, names.split())


def edited(folder, change):
    """A copy of a checkpoint, as another release might have written it."""
    path = shutil.copytree(VERSION_1 / "episodes", folder / "edited")
    manifest = manifest_of(path)
    del manifest["sha256"]
    change(manifest)
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    manifest["sha256"] = hashlib.sha256(text.encode()).hexdigest()
    (path / "jreplay-checkpoint.json").write_text(json.dumps(manifest))
    return path


def test_arguments_and_counts_that_a_checkpoint_lacks_take_their_defaults(tmp_path):
    def earlier(manifest):
        del manifest["buffer"]["view"]["stack"], manifest["buffer"]["sampler"]["normalize"]
        del manifest["scalars"]["sampler"]["beta"], manifest["scalars"]["ignored"]["rejected"]

    path, buffer = edited(tmp_path, earlier), jreplay.load(VERSION_1 / "episodes")
    for like in (None, buffer):
        assert_same(jreplay.load(path, like=like), buffer)


@pytest.mark.parametrize(
    "place",
    [
        ("buffer", "view", "type"),
        ("buffer", "sampler", "type"),
        ("buffer", "sampler", "later"),
        ("scalars", "view", "later"),
        ("buffer", "when_full"),
        ("buffer", "item", "type"),
        ("buffer", "item", "children", -1, 0),
        ("buffer", "item", "children", 0, 1, "children", 0, 1, "type"),
        ("parts", "streams", "later"),
    ],
    ids=str,
)
def test_a_name_from_a_later_release_is_refused(place, tmp_path):
    def later(node):
        for key in place[:-1]:
            node = node[key]
        node[place[-1]] = "later"

    with pytest.raises(ValueError, match=r"unknown .* 'later', so it needs a newer jreplay"):
        jreplay.load(edited(tmp_path, later))


@pytest.mark.parametrize("name", ["episodes", "reservoir", "sequences"])
def test_version_2_opens_and_says_what_version_1_did(name):
    """Each is the checkpoint of that name, loaded and then saved twice."""
    assert_same(jreplay.load(VERSION_2 / name), jreplay.load(VERSION_1 / name))
    if name == "reservoir":
        batches = (jreplay.Memory.load(x / name).sample(8) for x in (VERSION_1, VERSION_2))
        assert_same(*batches)


def test_a_checkpoint_of_version_1_is_replaced_by_one_of_version_2(layout, tmp_path):
    path = shutil.copytree(VERSION_1 / "reservoir", tmp_path / "reservoir")
    jreplay.Memory.load(path).save(path)
    new, old = manifest_of(path), manifest_of(VERSION_2 / "reservoir")
    own = dict.fromkeys(("data", "sha256", "indexes"))
    assert new | own == old | own and len(list(path.iterdir())) == 2


@pytest.mark.parametrize("writer", ["version 1", "version 2", "this version"])
def test_the_arrays_are_as_documented(writer, tmp_path):
    path = (VERSION_1 if writer == "version 1" else VERSION_2) / "episodes"
    if writer == "this version":
        jreplay.save(tmp_path, jreplay.load(path))
        path = tmp_path
    manifest, parts = manifest_of(path), {}
    for name, checksums in manifest.get("parts", {}).items():
        with ocp.PyTreeCheckpointer() as checkpointer:
            parts[name] = checkpointer.restore(path / manifest["data"] / name)
        assert checksums == {
            array: sum(zlib.crc32(row.tobytes(), i) for i, row in enumerate(rows)) % 2**32
            for array, rows in parts[name].items()
        }

    def stored(name, dtype):
        """The counters of both streams, or the slots of the first."""
        if not parts:
            return stored_array(path, name, dtype)[:6, 0].tolist()
        if name in parts["streams"]:
            return parts["streams"][name].tolist()
        return np.concatenate([parts[f"slots-{i}"][name][0] for i in range(2)]).tolist()

    counters = {
        "entries": [4, 5],
        "waiting": [1, 1],
        "oldest_slot": [3, 2],
        "oldest_serial": [3, 2],
        "rows": [6, 6],
        "newest_row": [2, 1],
        "clock": [9, 8],
        "episode_steps": [2, 2],
    }
    assert {name: stored(name, "i4") for name in counters} == counters
    dtypes = {"obs_0": "f4", "marks": "u1", "entry_clock": "u4", "priority": "f4"}
    slots = {name: stored(name, dtype) for name, dtype in dtypes.items()}
    assert slots["obs_0"] == [5, 6, 7, 3, 4, 4]
    assert slots["marks"] == [1, 1, 0, 1 + 2, 0, 1 + 8]
    assert slots["entry_clock"][3:] + slots["entry_clock"][:1] == [4, 6, 7, 8]
    assert slots["priority"][3:] + slots["priority"][:1] == [4, 5, 6, 7]
