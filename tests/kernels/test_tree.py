"""The sum tree at sizes and run lengths that the property tests cannot afford."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jreplay
from jreplay._kernels.heap_tree import Tree
from jreplay._kernels.indexing import NOWHERE


def test_20000_rounds_leave_no_drift():
    sampler = jreplay.Prioritized(alpha=1.0, normalize="buffer")
    buffer = jreplay.init(0.0, 5000, streams=2, sampler=sampler)

    def round_(buffer, key):
        draw_key, error_key = jax.random.split(key)
        buffer = jreplay.add(buffer, jnp.ones(2))
        batch = jreplay.sample(buffer, draw_key, 16)
        errors = 10 ** jax.random.uniform(error_key, (16,), minval=-6, maxval=3)
        sound = batch.valid & (batch.data == 1) & (batch.weight > 0) & (batch.weight <= 1)
        return jreplay.update(buffer, batch.id, errors), sound.all()

    buffer, sound = jax.lax.scan(round_, buffer, jax.random.split(jax.random.key(0), 20_000))
    assert sound.all()
    afresh = jreplay.with_sampler(buffer, sampler)
    jax.tree.map(np.testing.assert_array_equal, buffer, afresh)
    total = np.sum(np.asarray(buffer._shard.priority, np.float64) + 1e-6)
    np.testing.assert_allclose(buffer._shard.index.sums.root, total, rtol=1e-6)


@pytest.mark.parametrize("stratified", [True, False])
def test_neighbours_are_equally_reachable_at_capacity_2_to_the_25(stratified):
    def draw(key):
        tree = Tree.empty(2**25)
        tree = tree.replace(leaves=jnp.ones(2**25))
        return tree.replace(nodes=tree._all_nodes()).draw(key, 2**17, stratified)

    leaf, chance = map(np.asarray, jax.jit(draw)(jax.random.key(0)))
    assert (chance == 2.0**-25).all()
    # One float32 target would reach only every second or fourth leaf of the upper half.
    for shift in (0, 6, 12, 19):
        assert stats.chisquare(np.bincount((leaf >> shift) % 64, minlength=64)).pvalue > 1e-4


def test_uniform_draws_reach_neighbours_at_capacity_2_to_the_25():
    buffer = jreplay.init(np.uint8(0), 2**25)
    buffer = jreplay.extend(buffer, np.tile(np.arange(64, dtype=np.uint8), 2**19))
    drawn = jreplay.sample(buffer, jax.random.key(0), 2**16).data
    assert stats.chisquare(np.bincount(drawn, minlength=64)).pvalue > 1e-4


@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize("leaves", [5000, 300_001])
def test_a_deep_tree_draws_sparse_uneven_leaves_by_their_mass(leaves, stratified):
    rng = np.random.default_rng(leaves)
    used = np.append(rng.choice(leaves - 1, 199, replace=False), leaves - 1).astype(np.int32)
    mass = rng.uniform(0.05, 3, 200).astype(np.float32)

    def draw(key):
        return Tree.empty(leaves).set(used, mass).draw(key, 100_000, stratified)

    leaf, chance = map(np.asarray, jax.jit(draw)(jax.random.key(1)))
    law = np.zeros(leaves)
    law[used] = mass / mass.sum(dtype=np.float64)
    np.testing.assert_allclose(chance, law[leaf], rtol=1e-5)
    counts = np.bincount(leaf, minlength=leaves)[used]
    assert stats.chisquare(counts, law[used] * len(leaf)).pvalue > 1e-4


@pytest.mark.parametrize("leaves", [1, 17, 1000, 4097])
def test_the_minimum_follows_single_changes(leaves):
    rng, values = np.random.default_rng(0), np.full(leaves, np.inf, np.float32)
    tree, change = Tree.empty(leaves, least=True), jax.jit(Tree.set)
    for _ in range(60):
        leaf = np.argmin(values) if rng.random() < 0.4 else rng.integers(leaves)
        values[leaf] = rng.choice([np.inf, rng.random()])
        tree = change(tree, np.array([leaf, NOWHERE], np.int32), values[[leaf, 0]])
        assert tree.root == values.min()


@pytest.mark.parametrize("sampler", [jreplay.Prioritized(alpha=0.5), jreplay.Ranked(alpha=1.0)])
def test_masses_do_not_depend_on_whether_alpha_was_a_constant(sampler):
    priority = np.random.default_rng(0).random(30_000, np.float32)

    @jax.jit
    def fill(priority):
        return jreplay.extend(
            jreplay.init(0.0, 30_000, sampler=sampler), priority, priority=priority
        )

    buffer = fill(priority)
    jax.tree.map(np.testing.assert_array_equal, buffer, jreplay.with_sampler(buffer, sampler))
