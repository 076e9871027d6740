"""Training loops in the shapes that users of PureJaxRL, Stoix and JaxMARL give them.

Each takes a buffer, a parameter and a key, and returns the first two anew. `LOOPS` has them by
name, each with a function that makes its buffer.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import jreplay
import jreplay.flashbax as fbx

STREAMS, BATCH, TURNS = 8, 32, 12
LOOPS = {}


def env_step(w, t, *time):
    """Stands in for environments whose actions depend on the parameter."""
    lead = (*time, STREAMS)
    obs = jnp.sin(w * t + jnp.arange(16.0)) * jnp.ones((*lead, 16))
    done = jnp.broadcast_to((t + jnp.arange(STREAMS)) % 50 == 0, lead)
    action = (obs[..., 0] > 0).astype(jnp.int32)
    return jreplay.Step(
        obs=obs,
        action=action,
        reward=obs[..., 1],
        next_obs=obs + 1,
        terminated=done,
        truncated=done & (action == 0),
    )


def example():
    return jax.tree.map(lambda x: x[0], env_step(0.0, 0))


def native(view=jreplay.Transitions(n=3), sampler=jreplay.Prioritized()):
    return lambda capacity: jreplay.init(
        example(), capacity, streams=STREAMS, view=view, sampler=sampler
    )


def errors_of(data, w):
    """Every leaf that was drawn feeds the result."""
    rows = [x.reshape(len(x), -1).astype(jnp.float32).mean(axis=1) for x in jax.tree.leaves(data)]
    return jnp.cos(w * sum(rows))


def learn(buffer, w, key, size=BATCH):
    batch = jreplay.sample(buffer, key, size)
    errors = errors_of(batch.data, w)
    return jreplay.update(buffer, batch.id, errors), w + 1e-3 * jnp.mean(batch.weight * errors)


def skip(buffer, w, key):
    return buffer, w


def loop(make=native(), seeds=None, **options):
    """Registers a turn `(buffer, w, t, key) -> (buffer, w)`, scanned with these options."""

    def register(turn):
        def run(buffer, w, key):
            def body(carry, t):
                return turn(*carry, t, jax.random.fold_in(key, t)), None

            return lax.scan(body, (buffer, w), jnp.arange(TURNS), **options)[0]

        def run_seeds(buffers, w, key):
            buffers, ws = jax.vmap(run, (0, None, 0))(buffers, w, jax.random.split(key, seeds))
            return buffers, ws.mean()

        def make_seeds(capacity):
            return jax.vmap(lambda: make(capacity // seeds), axis_size=seeds)()

        LOOPS[turn.__name__] = (make_seeds, run_seeds) if seeds else (make, run)
        return turn

    return register


@loop()
def plain(buffer, w, t, key):
    return learn(jreplay.add(buffer, env_step(w, t)), w, key)


@loop()
def two_adds(buffer, w, t, key):
    return plain(jreplay.add(buffer, env_step(w, -t)), w, t, key)


@loop(unroll=2)
def unrolled(buffer, w, t, key):
    return plain(buffer, w, t, key)


@loop()
def learning_under_cond(buffer, w, t, key):
    buffer = jreplay.add(buffer, env_step(w, t))
    return lax.cond(jreplay.size(buffer) > 16, learn, skip, buffer, w, key)


@loop(unroll=2)
def large_batches_under_cond(buffer, w, t, key):
    """So many updates at once make a CPU's tree recompute its top levels whole."""
    buffer, learn_more = jreplay.add(buffer, env_step(w, t)), functools.partial(learn, size=256)
    return lax.cond(jreplay.size(buffer) > 16, learn_more, skip, buffer, w, key)


@loop()
def add_then_truncate(buffer, w, t, key):
    buffer = jreplay.add(buffer, env_step(w, t))
    return learn(jreplay.truncate(buffer, mask=jnp.arange(STREAMS) == t), w, key)


@loop()
def truncate_then_add(buffer, w, t, key):
    return plain(jreplay.truncate(buffer, mask=jnp.arange(STREAMS) == t), w, t, key)


@loop()
def learn_then_add(buffer, w, t, key):
    buffer, learned = learn(buffer, w, key)
    return jreplay.add(buffer, env_step(w, t)), learned


@loop()
def two_updates(buffer, w, t, key):
    return learn(*plain(buffer, w, t, key), jax.random.fold_in(key, 1))


@loop()
def two_batches_then_one_update(buffer, w, t, key):
    buffer = jreplay.add(buffer, env_step(w, t))
    batches = [jreplay.sample(buffer, key, BATCH) for key in jax.random.split(key)]
    batch = jax.tree.map(lambda *parts: jnp.concatenate(parts), *batches)
    return jreplay.update(buffer, batch.id, errors_of(batch.data, w)), w


def epochs(learn, buffer, w, key):
    keys = jax.random.split(key, 4)
    return lax.scan(lambda carry, key: (learn(*carry, key), None), (buffer, w), keys)[0]


@loop()
def rollout_then_epochs(buffer, w, t, key):
    return epochs(learn, jreplay.extend(buffer, env_step(w, t, 4)), w, key)


