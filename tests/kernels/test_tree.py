"""The sum tree at sizes and run lengths that the property tests cannot afford."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jreplay
from jreplay._kernels import LARGEST, NOWHERE, Layout, iota

# These programs run for longer than they compile, unlike those of the other tests.
optimized = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})


@pytest.mark.parametrize(
    ("layout", "capacity"), [("cpu", 5000), ("gpu", 34_000), ("tpu", 34_000)], indirect=["layout"]
)
@pytest.mark.long_in_other_layouts
def test_20000_rounds_leave_no_drift(layout, capacity):
    """A wide tree needs more than 2**15 leaves to have a second level."""
    sampler = jreplay.Prioritized(alpha=1.0, normalize="buffer")
    buffer = jreplay.init(0.0, capacity, streams=2, sampler=sampler)

    def round_(buffer, key):
        draw_key, error_key = jax.random.split(key)
        buffer = jreplay.add(buffer, jnp.ones(2))
        batch = jreplay.sample(buffer, draw_key, 16)
        errors = 10 ** jax.random.uniform(error_key, (16,), minval=-6, maxval=3)
        sound = batch.valid & (batch.data == 1) & (batch.weight > 0) & (batch.weight <= 1)
        return jreplay.update(buffer, batch.id, errors), sound.all()

    buffer, sound = optimized(functools.partial(jax.lax.scan, round_))(
        buffer, jax.random.split(jax.random.key(0), 20_000)
    )
    assert sound.all()
    afresh = jreplay.with_sampler(buffer, sampler)
    jax.tree.map(np.testing.assert_array_equal, buffer, afresh)
    total = np.sum(np.asarray(buffer._shard.priority, np.float64) + 1e-6)
    np.testing.assert_allclose(buffer._shard.index.sums.root, total, rtol=1e-6)


@pytest.fixture(scope="module", params=list(Layout), ids=str)
def even_tree(request):
    def fill():
        return request.param.tree(2**25).set(iota(2**25), jnp.ones(2**25))

    return optimized(fill)()


@pytest.mark.parametrize("stratified", [True, False])
def test_neighbours_are_equally_reachable_at_capacity_2_to_the_25(even_tree, stratified):
    draw = optimized(lambda tree, key: tree.draw(key, 2**17, stratified))
    leaf, chance = map(np.asarray, draw(even_tree, jax.random.key(0)))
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
@pytest.mark.parametrize(
    ("kind", "leaves"),
    [("cpu", 5000), ("cpu", 300_001), ("gpu", 5000), ("gpu", 1_100_001), ("tpu", 300_001)],
)
def test_a_deep_tree_draws_sparse_uneven_leaves_by_their_mass(kind, leaves, stratified):
    rng = np.random.default_rng(leaves)
    used = np.append(rng.choice(leaves - 1, 199, replace=False), leaves - 1).astype(np.int32)
    mass = rng.uniform(0.05, 3, 200).astype(np.float32)

    def draw(key):
        return Layout(kind).tree(leaves).set(used, mass).draw(key, 100_000, stratified)

    leaf, chance = map(np.asarray, optimized(draw)(jax.random.key(1)))
    law = np.zeros(leaves)
    law[used] = mass / mass.sum(dtype=np.float64)
    np.testing.assert_allclose(chance, law[leaf], rtol=1e-5)
    counts = np.bincount(leaf, minlength=leaves)[used]
    assert stats.chisquare(counts, law[used] * len(leaf)).pvalue > 1e-4


@pytest.mark.parametrize("kind", list(Layout), ids=str)
def test_huge_masses_beside_empty_leaves_never_lead_to_an_empty_one(kind):
    rng, leaves = np.random.default_rng(0), 40_000

    @optimized
    def draw(leaf, mass, key):
        return kind.tree(leaves).set(leaf, mass).draw(key, 4096, stratified=False)

    for seed in range(30):
        used = rng.choice(rng.choice([300, leaves]), 64, replace=False).astype(np.int32)
        mass = (10 ** rng.uniform(-25, 25, 64) * (rng.random(64) < 0.5) * (seed > 0)).astype("f4")
        leaf, chance = map(np.asarray, draw(used, mass, jax.random.key(seed)))
        assert np.isin(leaf, used[mass > 0]).all() and chance.all() if seed else not chance.any()


@pytest.mark.parametrize(
    ("kind", "leaves"),
    [*(("cpu", n) for n in (1, 17, 1000, 4097)), *(("gpu", n) for n in (1, 129, 32_769))],
)
def test_the_minimum_follows_single_changes(kind, leaves):
    rng, values = np.random.default_rng(0), np.full(leaves, LARGEST, np.float32)
    tree, change = Layout(kind).tree(leaves, least=True), jax.jit(lambda tree, *x: tree.set(*x))
    for _ in range(60):
        leaf = np.argmin(values) if rng.random() < 0.4 else rng.integers(leaves)
        values[leaf] = rng.choice([LARGEST, rng.random()])
        tree = change(tree, np.array([leaf, NOWHERE], np.int32), values[[leaf, 0]])
        assert tree.root == values.min()


@pytest.mark.parametrize(
    ("leaves", "paths", "least"), [(4100, 256, False), (70_000, 128, True), (70_000, 1500, False)]
)
def test_many_changes_at_once_leave_the_tree_that_a_rebuild_gives(leaves, paths, least, rng):
    """The heap visits its top levels whole then. At 4,100 leaves, most of it is padding."""
    tree, change = Layout.CPU.tree(leaves, least=least), jax.jit(lambda tree, *x: tree.set(*x))
    empty, values = tree, np.full(leaves, LARGEST if least else 0, np.float32)
    for _ in range(5):
        leaf = np.append(rng.integers(leaves, size=paths - 2), [leaves - 1, NOWHERE])
        values[leaf[:-1]] = rng.random(paths - 1)
        tree = change(tree, leaf.astype(np.int32), values.take(leaf, mode="clip"))
        exact = values.min() if least else values.sum(dtype=np.float64)
        np.testing.assert_allclose(tree.root, exact, rtol=1e-6)
    jax.tree.map(np.testing.assert_array_equal, tree, change(empty, iota(leaves), values))


@pytest.mark.parametrize("sampler", [jreplay.Prioritized(alpha=0.5), jreplay.Ranked(alpha=1.0)])
def test_masses_do_not_depend_on_whether_alpha_was_a_constant(layout, sampler):
    priority = np.random.default_rng(0).random(40_000, np.float32)

    @jax.jit
    def fill(priority):
        return jreplay.extend(
            jreplay.init(0.0, 40_000, sampler=sampler), priority, priority=priority
        )

    buffer = fill(priority)
    jax.tree.map(np.testing.assert_array_equal, buffer, jreplay.with_sampler(buffer, sampler))


@pytest.mark.parametrize("layout", ["cpu", "gpu", "tpu"], indirect=True)
def test_gradients_reach_alpha_and_the_data_through_a_draw(layout):
    priority = np.array([1.0, 2.0, 5.0], np.float32)

    def drawn(alpha, data):
        buffer = jreplay.init(0.0, 40_000, sampler=jreplay.Prioritized(alpha=alpha, eps=0.0))
        batch = jreplay.sample(
            jreplay.extend(buffer, data, priority=priority), jax.random.key(0), 8
        )
        return jnp.log(batch.probability).sum() + batch.data.sum(), batch.data

    gradient = jax.jit(jax.grad(drawn, (0, 1), has_aux=True))
    (by_alpha, by_data), item = jax.device_get(gradient(0.5, np.arange(3.0)))
    counts, law = np.bincount(item.astype(int), minlength=3), priority**0.5 / np.sum(priority**0.5)
    np.testing.assert_array_equal(by_data, counts)
    np.testing.assert_allclose(by_alpha, (counts - 8 * law) @ np.log(priority), atol=1e-5)
