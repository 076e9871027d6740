"""Buffers on four simulated devices, against unsharded twins and laws worked out in NumPy."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import stats

import jreplay
from jreplay import dqn
from tests.helpers.devices import PREFERRED, cpu_mesh, cpus
from tests.helpers.networks import linear_learner
from tests.helpers.versions import (
    HAS_EXPLICIT_MESHES,
    set_mesh,
    shard_map,
    shard_map_of_loops,
)

pytestmark = pytest.mark.usefixtures("cpu_by_default")

KEY = jax.random.key(0)
STREAMS, SLOTS = 8, 12
EXAMPLE = jreplay.Step(
    obs=np.zeros(3), action=0, reward=0.0, next_obs=np.zeros(3), terminated=False, truncated=False
)
SAMPLERS = [
    jreplay.Uniform(),
    jreplay.Uniform(replace=False),
    jreplay.Prioritized(normalize="buffer"),
    jreplay.Ranked(),
]


def sharding(kind):
    both, explicit, automatic = ("data", "model"), AxisType.Explicit, AxisType.Auto
    mesh, axes = {
        "automatic": (((4,), ("data",)), "data"),
        "explicit": (((4,), ("data",), explicit), "data"),
        "one axis of two": (((2, 2), both, PREFERRED, PREFERRED), "model"),
        "both axes": (((2, 2), both), both[::-1]),
        "mixed axes": (((2, 2), both, explicit, automatic), "model"),
        "preferred": (((4,), ("data",), PREFERRED), "data"),
    }[kind]
    return NamedSharding(cpu_mesh(*mesh), P(axes))


on_both_meshes = pytest.mark.parametrize("kind", ["automatic", "explicit"])


def steps(*lead):
    """Steps whose reward is their number, counted from 1."""
    rng = np.random.default_rng(0)
    return jreplay.Step(
        obs=rng.normal(size=(*lead, 3)).astype(np.float32),
        action=rng.integers(2, size=lead, dtype=np.int32),
        reward=np.arange(1, math.prod(lead) + 1, dtype=np.float32).reshape(lead),
        next_obs=rng.normal(size=(*lead, 3)).astype(np.float32),
        terminated=rng.random(lead) < 0.1,
        truncated=rng.random(lead) < 0.1,
    )


def assert_same(got, expected, rtol=0.0):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol, atol=rtol)


def assert_split(tree, like):
    for leaf in jax.tree.leaves(tree):
        assert leaf.sharding.is_equivalent_to(like, leaf.ndim), leaf.sharding


def collectives(compiled):
    """The number of elements in each array that crosses devices."""
    crossing = r"= (.+?) (?:all-[a-z-]+|collective-[a-z-]+|reduce-scatter|send|recv)\("
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(crossing, compiled.as_text())))
    return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]


# The same verbs


def every_verb(where):
    """Calls each verb, and returns the buffers and all that does not depend on the draws."""
    data, rng = steps(20, 4, 2), np.random.default_rng(1)
    mask, priority = rng.random((20, 4, 2)) < 0.7, rng.normal(size=(20, 4, 2))
    priority[::7] = np.nan
    view, sampler = jreplay.Transitions(n=2), jreplay.Prioritized()
    buffer = jreplay.init(EXAMPLE, 96, streams=(4, 2), view=view, sampler=sampler, sharding=where)
    buffer = jreplay.extend(buffer, data, mask=mask, priority=priority)
    buffer = jreplay.add(buffer, jax.tree.map(lambda x: x[0], data), mask=mask[0])
    buffer = jreplay.truncate(buffer, mask=mask[1])
    batch = jreplay.sample(buffer, KEY, 8, beta=1.0)
    buffer = jreplay.update(buffer, batch.id, np.array([9.0, np.inf] * 4))
    small = jreplay.resize(jreplay.with_sampler(buffer, jreplay.Uniform()), 40)
    cleared = jreplay.update(jreplay.clear(buffer), batch.id, np.ones(8))
    queue = jreplay.init(0.0, 96, streams=(4, 2), when_full=jreplay.Reject(), sharding=where)
    queue, popped = jreplay.pop(jreplay.extend(queue, data.reward, mask=mask), 2)
    reservoir = jreplay.init(
        0, 16, streams=(4, 2), when_full=jreplay.Reservoir(KEY), sharding=where
    )
    reservoir = jreplay.extend(reservoir, np.arange(160).reshape(20, 4, 2))
    facts = [jreplay.size(buffer), jreplay.is_full(buffer), jreplay.is_full(small)]
    facts += [jreplay.stats(buffer), jreplay.stats(cleared), jreplay.stats(queue)]
    facts += [jreplay.space(buffer), popped.replace(id=None)]
    return [buffer, small, queue, reservoir], facts


@functools.cache
def unsharded_twin():
    buffers, facts = every_verb(None)
    return list(map(jreplay.contents, buffers)), facts


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("both axes", "plain"),
        ("explicit", "plain"),
        ("one axis of two", "jit in set_mesh"),
    ],
)
def test_every_verb_agrees_with_an_unsharded_twin(kind, how):
    where = sharding(kind)
    program = functools.partial(every_verb, where)
    with set_mesh(where.mesh) if "set_mesh" in how else contextlib.nullcontext():
        buffers, facts = (jax.jit(program) if "jit" in how else program)()
        listed = list(map(jreplay.contents, buffers))
    assert_same((listed, facts), unsharded_twin())
    assert_split(buffers, where)


@pytest.mark.parametrize(
    ("kind", "view", "sampler"),
    [
        ("automatic", jreplay.Items(), jreplay.Uniform()),
        ("automatic", jreplay.Transitions(n=3, stack=2), jreplay.Prioritized(normalize="none")),
        ("preferred", jreplay.Sequences(3, time_major=True), jreplay.Prioritized()),
        ("preferred", jreplay.Hindsight(3), jreplay.Ranked(normalize="buffer")),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_scanned_cycle_stays_in_place_and_exchanges_no_experience(kind, view, sampler):
    where, traces = sharding(kind), []
    windows = isinstance(view, jreplay.Sequences)

    @functools.partial(jax.jit, donate_argnums=0)
    def run(buffer, data):
        def cycle(buffer, step):
            buffer = jreplay.add(buffer, step)
            batch = jreplay.sample(buffer, KEY, 16)
            errors = batch.data.obs.sum([0, 2] if windows else range(1, batch.data.obs.ndim))
            return jreplay.update(buffer, batch.id, errors * batch.weight), batch

        traces.append(1)
        return lax.scan(cycle, buffer, data)

    buffer = jreplay.init(EXAMPLE, 800, streams=STREAMS, view=view, sampler=sampler, sharding=where)
    data = jax.device_put(steps(6, STREAMS), NamedSharding(where.mesh, P(None, "data")))
    jreplay.assert_in_place(run, buffer, data)
    # Scalars and, if the sampler has a use for them, priorities and ids.
    sizes = {1} if isinstance(sampler, jreplay.Uniform) else {1, 16, 2 * 16}
    assert set(collectives(run.lower(buffer, data).compile())) == sizes
    buffer, batches = run(run(buffer, data)[0], data)
    assert len(traces) == 1
    assert_split(buffer, where)
    assert jreplay.stats(buffer).stale_ids == 0
    assert np.all(batches.valid)
    np.testing.assert_array_equal(np.asarray(batches.stream) // 2, [np.arange(16) // 4] * 6)
    if not isinstance(view, jreplay.Transitions):  # There rewards are sums.
        number = np.asarray(batches.data.reward)
        np.testing.assert_array_equal(
            ((number[:, 0] if windows else number) - 1) % 8, batches.stream
        )


@on_both_meshes
def test_init_never_builds_the_whole_buffer_on_one_device(kind):
    def make():
        options = {"streams": 4, "sampler": jreplay.Prioritized(), "sharding": sharding(kind)}
        return jreplay.init(jnp.zeros(2**10), 2**26, **options)

    memory = jax.jit(make).lower().compile().memory_analysis()
    assert 2**36 < memory.output_size_in_bytes + memory.temp_size_in_bytes < 1.01 * 2**36


@pytest.mark.parametrize("kind", ["mixed axes", "preferred"])
def test_vmap_sweeps_sharded_buffers(kind):
    def chances(alpha):
        sampler = jreplay.Prioritized(alpha=alpha, eps=0.0)
        buffer = jreplay.init(0.0, 8, streams=8, sampler=sampler, sharding=sharding(kind))
        batch = jreplay.sample(jreplay.add(buffer, priority, priority=priority), KEY, 16)
        return batch.data, batch.probability

    priority, alpha = np.array([1.0, 3.0] * 4), np.array([0.0, 2.0])
    drawn, chance = map(np.asarray, jax.jit(jax.vmap(chances))(alpha))
    np.testing.assert_allclose(chance, drawn ** alpha[:, None] / [[8], [40]], rtol=1e-5)


def test_vmap_over_a_stack_that_is_split_over_devices():
    def seed(item):
        buffer = jreplay.add(jreplay.init(0.0, 4, sampler=jreplay.Prioritized()), item)
        batch = jreplay.sample(buffer, KEY, 2)
        return jreplay.stats(jreplay.update(buffer, batch.id, batch.data)).max_priority

    items = jax.device_put(jnp.arange(2.0, 6.0), sharding("automatic"))
    assert jax.jit(jax.vmap(seed))(items).tolist() == [2, 3, 4, 5]


def test_keys_come_back_from_contents():
    keys = jax.random.split(KEY, 4)
    buffer = jreplay.add(jreplay.init(KEY, 8, streams=4, sharding=sharding("preferred")), keys)
    assert_same(jax.random.key_data(jreplay.contents(buffer)), jax.random.key_data(keys))


def test_a_donated_buffer_still_prints():
    options = {"streams": 4, "sampler": jreplay.Prioritized(), "sharding": sharding("preferred")}
    buffer = jreplay.init(0.0, 8, **options)
    assert re.search(r"size=0, .*alpha=0\.6, .*shards=4", repr(buffer))
    jax.jit(jreplay.add, donate_argnums=0)(buffer, np.ones(4))
    assert re.search(r"size=\?, .*alpha=<deleted>, .*shards=4", repr(buffer))


# The law of the draws

NUMBER = np.arange(SLOTS * STREAMS).reshape(SLOTS, STREAMS)
SHARD_OF = NUMBER % STREAMS // 2
PRIORITY = (1 + np.random.default_rng(2).random(NUMBER.shape) * 4) * 10.0**SHARD_OF
UNEVEN, WITH_EMPTY = [12, 12, 1, 0, 5, 2, 3, 9], [12, 7, 0, 0, 5, 2, 3, 9]


def filled(sampler, lengths):
    """Returns a buffer of numbers, and each number's chance by the definition."""
    held = np.arange(SLOTS)[:, None] < np.array(lengths)
    where = sharding("preferred")
    buffer = jreplay.init(0, NUMBER.size, streams=STREAMS, sampler=sampler, sharding=where)
    chance = np.zeros(NUMBER.shape)
    for shard in np.unique(SHARD_OF[held]):
        mine = held & (shard == SHARD_OF)
        mass = np.ones(mine.sum())
        if isinstance(sampler, jreplay.Prioritized):
            mass = (PRIORITY[mine] + sampler.eps) ** sampler.alpha
        elif isinstance(sampler, jreplay.Ranked):
            mass = stats.rankdata(-PRIORITY[mine]) ** -sampler.alpha
        chance[mine] = mass / mass.sum() / 4
    return jreplay.extend(buffer, NUMBER, mask=held, priority=PRIORITY), chance.reshape(-1)


