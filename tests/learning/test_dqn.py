"""The learner, on a table of action values whose updates can be worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, serialization
from jax.sharding import AxisType

import jreplay
from jreplay import dqn
from tests.helpers.devices import over
from tests.helpers.laws import assert_follows
from tests.helpers.networks import linear_learner, needs_nnx, nnx
from tests.helpers.pytrees import pointers, types
from tests.helpers.setups import strict
from tests.helpers.versions import (
    set_mesh,
)

pytestmark = pytest.mark.usefixtures("exact_products")

KEY = jax.random.key(0)
SGD = optax.sgd(0.5)
ADAM = optax.adam(0.1)
FIXED = {"rngs": (), "mutable": ()}
# Observations are one-hot, so a linear network is a table [state, action].
ONLINE = np.float32([[1, 2], [6, 4], [0, 0]])
TARGET = np.float32([[0, 0], [8, 20], [0, 0]])
STATES = np.eye(3, dtype=np.float32)
STEP = jreplay.Step(
    obs=STATES[0], action=1, reward=3.0, next_obs=STATES[1], terminated=False, truncated=False
)


def table(optimizer=SGD, **options):
    variables = {"params": {"kernel": ONLINE}}
    learner = dqn.init(linen.Dense(2, use_bias=False), optimizer, variables=variables, **options)
    return learner.replace(target_params={"kernel": jnp.asarray(TARGET)})


def holding(*steps, sampler=jreplay.Uniform(), priorities=None, n=1):
    buffer = jreplay.init(STEP, 8, view=jreplay.Transitions(n=n, gamma=0.5), sampler=sampler)
    for step, priority in zip(steps, priorities or [None] * len(steps), strict=True):
        buffer = jreplay.add(buffer, step, priority=priority)
    return buffer


def learn(learner, buffer, **options):
    return dqn.update(learner, buffer, KEY, 4, **{"min_size": 1} | options)


def assert_equal(got, expected):
    jax.tree.map(np.testing.assert_array_equal, got, expected)


@pytest.mark.parametrize(
    ("double", "flags", "target"),
    [
        (True, {}, 3 + 0.5 * 8),
        (False, {}, 3 + 0.5 * 20),
        (True, {"truncated": True}, 3 + 0.5 * 8),
        (True, {"terminated": True}, 3),
        (True, {"terminated": True, "truncated": True}, 3),
    ],
)
def test_one_update_by_hand(double, flags, target):
    learner, _, metrics = learn(
        table(double=double, loss="squared"), holding(STEP.replace(**flags))
    )
    error = target - 2
    assert_equal(learner.params["kernel"] - ONLINE, [[0, 0.5 * error], [0, 0], [0, 0]])
    assert metrics.replace(grad_norm=float(metrics.grad_norm)) == dqn.Metrics(
        loss=error**2 / 2, q=2, td_error=error, grad_norm=pytest.approx(error), learned=True
    )


def test_a_truncated_window_bootstraps_from_the_final_observation_not_the_reset():
    first = STEP.replace(next_obs=STATES[2])
    second = STEP.replace(obs=STATES[2], reward=2.0, truncated=True)
    buffer = holding(first, second, STEP, n=3, sampler=jreplay.Uniform(replace=False))
    learner, _, metrics = learn(table(loss="squared"), buffer)
    errors = np.array([3 + 0.5 * 2 + 0.25 * 8 - 2, 2 + 0.5 * 8 - 0])
    # Two of the four rows are not valid, and count for nothing.
    assert metrics.loss == np.mean(errors**2 / 2)
    assert_equal((learner.params["kernel"] - ONLINE)[::2, 1], 0.5 * errors / 2)


@pytest.mark.parametrize(("reward", "loss", "slope"), [(2.5, 0.125, 0.5), (-3.0, 4.5, -1)])
def test_the_huber_loss(reward, loss, slope):
    learner, _, metrics = learn(table(), holding(STEP.replace(reward=reward, terminated=True)))
    assert (metrics.loss, learner.params["kernel"][0, 1]) == (loss, 2 + 0.5 * slope)


def test_weights_scale_the_loss_and_errors_become_priorities():
    steps = STEP.replace(terminated=True), STEP.replace(action=0, reward=-3.0, terminated=True)
    sampler = jreplay.Prioritized(alpha=1, eps=0)
    buffer = holding(*steps, sampler=sampler, priorities=[3.0, 1.0])
    # Four strata draw the first step three times. Its error is 1, and the other's is -4.
    learner, buffer, metrics = learn(table(loss="squared"), buffer, beta=1.0)
    assert metrics.loss == pytest.approx((3 * (1 / 3) * 0.5 + 8) / 4)
    np.testing.assert_allclose(learner.params["kernel"][0], [1 - 0.5 * 4 / 4, 2 + 0.5 / 4], 1e-6)
    batch = jreplay.sample(buffer, KEY, 5)
    np.testing.assert_allclose(batch.probability, np.where(batch.data.action == 1, 0.2, 0.8), 1e-6)


@pytest.mark.parametrize(("options", "tau"), [({}, 0.005), ({"tau": 0.25}, 0.25)])
def test_polyak_averaging(options, tau):
    learner, _, _ = learn(table(**options), holding(STEP))
    expected = tau * np.asarray(learner.params["kernel"]) + (1 - tau) * TARGET
    np.testing.assert_allclose(learner.target_params["kernel"], expected, rtol=1e-6)


def test_periodic_copies_count_only_updates_that_learned():
    learner, buffer, expected = table(target_period=3), holding(STEP), TARGET
    learner, _, _ = learn(learner, buffer, min_size=2)
    for turn in range(1, 8):
        learner, _, _ = learn(learner, buffer)
        expected = learner.params["kernel"] if turn % 3 == 0 else expected
        assert_equal((learner.target_params["kernel"], learner.updates), (expected, turn))


@pytest.mark.parametrize(("stored", "min_size"), [(0, 0), (0, None), (3, None), (4, 5)])
def test_nothing_changes_before_min_size(stored, min_size):
    before = table(ADAM), holding(*[STEP] * stored, sampler=jreplay.Prioritized())
    *after, metrics = learn(*before, min_size=min_size)
    assert_equal(tuple(after), before)
    assert not metrics.learned and np.isfinite(metrics.loss)


def test_a_full_batch_is_enough_by_default():
    buffer = holding(*[STEP] * 4, sampler=jreplay.Prioritized())
    assert learn(table(ADAM), buffer, min_size=None)[2].learned


def test_a_transform_changes_what_is_learned():
    def clipped(data):
        return data.replace(reward=jnp.clip(data.reward, -1, 1))

    assert learn(table(), holding(STEP), transform=clipped)[2].td_error == 1 + 0.5 * 8 - 2


@pytest.mark.parametrize(
    "sampler",
    [jreplay.Uniform(), jreplay.Uniform(replace=False), jreplay.Prioritized(), jreplay.Ranked()],
    ids=repr,
)
def test_every_sampler_finds_the_true_values_of_a_chain(sampler):
    # Action 1 moves on, and pays 1 on leaving state 1. Action 0 ends the episode unpaid.
    moves = [(0, 0, 0.0, 2), (0, 1, 0.0, 1), (1, 1, 1.0, 2), (1, 0, 0.0, 2)]
    steps = [
        STEP.replace(obs=STATES[s], action=a, reward=r, next_obs=STATES[to], terminated=to == 2)
        for s, a, r, to in moves
    ]

    def turn(carry, key):
        return dqn.update(*carry, key, 4)[:2], None

    carry = table(tau=0.5), holding(*steps, sampler=sampler)
    (learner, _), _ = jax.lax.scan(turn, carry, jax.random.split(KEY, 1000))
    np.testing.assert_allclose(dqn.q_values(learner, STATES[:2]), [[0, 0.5], [0, 1]], atol=1e-3)


def test_vmap_equals_separate_learners():
    buffers = [holding(STEP), holding(), holding(STEP.replace(reward=-9.0))]
    taus = np.float32([0.1, 0.2, 0.3])
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), *buffers)
    together = jax.jit(jax.vmap(lambda tau, buffer: learn(table(tau=tau), buffer)))(taus, stack)
    apart = [learn(table(tau=tau), buffer) for tau, buffer in zip(taus, buffers, strict=True)]
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *apart)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), together, expected)
    with pytest.raises(ValueError, match=r"stack of learners .* jax\.vmap"):
        dqn.q_values(together[0], STATES)


def awkward(seed):
    class Awkward(nnx.Module):
        """Has statistics, random state, a tied layer and a weakly typed parameter."""

        def __init__(self, rngs):
            self.first = self.again = nnx.Linear(3, 3, rngs=rngs)
            self.norm = nnx.BatchNorm(3, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.offset = nnx.Param(jnp.array(0.5))

        def __call__(self, x):
            return self.again(self.dropout(self.norm(self.first(x))))[:, :2] + self.offset[...]

    return Awkward(nnx.Rngs(seed))


class Scaled(linen.Module):
    """Has statistics, and attributes that can be neither hashed nor compared."""

    widths: list
    scale: np.ndarray

    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=True)(x * self.scale[None])
        return linen.Dense(self.widths[0])(x)


def test_an_nnx_network_learns_in_a_donating_loop_and_the_original_is_untouched():
    network = awkward(0)
    learner = dqn.init(network, ADAM, **FIXED)
    buffer = holding(STEP.replace(terminated=True))
    assert len(set(pointers(learner))) == len(pointers(learner))
    start, step = types(learner), jax.jit(learn, donate_argnums=(0, 1))
    first = dqn.q_values(learner, STATES)
    for _ in range(150):
        learner, buffer, _ = step(learner, buffer)
        assert types(learner) == start
    assert dqn.q_values(learner, STATES)[0, 1] == pytest.approx(3, abs=0.05)
    for module, expected in (
        (network, first),
        (dqn.network(learner), dqn.q_values(learner, STATES)),
    ):
        module.eval()
        np.testing.assert_allclose(module(STATES), expected, atol=1e-5)


def test_a_network_with_random_state_goes_through_flax_serialization():
    saved, other = awkward(0), awkward(1)
    data = serialization.to_bytes(dqn.init(saved, ADAM, **FIXED))
    restored = dqn.network(serialization.from_bytes(dqn.init(other, ADAM, **FIXED), data))
    (key,), (expected,) = (jax.tree.leaves(nnx.state(m, nnx.RngKey)) for m in (restored, saved))
    assert key == expected
    assert_equal(restored.first.kernel[...], saved.first.kernel[...])


def test_linen_networks_that_differ_in_an_array_are_told_apart():
    variables = Scaled([2], np.ones(3)).init(KEY, STATES)
    for scale in (1.0, 2.0):
        network = Scaled([2], np.full(3, scale))
        learner, _, _ = learn(dqn.init(network, SGD, variables=variables, **FIXED), holding(STEP))
        expected = network.apply(dqn.network(learner), STATES)
        np.testing.assert_allclose(dqn.q_values(learner, STATES), expected, atol=1e-5)
        assert_equal(dqn.network(learner)["batch_stats"], variables["batch_stats"])


@pytest.mark.parametrize("x64", [False, True])
def test_strict_promotion_keeps_the_types_of_the_state(x64):
    def run():
        # Optax's Adam does not itself run under strict promotion.
        before = table(optax.sgd(0.1, 0.9)), holding(STEP, sampler=jreplay.Prioritized())
        q = dqn.q_values(before[0], STATES[:1])
        dqn.epsilon_greedy(KEY, q, np.array([0.1]))
        dqn.q_targets(q, jreplay.sample(before[1], KEY, 1).data, q.astype(jnp.bfloat16))
        return before, learn(*before)[:2]

    with strict(x64):
        before, after = jax.eval_shape(run)
        assert types(after) == types(before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: table(optax.adam), "optimizer must be an Optax optimizer"),
        (lambda: table(tau=0.1, target_period=5), "not both"),
        (lambda: table(tau=2), "tau must be from 0 to 1"),
        (lambda: table(loss="mse"), "loss must be one of 'huber', 'squared'"),
        pytest.param(
            lambda: dqn.init(jnp.tanh, SGD), "must be a Flax NNX or Linen module", marks=needs_nnx
        ),
        (lambda: dqn.init(linen.Dense(2), SGD), r"needs variables=network\.init"),
        (lambda: dqn.init(nnx.Dropout(0.5), SGD), "has no parameters"),
        (lambda: dqn.init(nnx.Dropout(0.5), SGD, variables={}), "variables is for Linen"),
        (lambda: learn(table(), holding(), min_size=9), "learning would never start"),
        (lambda: learn(table(), jreplay.init(STEP, 8)), "learns from Transitions, got a Step"),
        (lambda: learn(holding(), table()), "learner must be a Learner"),
        (
            lambda: dqn.q_values(
                dqn.init(nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), lambda q: (q, q)), SGD),
                STATES,
            ),
            r"must return one array \[B, actions\], got a tuple",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("q", "law"),
    [
        ([0, 5, 1, 2], [0.1, 0.7, 0.1, 0.1]),
        ([-np.inf, -3e38, -np.inf, 2], [0, 0.2, 0, 0.8]),
        ([np.nan] * 4, [0.7, 0.1, 0.1, 0.1]),
    ],
)
def test_epsilon_greedy_follows_its_law(q, law):
    actions = np.asarray(dqn.epsilon_greedy(KEY, np.tile(q, (2, 5000, 1)), 0.4))
    assert (actions.shape, actions.dtype) == ((2, 5000), np.int32)
    possible = np.flatnonzero(law)
    assert np.isin(actions, possible).all()
    assert_follows(np.searchsorted(possible, actions), np.array(law)[possible])


def test_epsilon_may_differ_by_row():
    q = np.tile([0.0, 1.0], (200, 1))
    actions = np.asarray(dqn.epsilon_greedy(jax.random.PRNGKey(0), q, [0, 1] * 100))
    assert actions[::2].all() and 30 < actions[1::2].sum() < 70
    assert dqn.epsilon_greedy(KEY, [1.0, 3.0, 3.0], 0) == 1


@pytest.mark.parametrize(
    ("q", "epsilon", "message"),
    [
        (1.0, 0.1, r"q must have shape \[\.\.\., actions\]"),
        (ONLINE, 1.5, "epsilon must be from 0 to 1"),
        (ONLINE, np.array([0, 10, 0.5]), "epsilon must be from 0 to 1"),
        (ONLINE, np.zeros(2), r"a scalar or have shape \(3,\)"),
        (ONLINE, optax.constant_schedule(0.1), "Call the schedule"),
    ],
)
def test_bad_arguments_of_epsilon_greedy(q, epsilon, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dqn.epsilon_greedy(KEY, q, epsilon)


TRANSITION = jreplay.Transition(
    obs=None,
    action=np.array([1, 0, 0]),
    reward=np.array([1.0, 2.0, 3.0]),
    discount=np.array([0.5, 0.25, 0.0]),
    next_obs=None,
    steps=np.array([1, 2, 1]),
)
NEXT = np.array([[2, 5], [8, 4], [7, 7]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_q_targets_by_hand(dtype):
    q, next_q = jnp.asarray(ONLINE, dtype), jnp.asarray(NEXT, dtype)
    assert dqn.q_targets(q, TRANSITION, next_q).tolist() == [[1, 3.5], [4, 4], [3, 0]]
    double = dqn.q_targets(q, TRANSITION, next_q, next_q_online=-next_q)
    assert double.tolist() == [[1, 2], [3, 4], [3, 0]]


def test_a_terminal_state_needs_no_legal_action():
    assert dqn.q_targets(ONLINE, TRANSITION, np.full((3, 2), -np.inf))[2].tolist() == [3, 0]


def test_no_gradient_flows_through_q_targets():
    def total(q, next_q, reward):
        return dqn.q_targets(q, TRANSITION.replace(reward=reward), next_q).sum()

    assert not any(map(np.any, jax.grad(total, (0, 1, 2))(ONLINE, TARGET, np.ones(3))))


@pytest.mark.parametrize("action", [2, -1])
def test_an_action_out_of_range_is_never_passed_over(action):
    transition = TRANSITION.replace(action=np.array([1, action, 0]))
    with pytest.raises(ValueError, match=f"action must be from 0 to 1 .* got {action}"):
        dqn.q_targets(ONLINE, transition, NEXT)
    traced = jax.jit(dqn.q_targets)(ONLINE, transition, NEXT)
    assert np.isnan(traced).all(axis=1).tolist() == [False, True, False]
    assert np.isnan(learn(table(), holding(STEP.replace(action=action)))[2].loss)


@pytest.mark.parametrize(
    ("changes", "next_q", "message"),
    [
        ({}, NEXT[:, :1], r"next_q must have the shape of q, \(3, 2\)"),
        ({"reward": np.ones((3, 1))}, NEXT, r"reward must have shape \(3,\)"),
        ({"action": np.ones(3)}, NEXT, "action must be an integer"),
    ],
)
def test_bad_arguments_of_q_targets(changes, next_q, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dqn.q_targets(ONLINE, TRANSITION.replace(**changes), next_q)


def _one_step_buffer(capacity=100):
    obs = np.ones(2, np.float32)
    step = jreplay.Step(
        obs=obs, action=0, reward=1.0, next_obs=obs, terminated=True, truncated=False
    )
    return jreplay.add(jreplay.init(step, capacity, view=jreplay.Transitions()), step)


def test_a_min_size_that_only_the_capacity_reaches_is_refused():
    learner = linear_learner(KEY, 2, optax.sgd(0.1))
    with pytest.raises(ValueError, match="size is at most 3"):
        dqn.update(learner, _one_step_buffer(4), jax.random.key(0), 4)


def test_polyak_averaging_of_bfloat16_parameters_does_not_stall():
    learner = linear_learner(KEY, 2, optax.sgd(0.0), jnp.bfloat16, tau=0.001)
    buffer = _one_step_buffer()
    learner = learner.replace(target_params=jax.tree.map(lambda x: x / 2, learner.target_params))

    def step(learner, key):
        return dqn.update(learner, buffer, key, 1)[0], None

    learner, _ = jax.lax.scan(step, learner, jax.random.split(jax.random.key(0), 2000))
    expected = np.asarray(learner.params["kernel"], np.float32) * (1 - 0.5 * 0.999**2000)
    np.testing.assert_allclose(learner.target_params["kernel"], expected, rtol=1e-3)


def test_gradients_can_be_accumulated():
    learner = linear_learner(KEY, 2, optax.MultiSteps(optax.sgd(0.1), 2))
    biases = []
    for _ in range(2):
        learner = dqn.update(learner, _one_step_buffer(), jax.random.key(0), 1)[0]
        biases.append(learner.params["bias"][0])
    assert biases[0] == 0 != biases[1]


def test_epsilon_greedy_takes_values_split_over_an_explicit_mesh():
    q = np.eye(4, dtype=np.float32)[::-1]
    split = over(4, AxisType.Explicit)
    with set_mesh(split.mesh):
        action = dqn.epsilon_greedy(jax.random.key(0), jax.device_put(q, split), 0.0)
    assert action.tolist() == [3, 2, 1, 0]
