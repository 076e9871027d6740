"""Distributions of returns, against cases worked out by hand and against RLax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jreplay import dqn
from tests.helpers.tables import KEY, assert_close, change, moves, tabular

pytestmark = pytest.mark.usefixtures("exact_products")

ATOMS = dqn.Categorical(3, -2, 2)
# The next state's actions are worth 0.5 * -2 + 0.25 * 2 = -0.5 and 0.2 * -2 + 0.5 * 2 = 0.6.
LOGITS = np.log([[[1, 1, 1], [1, 1, 1]], [[0.5, 0.25, 0.25], [0.2, 0.3, 0.5]]])
QUANTILES = [[[0, 2], [9, 9]], [[1, 5], [-8, 8]]]


@pytest.mark.parametrize(
    ("reward", "discount", "next_legal", "projected"),
    [
        pytest.param(0, 1, True, [0.2, 0.3, 0.5], id="exactly on the atoms"),
        # The atoms move to -0.5, 0.5 and 1.5.
        pytest.param(0.5, 0.5, True, [0.05, 0.15 + 0.225 + 0.125, 0.075 + 0.375], id="between"),
        pytest.param(3, 1, True, [0, 0.1, 0.9], id="clipped above"),
        pytest.param(-50, 1, True, [1, 0, 0], id="clipped below"),
        pytest.param(-0.5, 0, True, [0.25, 0.75, 0], id="terminal"),
        pytest.param(0, 1, [True, False], [0.5, 0.25, 0.25], id="the best action is illegal"),
        pytest.param(1, 1, False, [0, 0.5, 0.5], id="no action is legal"),
    ],
)
def test_the_projection_by_hand(reward, discount, next_legal, projected):
    before = tabular(LOGITS, head=ATOMS)
    after, priority, metrics = dqn.learn(
        before, moves([0], reward, discount, next_legal=next_legal), KEY
    )
    # The gradient of a cross-entropy by the logits is the prediction minus the target.
    expected = np.zeros((2, 2, 3))
    expected[0, 0] = np.subtract(projected, 1 / 3)
    assert_close(change(before, after)["table"], expected)
    assert_close(metrics.loss, np.log(3))
    assert_close(priority, [sum(p * np.log(3 * p) for p in projected if p)])


@pytest.mark.parametrize(
    ("discount", "next_legal", "loss", "slopes"),
    [
        # The targets are 0.5 and 2.5. The quantile 0, at level 1/4, errs by 0.5 and 2.5, and the
        # quantile 2, at level 3/4, by -1.5 and 0.5.
        (0.5, True, (0.125 + 2) / 8 + (1 + 3 * 0.125) / 8, [(0.5 + 1) / 8, (-1 + 3 * 0.5) / 8]),
        # Both targets are 0, so only the second quantile errs, by -2.
        (0.0, True, 1.5 / 4, [0, -1 / 4]),
        (0.5, False, 1.5 / 4, [0, -1 / 4]),
        # The targets are -4 and 4.
        (0.5, [False, True], (3 * 3.5 + 3.5) / 8 + (5.5 + 3 * 1.5) / 8, [-2 / 8, 2 / 8]),
    ],
)
def test_the_quantile_loss_by_hand(discount, next_legal, loss, slopes):
    before = tabular(QUANTILES, head=dqn.Quantiles(2))
    batch = moves([0], 0, discount, next_legal=next_legal)
    after, priority, metrics = dqn.learn(before, batch, KEY)
    assert_close(change(before, after)["table"], [[slopes, [0, 0]], [[0, 0], [0, 0]]])
    assert_close((metrics.loss, priority, metrics.q), (loss, [loss], 1))


@pytest.mark.parametrize(
    ("head", "table", "means"),
    [(ATOMS, LOGITS, [-0.5, 0.6]), (dqn.Quantiles(2), QUANTILES, [3, 0])],
)
def test_q_values_are_means_and_keep_the_mark_of_an_illegal_action(head, table, means):
    obs = {"state": np.float32([[0, 1], [0, 1]]), "legal": np.bool_([[1, 1], [0, 1]])}
    assert_close(dqn.q_values(tabular(table, head=head), obs), [means, [-np.inf, means[1]]])


@pytest.mark.long
# RLax and its dependencies use names that are deprecated.
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("head", [dqn.Categorical(11, -3, 4), dqn.Quantiles(11)], ids=repr)
def test_losses_and_gradients_agree_with_rlax(head, double, rng):
    rlax = pytest.importorskip("rlax")
    rows, atoms, levels = 32, jnp.linspace(-3, 4, 11), (jnp.arange(11) + 0.5) / 11
    online, target = rng.normal(0, 2, (2, 2 * rows, 3, 11)).astype(np.float32)
    discount = rng.choice([0, 0.5, 0.99, 1], rows)
    action, reward, weight = rng.integers(3, size=rows), rng.normal(0, 2, rows), rng.random(rows)
    batch = moves(action, reward, discount, actions=3, weight=weight)

    def row_loss(now, action, reward, discount, future, chooser):
        if isinstance(head, dqn.Quantiles):
            return rlax.quantile_q_learning(
                now, levels, action, reward, discount, chooser, future, huber_param=1.0
            )
        return rlax.categorical_double_q_learning(
            atoms, now, action, reward, discount, atoms, future, jax.nn.softmax(chooser) @ atoms
        )

    def objective(table):
        tables = table[:rows], target[rows:], (online if double else target)[rows:]
        if isinstance(head, dqn.Quantiles):  # RLax puts the quantiles before the actions.
            tables = [x.swapaxes(1, 2) for x in tables]
        data = batch.data
        losses = jax.vmap(row_loss)(tables[0], action, data.reward, data.discount, *tables[1:])
        return jnp.mean(batch.weight * losses), losses

    (loss, losses), grads = jax.jit(jax.value_and_grad(objective, has_aux=True))(online)
    before = tabular(online, target, head=head, double=double)
    after, priority, metrics = dqn.learn(before, batch, KEY)
    assert_close((metrics.loss, change(before, after)["table"]), (loss, -grads), atol=1e-6)
    if isinstance(head, dqn.Quantiles):
        assert_close(priority, losses)


def test_the_online_network_chooses_and_the_target_network_gives_the_distribution():
    before = tabular(LOGITS[:, ::-1], LOGITS, head=ATOMS)
    after, _, _ = dqn.learn(before, moves([0], 0, 1), KEY)
    assert_close(change(before, after)["table"][0, 0] + 1 / 3, [0.5, 0.25, 0.25])


def learn_once(table, **options):
    dqn.learn(tabular(table, **options), moves([0], 0, 1), KEY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dqn.Categorical(1, 0, 1), "atoms must be"),
        (lambda: dqn.Categorical(51, 10, -10), "low must be below high"),
        (lambda: dqn.Categorical(51, 0, np.inf), "both finite"),
        (lambda: dqn.Categorical(51, "0", 1), "low must be a Python number"),
        (lambda: dqn.Quantiles(0), "number must be"),
        (lambda: tabular(LOGITS, head="c51"), r"head must be dqn\.Categorical"),
        (lambda: tabular(LOGITS, head=ATOMS, loss="squared"), "brings its own loss"),
        (lambda: tabular(LOGITS, head=ATOMS, mixer="sum"), "a head or a mixer, not both"),
        (lambda: learn_once(QUANTILES, head=ATOMS), r"must return \[B, actions, 3\]"),
        (lambda: learn_once(np.eye(2), head=dqn.Quantiles(2)), r"must return \[B, actions, 2\]"),
        (lambda: learn_once(LOGITS), "For an axis of atoms, pass head="),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