@pytest.mark.parametrize("lengths", [UNEVEN, WITH_EMPTY], ids=["uneven", "one empty"])
@pytest.mark.parametrize(
    "sampler",
    [
        jreplay.Uniform(),
        jreplay.Prioritized(beta=1.0, normalize="none", stratified=False),
        jreplay.Ranked(beta=1.0, normalize="none", stratified=False),
    ],
    ids=lambda sampler: type(sampler).__name__,
)
def test_probabilities_are_true_and_weights_unbiased(sampler, lengths):
    buffer, chance = filled(sampler, lengths)
    batch = jax.device_get(jreplay.sample(buffer, KEY, 40_000))
    valid, held = batch.valid, chance > 0
    drawn = batch.data[valid]
    np.testing.assert_array_equal(valid, np.repeat(np.reshape(lengths, (4, 2)).any(1), 10_000))
    assert not batch.weight[~valid].any()
    assert not batch.probability[~valid].any()
    np.testing.assert_allclose(batch.probability[valid], chance[drawn], rtol=1e-5)
    np.testing.assert_allclose(batch.weight[valid], 1 / (held.sum() * chance[drawn]), rtol=1e-5)
    counts = np.bincount(drawn, minlength=len(chance))
    assert stats.chisquare(counts[held], 40_000 * chance[held]).pvalue > 1e-3
    estimates = batch.weight * batch.data
    assert abs(estimates.mean() - np.flatnonzero(held).mean()) < 4 * stats.sem(estimates)
    assert jreplay.stats(jreplay.update(buffer, batch.id, batch.weight)).stale_ids == 0


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_weights_are_normalized_over_all_shards(normalize):
    buffer, chance = filled(jreplay.Prioritized(beta=0.5, normalize=normalize), WITH_EMPTY)
    batch = jax.device_get(jreplay.sample(buffer, KEY, 8))
    drawn = chance[batch.data[batch.valid]]
    assert drawn.min() > chance[chance > 0].min()
    rarest = drawn.min() if normalize == "batch" else chance[chance > 0].min()
    np.testing.assert_allclose(batch.weight[batch.valid], (rarest / drawn) ** 0.5, rtol=1e-5)


