"""Checkpoints of format version 1 must open for good. Never write the files in tests/data anew."""

import json
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jreplay
from jreplay._checkpoint import verbs

VERSION_1 = Path(__file__).parent / "data" / "checkpoint_v1"


def manifest_of(path):
    return json.loads((path / "jreplay-checkpoint.json").read_text())


def key_data(seeds):
    return [[0, seed] for seed in seeds]


def test_episodes_under_a_ranked_sampler():
    """Two streams of 6 slots took steps t = 0 to 6; stream 0 terminated at t = 3.

    With x = 10 * stream + t: obs x, next_obs x + 1, action -x, reward t, key x, priority x + 1.
    """
    buffer = jreplay.load(VERSION_1 / "episodes")
    steps, x = jreplay.contents(buffer), np.array([3, 4, 5, 6, 12, 13, 14, 15, 16])
    assert steps.obs["x"].tolist() == x.tolist()
    assert steps.next_obs["x"].tolist() == (x + 1).tolist()
    assert steps.action.tolist() == (-x).tolist()
    assert steps.reward.dtype == jnp.bfloat16 and steps.reward.tolist() == (x % 10).tolist()
    assert steps.terminated.tolist() == (x == 3).tolist() and not steps.truncated.any()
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


def test_a_memory_with_a_prioritized_reservoir():
    """A reservoir of 4 was offered [n, (key n,)] at priority n, for n = 1 to 10, and one NaN."""
    memory = jreplay.Memory.load(VERSION_1 / "reservoir")
    n, (keys,) = memory.contents()
    assert n.tolist() == [1, 7, 3, 4]
    assert jax.random.key_data(keys).tolist() == key_data(n)
    assert memory.is_full() and memory.stats().nonfinite_priorities == 1
    batch = memory.sample(64)
    np.testing.assert_allclose(batch.probability, batch.data[0] / n.sum(), rtol=1e-6)


def test_what_is_written_today_is_version_1(tmp_path, monkeypatch):
    jreplay.Memory.load(VERSION_1 / "reservoir").save(tmp_path / "reservoir")
    monkeypatch.setattr(verbs, "_slots_per_part", lambda *_: 4)
    jreplay.save(tmp_path / "episodes", jreplay.load(VERSION_1 / "episodes"))
    for name in ("episodes", "reservoir"):
        new, old = manifest_of(tmp_path / name), manifest_of(VERSION_1 / name)
        assert new | {"data": None, "sha256": None} == old | {"data": None, "sha256": None}


def test_plain_orbax_reads_the_arrays_as_documented():
    manifest, parts = manifest_of(VERSION_1 / "episodes"), {}
    for name, checksums in manifest["parts"].items():
        with ocp.PyTreeCheckpointer() as checkpointer:
            parts[name] = checkpointer.restore(VERSION_1 / "episodes" / manifest["data"] / name)
        assert checksums == {
            array: sum(zlib.crc32(row.tobytes(), i) for i, row in enumerate(rows)) % 2**32
            for array, rows in parts[name].items()
        }
    assert {name: array.tolist() for name, array in parts["streams"].items()} == {
        "entries": [4, 5],
        "waiting": [1, 1],
        "oldest_slot": [3, 2],
        "oldest_serial": [3, 2],
        "rows": [6, 6],
        "newest_row": [2, 1],
        "clock": [9, 8],
        "episode_steps": [2, 2],
    }
    slots = {
        name: np.concatenate([parts["slots-0"][name], parts["slots-1"][name]], axis=1)[0].tolist()
        for name in ("obs_0", "marks", "entry_clock", "priority")
    }
    assert slots["obs_0"] == [5, 6, 7, 3, 4, 4]
    assert slots["marks"] == [1, 1, 0, 1 + 2, 0, 1 + 8]
    assert slots["entry_clock"][3:] + slots["entry_clock"][:1] == [4, 6, 7, 8]
    assert slots["priority"][3:] + slots["priority"][:1] == [4, 5, 6, 7]
