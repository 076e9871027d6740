"""The rank order against a full sort, at sizes where its logs fill and merge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jreplay
from jreplay._kernels import NOWHERE, Layout, Order, platforms
from jreplay._kernels.order import log_limits
from tests.helpers.scenario import Scenario, check_contents


@pytest.mark.parametrize(
    ("positions", "changes", "rounds", "logs"),
    [
        (3000, 40, 80, 1),
        (33_000, 250, 40, 2),
        (33_000, 700, 14, 2),
        (33_000, 700, 14, 0),
        (33_000, 40, 30, 0),
    ],
)
def test_every_rank_matches_a_sort(positions, changes, rounds, logs, monkeypatch):
    monkeypatch.setattr(platforms, "_forced", "cpu" if logs else "gpu")
    rng = np.random.default_rng(changes)
    priority = rng.integers(50, size=positions).astype(np.float32)  # Ties abound.
    present = rng.random(positions) < 0.7
    empty = (Layout.CPU if logs else Layout.GPU).order(positions)
    assert len(empty.logs) == logs
    change = jax.jit(Order.set)
    listing = jax.jit(lambda order: order.at(jnp.arange(positions, dtype=jnp.int32)))
    order = change(empty, np.arange(positions, dtype=np.int32), priority, present)
    runs = set()
    for _ in range(rounds):
        # A narrow range makes edits meet their opposites in the logs.
        position = rng.integers(rng.choice([2 * changes, positions]), size=changes, dtype=np.int32)
        priority[position] = rng.integers(50, size=changes) * rng.choice([1, 0.37])
        present[position] = rng.random(changes) < 0.8
        skipped = np.append(position, NOWHERE)
        order = change(
            order,
            skipped,
            np.append(priority[position], np.float32(1)),
            np.append(present[position], True),
        )
        held = np.flatnonzero(present)
        assert order.size == len(held)
        expected = held[np.argsort(-priority[held], kind="stable")]
        np.testing.assert_array_equal(np.asarray(listing(order))[: len(held)], expected)
        runs.add(np.asarray(order.run.position).tobytes())
    assert len(runs) > 2, "the logs must have merged into the run"


@pytest.mark.parametrize("layout", ["cpu", "tpu"], indirect=True)
@pytest.mark.long_in_other_layouts
def test_ranked_holds_to_the_reference_through_merges_under_vmap(layout):
    scenario = Scenario(3, jreplay.Transitions(n=2), jreplay.Ranked(), 2100, (3,))
    programs = [scenario.rounds(25, burst=60) for _ in range(2)]
    assert log_limits(2100)[0] < 25 * 60

    def scan(rounds):
        return jax.lax.scan(scenario.play_round, scenario.start(), rounds)

    stacked = jax.jit(jax.vmap(scan))(jax.tree.map(lambda *x: np.stack(x), *programs))
    for i, rounds in enumerate(programs):
        (buffer, _), seen = jax.tree.map(lambda x, i=i: np.asarray(x)[i], stacked)
        check_contents(scenario.check_rounds(rounds, seen), buffer)