def test_shards_draw_independently_and_without_replacement():
    buffer, _ = filled(jreplay.Uniform(replace=False), [SLOTS] * STREAMS)
    drawn = np.asarray(jreplay.sample(buffer, KEY, NUMBER.size).data)
    assert sorted(drawn) == list(range(NUMBER.size))
    assert len({tuple(rows) for rows in drawn.reshape(4, -1) // STREAMS}) == 4


def flat_buffer():
    """One item a stream, equal to its stream's index, and the ids of all eight in order."""
    sampler = jreplay.Prioritized(alpha=1.0, eps=0.0)
    buffer = jreplay.init(0, 8, streams=8, sampler=sampler, sharding=sharding("preferred"))
    buffer = jreplay.add(buffer, np.arange(8))
    batch = jax.device_get(jreplay.sample(buffer, KEY, 64))
    return buffer, batch.id[np.unique(batch.data, return_index=True)[1]]


def chances(buffer):
    batch = jax.device_get(jreplay.sample(buffer, KEY, 64))
    return batch.probability[np.unique(batch.data, return_index=True)[1]]


@pytest.mark.parametrize(
    "rows",
    [
        [7, 6, 5, 4, 3, 2, 1, 0],
        [6, 1, 6],
        5,
        [[0, 2, 4, 6], [1, 3, 5, 7]],
        [[7, 6, 5], [4, 3, 2], [1, 0, 0]],
    ],
    ids=str,
)
def test_ids_find_their_shards_in_any_order_shape_and_number(rows):
    (buffer, id), rows = flat_buffer(), np.array(rows)
    priority = 2.0 + np.arange(8)
    expected = np.where(np.isin(np.arange(8), rows), priority, 1)
    memory = jreplay.Memory.from_buffer(buffer)
    memory.update(id[rows], priority[rows])
    for updated in jreplay.update(buffer, id[rows], priority[rows]), memory.to_buffer():
        assert jreplay.stats(updated).stale_ids == 0
        np.testing.assert_array_equal(jreplay.entries(updated, id).priority, expected)
        in_shard = expected.reshape(4, 2).sum(axis=1).repeat(2)
        np.testing.assert_allclose(chances(updated) * 4, expected / in_shard, rtol=1e-6)
    stale = jreplay.update(jreplay.clear(buffer), id[rows], priority[rows])
    assert jreplay.stats(stale).stale_ids == rows.size


def test_the_default_priority_is_the_largest_of_any_shard():
    buffer, id = flat_buffer()
    buffer = jreplay.update(buffer, id, np.array([1.0] * 7 + [3.0]))
    buffer = jreplay.add(buffer, np.arange(8), mask=np.arange(8) == 0)
    np.testing.assert_allclose(chances(buffer) * 16, [3, 1, 2, 2, 2, 2, 1, 3], rtol=1e-6)


# Refusals


def test_what_does_not_divide_is_refused():
    for streams in ((), 6, (2, 4)):
        with pytest.raises(ValueError, match="streams must be a multiple of the 4 shards"):
            jreplay.init(0, 96, streams=streams, sharding=sharding("automatic"))
    for batch_size in (6, (4, 6)):
        with pytest.raises(ValueError, match="batch_size must be a multiple of the buffer's 4 sh"):
            jreplay.sample(flat_buffer()[0], KEY, batch_size)


def test_other_shardings_are_refused():
    mesh = sharding("both axes").mesh
    for spec in (P(), P(None, "data"), P("data", "model")):
        with pytest.raises(ValueError, match="must split the first stream axis and no other"):
            jreplay.init(0, 96, streams=(4, 2), sharding=NamedSharding(mesh, spec))
    for wrong in (mesh, P("data"), cpus()[0]):
        with pytest.raises(TypeError, match="sharding must be a NamedSharding"):
            jreplay.init(0, 96, streams=4, sharding=wrong)


def test_one_split_over_axes_of_two_types_is_refused():
    mesh = sharding("mixed axes").mesh
    with pytest.raises(ValueError, match="Give them one AxisType"):
        jreplay.init(0, 96, streams=4, sharding=NamedSharding(mesh, P(mesh.axis_names)))


@pytest.mark.skipif(HAS_EXPLICIT_MESHES, reason="this JAX has explicit meshes")
def test_an_old_jax_refuses_an_explicit_mesh_and_names_the_version():
    mesh = jax.make_mesh((4,), ("data",), devices=cpus(), axis_types=(AxisType.Explicit,))
    with pytest.raises(ValueError, match=r"explicit axes .* need JAX 0\.7\.2 or later"):
        jreplay.init(0, 96, streams=4, sharding=NamedSharding(mesh, P("data")))


def test_a_sharded_buffer_inside_shard_map_is_refused():
    mapped = functools.partial(shard_map, mesh=sharding("preferred").mesh, out_specs=P())
    with pytest.raises(ValueError, match="cannot be used inside shard_map"):
        jax.jit(mapped(jreplay.size, in_specs=P("data")))(flat_buffer()[0])


def test_a_plain_buffer_refuses_explicitly_split_arrays():
    buffer = jreplay.init(0.0, 8, streams=4, sampler=jreplay.Prioritized())
    split = jax.device_put(np.ones(4), sharding("explicit"))
    for call in (
        lambda: jreplay.add(buffer, split),
        lambda: jreplay.truncate(buffer, mask=split),
        lambda: jreplay.update(buffer, np.zeros((4, 2), np.uint32), split),
    ):
        with pytest.raises(ValueError, match=r"split over devices.*Pass sharding to init"):
            call()


# A plain buffer on each device


def shard_map_for(sampler):
    has_loops = isinstance(sampler, jreplay.Ranked) or sampler == jreplay.Uniform(replace=False)
    return shard_map_of_loops if has_loops else shard_map


def own_loop(options, data, key):
    """Makes a buffer and scans it through every verb that keeps its type."""
    buffer = jreplay.init(EXAMPLE, 24, streams=2, **options)

    def cycle(buffer, step):
        buffer = jreplay.truncate(jreplay.add(buffer, step), mask=step.action)
        batch = jreplay.sample(buffer, key, 4)
        buffer = jreplay.update(buffer, batch.id, batch.data.obs.reshape(4, -1).sum(1))
        return buffer, (batch, jreplay.stats(buffer))

    def life(buffer, _):
        buffer, results = lax.scan(cycle, buffer, data)
        buffer = jreplay.with_sampler(jreplay.resize(buffer, 24), options["sampler"])
        return jreplay.clear(buffer), results

    return lax.scan(life, buffer, length=2)[1]


@pytest.mark.parametrize(
    ("how", "view", "sampler", "when_full"),
    [
        ("automatic", jreplay.Sequences(2), SAMPLERS[1], jreplay.Overwrite()),
        ("preferred", jreplay.Transitions(n=2), SAMPLERS[2], jreplay.Overwrite()),
        ("automatic", jreplay.Items(), SAMPLERS[3], jreplay.Reject()),
        ("pmap", jreplay.Hindsight(2), SAMPLERS[0], jreplay.Overwrite()),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_buffer_on_each_device_behaves_as_one_alone(how, view, sampler, when_full):
    loop = functools.partial(own_loop, {"view": view, "sampler": sampler, "when_full": when_full})
    data, alone = steps(4, 15, 2), jax.jit(loop)
    expected = [alone(jax.tree.map(lambda x, i=i: x[i], data), KEY) for i in range(4)]
    if how == "pmap":
        got = jax.pmap(loop, in_axes=(0, None), devices=cpus())(data, KEY)
    else:

        def local(data):
            results = loop(jax.tree.map(lambda x: x[0], data), KEY)
            return jax.tree.map(lambda x: x[None], results)

        specs = {"in_specs": P("data"), "out_specs": P("data")}
        mapped = shard_map_for(sampler)(local, mesh=sharding(how).mesh, **specs)
        got = jax.jit(mapped)(jax.device_put(data, sharding(how)))
    assert_same(got, jax.tree.map(lambda *x: np.stack(x), *expected), rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        *({"sampler": sampler} for sampler in SAMPLERS),
        {"when_full": jreplay.Reservoir(np.zeros(2, np.uint32))},
    ],
    ids=str,
)
def test_the_paths_of_large_buffers_keep_their_types_inside_shard_map(options):
    """Only traced. The buffer varies along one mesh axis of two, and must stay so."""

    def make(_):
        return jreplay.init(0.0, 2**16, streams=64, **options)

    def cycle(buffer, items):
        buffer = jreplay.extend(jreplay.add(buffer, items[0]), items, priority=items)
        batch = jreplay.sample(buffer, KEY, 1100)
        buffer = jreplay.update(buffer, batch.id, batch.data)
        return jreplay.clear(buffer), jreplay.size(buffer)

    def local(stack, items):
        return lax.scan(cycle, jax.tree.map(lambda x: x[0], stack), items)[1]

    specs = {"in_specs": P("data"), "out_specs": P("data")}
    mapped = shard_map_for(options.get("sampler"))(local, mesh=sharding("both axes").mesh, **specs)
    sizes = jax.eval_shape(mapped, jax.eval_shape(jax.vmap(make), np.ones(2)), np.ones((2, 5, 64)))
    assert sizes.shape == (2,)


# The learner


def new_learner():
    return linear_learner(KEY, 3, optax.sgd(0.01, momentum=0.5), loss="squared")


@pytest.mark.parametrize("kind", ["automatic", "explicit", "one axis of two"])
def test_dqn_follows_the_unbiased_gradient_with_an_empty_shard(kind):
    where, learner = sharding(kind), new_learner()
    sampler = jreplay.Prioritized(alpha=1.0, beta=1.0, normalize="none")
    options = {"view": jreplay.Transitions(), "sampler": sampler, "sharding": where}
    buffer = jreplay.init(EXAMPLE, 400, streams=STREAMS, **options)
    mask = np.arange(SLOTS)[:, None] < np.array([12, 7, 2, 3, 0, 0, 0, 0])
    buffer = jreplay.extend(buffer, steps(SLOTS, STREAMS), mask=mask, priority=PRIORITY / 100)
    batch = jax.device_get(jreplay.sample(buffer, KEY, 16))
    learned, buffer, metrics = dqn.update(learner, buffer, KEY, 16)

    data, kernel = batch.data, np.asarray(learner.params["kernel"])
    q = (data.obs @ kernel)[np.arange(16), data.action]
    errors = data.reward + data.discount * (data.next_obs @ kernel).max(1) - q
    gradient = -data.obs.T @ (np.eye(2)[data.action] * (batch.weight * errors)[:, None]) / 16
    assert_same(learned.params["kernel"], kernel - 0.01 * gradient, rtol=1e-5)
    expected = [(batch.weight * errors**2 / 2).mean(), q[:8].mean(), abs(errors[:8]).mean()]
    assert_same([metrics.loss, metrics.q, metrics.td_error], expected, rtol=1e-5)
    assert_same(jreplay.stats(buffer).max_priority, abs(errors).max(), rtol=1e-5)
    assert_split(learned, NamedSharding(where.mesh, P()))


@on_both_meshes
def test_a_scanned_dqn_exchanges_gradients_and_no_experience(kind):
    @functools.partial(jax.jit, donate_argnums=0)
    def train(carry, data):
        def turn(carry, step):
            return dqn.update(carry[0], jreplay.add(carry[1], step), KEY, 64, min_size=24)[:2], None

        return lax.scan(turn, carry, data)[0]

    where = sharding(kind)
    options = {"view": jreplay.Transitions(), "sampler": jreplay.Prioritized(), "sharding": where}
    carry = new_learner(), jreplay.init(EXAMPLE, 800, streams=STREAMS, **options)
    data = jax.device_put(steps(6, STREAMS), NamedSharding(where.mesh, P(None, "data")))
    jreplay.assert_in_place(train, carry, data)
    # Scalars, the bias, the kernel, priorities and ids.
    assert set(collectives(train.lower(carry, data).compile())) == {1, 2, 6, 64, 2 * 64}
    assert train(carry, data)[0].updates == 4


@pytest.mark.parametrize("born", ["inside", "outside"])
def test_a_learner_on_each_device_learns_alone(born):
    def train(learner, data):
        def turn(carry, step):
            return dqn.update(carry[0], jreplay.add(carry[1], step), KEY, 2)[:2], None

        buffer = jreplay.init(EXAMPLE, 24, view=jreplay.Transitions())
        if born == "inside":
            return lax.scan(turn, (new_learner(), buffer), data)[0][0].params
        return dqn.update(learner, jreplay.extend(buffer, data), KEY, 2)[0].params

    data, alone, learner = steps(4 * 5), jax.jit(train), new_learner()
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    got = jax.jit(shard_map(train, mesh=sharding("automatic").mesh, **specs))(learner, data)
    each = [alone(learner, jax.tree.map(lambda x, i=i: x[i : i + 5], data)) for i in (0, 5, 10, 15)]
    assert_same(got, jax.tree.map(lambda *x: np.concatenate(x), *each), rtol=1e-5)