@loop()
def adds_in_a_scan_then_learn(buffer, w, t, key):
    buffer = lax.fori_loop(0, 4, lambda i, b: jreplay.add(b, env_step(w, t + i)), buffer)
    return learn(buffer, w, key)


@loop()
def epochs_under_cond(buffer, w, t, key):
    buffer = jreplay.extend(buffer, env_step(w, t, 4))
    return lax.cond(t % 4 > 0, functools.partial(epochs, learn), skip, buffer, w, key)


@loop()
def add_under_cond(buffer, w, t, key):
    return learn(lax.cond(w > 0, jreplay.add, lambda b, _: b, buffer, env_step(w, t)), w, key)


@loop()
def masked_add_and_update(buffer, w, t, key):
    buffer = jreplay.add(buffer, env_step(w, t), mask=jnp.arange(STREAMS) != t)
    batch = jreplay.sample(buffer, key, BATCH)
    errors = lax.cond(t % 4 > 0, errors_of, lambda *_: jnp.zeros(BATCH), batch.data, w)
    return jreplay.update(buffer, batch.id, errors, mask=t % 4 > 0), w


@loop()
def logging_between_the_calls(buffer, w, t, key):
    buffer = jreplay.add(buffer, env_step(w, t))
    stats = jreplay.stats(buffer)
    buffer, w = learn(buffer, w, key)
    return buffer, w + 1e-9 * stats.size * stats.max_priority * jreplay.is_full(buffer)


@loop()
def rewards_written_back(buffer, w, t, key):
    buffer = jreplay.add(buffer, env_step(w, t))
    batch = jreplay.sample(buffer, key, BATCH)
    errors = errors_of(batch.data, w)
    return jreplay.update(
        jreplay.rewrite(buffer, batch.id, {"reward": errors}), batch.id, errors
    ), w


@loop(native(jreplay.Sequences(8, burn_in=2, stride=4)))
def sequences_with_two_adds(buffer, w, t, key):
    return two_adds(buffer, w, t, key)


@loop(native(jreplay.Sequences(200)), seeds=2)
def seeds_with_long_sequences(buffer, w, t, key):
    return add_then_truncate(buffer, w, t, key)


def with_nibbles(step):
    return step.replace(extras=step.action.astype(jnp.int4))


@loop(lambda capacity: jreplay.init(with_nibbles(example()), capacity, streams=STREAMS))
def four_bit_integers(buffer, w, t, key):
    return learn(jreplay.add(buffer, with_nibbles(env_step(w, t))), w, key)


@loop(native(sampler=jreplay.Uniform()))
def uniform_with_two_adds(buffer, w, t, key):
    return two_adds(buffer, w, t, key)


@loop(native(sampler=jreplay.Uniform()), unroll=2)
def uniform_unrolled(buffer, w, t, key):
    return plain(buffer, w, t, key)


@loop(native(jreplay.Items(), jreplay.Prioritized(normalize="buffer", initial="max_stored")))
def items_with_two_adds_and_three_trees(buffer, w, t, key):
    return two_adds(buffer, w, t, key)


@loop(seeds=2)
def seeds_with_two_adds(buffer, w, t, key):
    return two_adds(buffer, w, t, key)


@loop(lambda capacity: native()(4 * capacity), seeds=2)
def seeds_with_large_batches(buffer, w, t, key):
    """In a smaller buffer, the tree's nodes would be too few for a copy of them to count."""
    return learn(jreplay.add(buffer, env_step(w, t)), w, key, size=256)


@loop(seeds=2)
def seeds_with_a_cond_on_the_step(buffer, w, t, key):
    return lax.cond(t > 2, learn, skip, jreplay.add(buffer, env_step(w, t)), w, key)


def drop_in(capacity):
    return fbx.make_prioritised_trajectory_buffer(STREAMS, BATCH, 3, 1, 3, max_size=capacity)


def drop_in_state(capacity):
    return drop_in(capacity).init(example())


def drop_in_learn(state, w, key):
    replay = drop_in(state.buffer.capacity)
    drawn = replay.sample(state, key)
    errors = errors_of(drawn.experience, w)
    w += 1e-3 * jnp.mean(errors * (drawn.probabilities + 1e-9) ** -0.4)
    return replay.set_priorities(state, drawn.indices, errors), w


def drop_in_add(state, w, t, steps):
    rollout = jax.tree.map(lambda x: x.swapaxes(0, 1), env_step(w, t, steps))
    return drop_in(state.buffer.capacity).add(state, rollout)


@loop(drop_in_state)
def drop_in_under_cond(state, w, t, key):
    state = drop_in_add(state, w, t, 1)
    can_sample = drop_in(state.buffer.capacity).can_sample(state)
    return lax.cond(can_sample, drop_in_learn, skip, state, w, key)


@loop(drop_in_state, seeds=2)
def drop_in_rollout_then_epochs(state, w, t, key):
    return epochs(drop_in_learn, drop_in_add(state, w, t, 4), w, key)


@loop(drop_in_state)
def drop_in_learn_then_add(state, w, t, key):
    state, learned = drop_in_learn(state, w, key)
    return drop_in_add(state, w, t, 1), learned
