"""Checkpoints of buffers on several devices, and in several processes."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jreplay
from tests.helpers.devices import PREFERRED, cpus, over
from tests.helpers.pytrees import assert_same
from tests.helpers.runs import STEP, play, random_turn, turn
from tests.helpers.versions import (
    set_mesh,
)

pytestmark = pytest.mark.usefixtures("cpu_by_default")


def episodes(sharding):
    view, sampler = jreplay.Transitions(n=2, gamma=0.9), jreplay.Prioritized(alpha=0.8)
    return jreplay.init(STEP, 96, streams=(4, 2), view=view, sampler=sampler, sharding=sharding)


def assert_placed_like(buffer, like):
    for got, wanted in zip(jax.tree.leaves(buffer), jax.tree.leaves(like), strict=True):
        assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng, path, step = np.random.default_rng(0), tmp_path_factory.mktemp("four"), jax.jit(turn)
    inputs = [random_turn(rng, 6, (4, 2)) for _ in range(8)]
    buffer, id, _ = play(step, episodes(over(4)), np.zeros((32, 2), np.uint32), inputs[:4])
    jreplay.save(path, buffer)
    return path, buffer, id, lambda start: play(step, start, id, inputs[4:])[2]


def test_a_run_resumes_on_as_many_shards(run):
    path, buffer, _, go_on = run
    loaded = jreplay.load(path, like=jax.eval_shape(lambda: episodes(over(4))))
    assert_same(loaded, buffer)
    assert_placed_like(loaded, buffer)
    assert_same(go_on(loaded), go_on(buffer))


@pytest.mark.parametrize(
    ("shards", "axis_type"), [(2, PREFERRED), (1, AxisType.Auto), (None, None)]
)
def test_four_shards_load_onto_fewer(shards, axis_type, run):
    path, buffer, id, _ = run
    like = shards and episodes(over(shards, axis_type))
    with set_mesh(over(4).mesh):  # The mesh of the moment has no say.
        loaded = jreplay.load(path, like=like)
    assert_placed_like(loaded, like or episodes(None))
    assert_same(jreplay.contents(loaded), jreplay.contents(buffer))
    assert_same(jreplay.stats(loaded), jreplay.stats(buffer))
    assert jreplay.stats(loaded).stale_ids > 0

    # The old ids name the same steps: priorities far above the rest draw just those.
    named = jreplay.sample(jreplay.update(buffer, id, np.full(32, 1e9)), jax.random.key(0), 256)
    loaded = jreplay.update(loaded, np.asarray(id), np.full(32, 1e9))
    drawn = jreplay.sample(loaded, jax.random.key(0), 256)
    assert rows(drawn) == rows(named)


def rows(batch):
    return {tuple(obs) for obs in np.asarray(batch.data.obs).tolist()}


def test_one_shard_loads_onto_four_and_a_reservoir_goes_on(tmp_path):
    def make(sharding):
        rule = jreplay.Reservoir(jax.random.key(0))
        return jreplay.init(0, 12, streams=4, when_full=rule, sharding=sharding)

    items = np.arange(80).reshape(2, 10, 4)
    buffer = jreplay.extend(make(None), items[0])
    jreplay.save(tmp_path, buffer)
    loaded = jreplay.load(tmp_path, like=make(over(4)))
    assert_same(*(jreplay.contents(jreplay.extend(b, items[1])) for b in (loaded, buffer)))


def test_a_stack_from_pmap_keeps_a_buffer_on_each_device(tmp_path):
    stack = jax.pmap(lambda x: jreplay.add(jreplay.init(0, 3), x), devices=cpus())(jnp.arange(4))
    jreplay.save(tmp_path, stack)
    loaded = jreplay.load(tmp_path, like=stack)
    assert_same(loaded, stack)
    for leaf in jax.tree.leaves(loaded):
        assert {part.device: part.index[0] for part in leaf.addressable_shards} == {
            device: slice(i, i + 1) for i, device in enumerate(cpus())
        }
    assert_same(jreplay.load(tmp_path), stack)


def test_a_stack_of_sharded_buffers(tmp_path):
    def stack(sharding):
        fill = jax.vmap(lambda x: jreplay.add(jreplay.init(0, 8, streams=4, sharding=sharding), x))
        return fill(jnp.arange(12).reshape(3, 4))

    jreplay.save(tmp_path, stack(over(4)))
    assert_same(jreplay.load(tmp_path, like=stack(over(2))), stack(over(2)))


def test_two_processes_share_one_buffer_and_its_checkpoint(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    logs, children = [tmp_path / f"{i}.log" for i in range(2)], []
    try:
        for i, log in enumerate(logs):
            with log.open("w") as out:
                command = [sys.executable, "-m", "tests.io.checkpoint_process", i, port, tmp_path]
                options = {"env": env, "cwd": Path(__file__).parents[2], "stdout": out}
                children.append(subprocess.Popen(map(str, command), stderr=out, **options))
        # If one fails, the other would wait for it.
        while None in (codes := [child.poll() for child in children]) and not any(codes):
            time.sleep(0.1)
    finally:
        for child in children:
            child.kill()
            child.wait()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)

    # What they saved opens in a single process. Each had given its drawn items priority 100.
    buffer = jreplay.load(tmp_path / "buffer")
    assert jreplay.contents(buffer).tolist() == np.arange(24).reshape(6, 4)[2:].T.ravel().tolist()
    favoured = np.concatenate([np.load(tmp_path / f"drawn-{i}.npy") for i in range(2)])
    batch = jreplay.sample(buffer, jax.random.key(0), 64)
    total = 16 + 99 * len(set(favoured))
    expected = np.where(np.isin(batch.data, favoured), 100, 1) / total
    np.testing.assert_allclose(batch.probability, expected, rtol=1e-6)
