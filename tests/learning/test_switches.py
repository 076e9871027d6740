"""The ways in which modules are told to train. Each gives what the same layers give by hand."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

from jreplay import dqn
from tests.helpers.networks import needs_recent_nnx, nnx
from tests.helpers.tables import KEY, assert_close, batch_of

FROZEN = optax.sgd(0.0)
OBS = np.tile(np.float32([[2], [6]]), (32, 1))  # The mean is 4, and the deviation 2.
BATCH = batch_of(OBS, [0] * 64, 0, 0, OBS)
Norm = functools.partial(linen.BatchNorm, momentum=0.5, epsilon=0)


class Train(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        return linen.Dropout(0.5, deterministic=not train)(Norm(not train)(x))


class Required(linen.Module):
    @linen.compact
    def __call__(self, x, *, deterministic):
        return linen.Dropout(0.5)(Norm()(x, deterministic), deterministic)


class Attribute(linen.Module):
    training: bool = False

    def setup(self):
        self.norm, self.dropout = Norm(not self.training), linen.Dropout(0.5, (), not self.training)

    def __call__(self, x):
        return self.dropout(self.norm(x))


class Asking(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = Norm(not self.is_mutable_collection("batch_stats"))(x)
        return linen.Dropout(0.5, rng_collection="mask")(x, not self.has_rng("mask"))


class Own(linen.Module):
    """Two layers that are the user's own, and obey one argument."""

    class Norm(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            mean = self.variable("batch_stats", "mean", jnp.zeros, ())
            var = self.variable("batch_stats", "var", jnp.ones, ())
            if not train:
                return (x - mean.value) / var.value**0.5
            mean.value, var.value = (mean.value + x.mean()) / 2, (var.value + x.var()) / 2
            return (x - x.mean()) / x.std()

    class Mask(linen.Module):
        def __call__(self, x, train):
            return 2 * x * jax.random.bernoulli(self.make_rng("bits"), 0.5, x.shape) if train else x

    @linen.compact
    def __call__(self, x, train=False):
        self.sow("records", "input", x)
        x = self.Norm()(x * self.param("scale", lambda _: jnp.ones(())), train)
        return self.Mask()(x, train)


class Around(linen.Module):
    inner: type

    @linen.compact
    def __call__(self, x):
        return self.inner()(x)


def in_linen(module, **init):
    return lambda: (module, module.init(KEY, OBS, **init))


def in_nnx(style, **bases):
    class Network(nnx.Module, **bases):
        def __init__(self):
            self.norm = nnx.BatchNorm(1, momentum=0.5, epsilon=0, rngs=nnx.Rngs(0))
            self.dropout = nnx.Dropout(0.5, rngs=None if style == "no stream" else nnx.Rngs(0))

        def plain(self, x):
            return self.dropout(self.norm(x))

        def with_train(self, x, train=False):
            return self.dropout(self.norm(x, not train), deterministic=not train)

        def with_rngs(self, x, rngs):
            return self.dropout(self.norm(x), rngs=rngs)

        def held(self, x):
            return self.dropout(self.norm(x, use_running_average=True), deterministic=True)

        __call__ = {"train": with_train, "rngs": with_rngs, "held": held}.get(style, plain)

    return Network(), None


def learner_of(make, **options):
    module, variables = make()
    return dqn.init(module, FROZEN, variables=variables, **options)


def values(array):
    return np.unique(np.round(array, 3))


IDIOMS = {
    "train": in_linen(Train()),
    "required": in_linen(Required(), deterministic=True),
    "attribute": in_linen(Attribute()),
    "asking": in_linen(Asking()),
    "own layers": in_linen(Own()),
    "always on": in_linen(linen.Sequential([Norm(False), linen.Dropout(0.5, (), False)])),
    "jit": in_linen(Around(linen.jit(Asking))),
    "nnx": lambda: in_nnx("plain"),
    "nnx train": lambda: in_nnx("train"),
    "nnx rngs": lambda: in_nnx("rngs"),
    "nnx no stream": lambda: in_nnx("no stream"),
}
NO_PYTREE = pytest.param(lambda: in_nnx("train", pytree=False), marks=needs_recent_nnx)


@pytest.mark.parametrize("make", [*IDIOMS.values(), NO_PYTREE], ids=[*IDIOMS, "nnx no pytree"])
def test_dropout_and_statistics_train_by_default(make):
    @jax.jit
    def run(learner):
        learner, errors, _ = dqn.learn(learner, BATCH, KEY)
        return errors, dqn.q_values(learner, OBS), dqn.q_values(learner, OBS, key=KEY)

    errors, plain, noisy = run(learner_of(make))
    assert_close(values(errors), [-2, 0, 2])
    # The mean has gone half the way from 0 to 4, and the variance from 1 to 4.
    assert_close(plain, (OBS - 2) / 2.5**0.5)
    assert_close(values(noisy[1::2]), [0, 8 / 2.5**0.5], atol=1e-3)


@pytest.mark.parametrize("idiom", ["train", "own layers", "always on", "nnx train"])
@pytest.mark.parametrize(
    ("options", "errors", "mean"),
    [({"rngs": ()}, [-1, 1], 2), ({"mutable": ()}, [-12, -4, 0], 0)],
    ids=["rngs", "mutable"],
)
def test_each_option_freezes_its_own_part(idiom, options, errors, mean):
    learner, got, _ = dqn.learn(learner_of(IDIOMS[idiom], **options), BATCH, KEY)
    assert_close(values(got), errors)
    assert_close(dqn.q_values(learner, np.float32([[mean]])), 0)


@pytest.mark.parametrize(
    "make", [in_linen(Around(Train)), lambda: in_nnx("held")], ids=["linen", "nnx"]
)
def test_a_layer_that_its_module_keeps_off_needs_a_decision(make):
    for given, missing in (("rngs", "mutable"), ("mutable", "rngs")):
        with pytest.raises(ValueError, match=rf"argument named train.* {missing}=\(\)"):
            dqn.learn(learner_of(make, **{given: ()}), BATCH, KEY)
    assert_close(dqn.q_values(learner_of(make), OBS), OBS)
    assert_close(dqn.learn(learner_of(make, rngs=(), mutable=()), BATCH, KEY)[1], -OBS[:, 0])


def test_named_statistics_train_beside_a_layer_that_is_kept_off():
    make = in_linen(linen.Sequential([Norm(True), Norm(False), linen.Dropout(0.0, (), True)]))
    learner, _, _ = dqn.learn(learner_of(make, mutable="batch_stats"), BATCH, KEY)
    statistics = dqn.network(learner)["batch_stats"]
    assert [layer["mean"][0] for layer in statistics.values()] == [0, 2]


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_a_mixer_trains_by_default(framework):
    if framework == "linen":

        class Mixer(linen.Module):
            @linen.compact
            def __call__(self, q, obs, train=False):
                return Train()(q, train)[:, 0]

        options = {"mixer": Mixer(), "mixer_variables": Mixer().init(KEY, OBS, None)}
    else:

        class Mixer(nnx.Module):
            def __init__(self):
                self.layers, _ = in_nnx("plain")

            def __call__(self, q, obs):
                return self.layers(q)[:, 0]

        options = {"mixer": Mixer()}
    variables = {"params": {"kernel": np.ones((1, 1), np.float32)}}
    learner = dqn.init(linen.Dense(1, use_bias=False), FROZEN, variables=variables, **options)
    batch = batch_of(OBS[:, None], [[0]] * 64, 0, 0, OBS[:, None])
    after, errors, _ = dqn.learn(learner, batch, KEY)
    assert_close(values(errors), [-2, 0, 2])
    statistics = [x for x in jax.tree.leaves(after._others) if x.dtype == np.float32]
    assert_close(statistics, [[2], [2.5]])


def ensemble(**split):
    axes = {"params": 0, "batch_stats": 0}
    members = linen.vmap(Asking, axes, {"params": True, **split}, None, axis_size=2)
    return in_linen(linen.Sequential([members(), lambda q: q[0] - q[1]]))


def test_each_member_of_an_ensemble_draws_its_own_noise_or_the_stream_is_missed():
    assert_close(values(dqn.learn(learner_of(ensemble(mask=True)), BATCH, KEY)[1]), [-2, 0, 2])
    with pytest.raises(ValueError, match=r"'mask' does not reach .* split_rngs"):
        dqn.learn(learner_of(ensemble()), BATCH, KEY)


def test_a_misspelled_stream_is_refused():
    with pytest.raises(ValueError, match=r"draws from are \['mask'\]"):
        dqn.learn(learner_of(IDIOMS["asking"], rngs="msak"), BATCH, KEY)


def test_a_collection_that_could_change_needs_a_decision():
    class Counting(linen.Module):
        @linen.compact
        def __call__(self, x):
            passes = self.variable("counts", "passes", jnp.zeros, ())
            if self.is_mutable_collection("counts"):
                passes.value += 1
            return linen.Dense(1)(x)

    with pytest.raises(ValueError, match=r"'counts'.* mutable=\(\)"):
        dqn.learn(learner_of(in_linen(Counting())), BATCH, KEY)


def test_a_constant_inside_a_lifted_module_needs_none():
    class Shifted(linen.Module):
        @linen.remat
        @linen.compact
        def __call__(self, x):
            shift = self.variable("constants", "shift", jnp.ones, ())
            return x * self.param("scale", lambda _: jnp.ones(())) + shift.value

    assert_close(dqn.learn(learner_of(in_linen(Shifted())), BATCH, KEY)[1], -OBS[:, 0] - 1)


def centered(framework, switch):
    """A module that holds a mean itself, beside dropout. `switch` is what the mean obeys."""

    def center(x, mean, learns):
        if not learns:
            return x - mean.value
        mean.value = (mean.value + x.mean()) / 2
        return x - x.mean()

    class Shared(linen.Module):
        @linen.compact
        def both(self, x, train, learns):
            mean = self.variable("batch_stats", "mean", jnp.zeros, ())
            if learns and not self.is_mutable_collection("batch_stats"):
                mean = types.SimpleNamespace(value=mean.value)
            x = center(x * self.param("scale", lambda _: jnp.ones(())), mean, learns)
            return linen.Dropout(0.5)(x, not train)

    if framework == "nnx":

        class Shared(nnx.Module):
            def __init__(self):
                self.scale, self.mean = nnx.Param(jnp.ones(())), nnx.BatchStat(jnp.zeros(()))
                self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

            def both(self, x, train, learns):
                mean = types.SimpleNamespace(value=self.mean[...])
                x = center(x * self.scale[...], mean, learns)
                nnx.update(self, jax.tree.map(lambda _: mean.value, nnx.state(self, nnx.BatchStat)))
                return self.dropout(x, deterministic=not train)

    class One(Shared):
        def __call__(self, x, train=False):
            return self.both(x, train, train)

    class Two(Shared):
        def __call__(self, x, train=False, use_running_average=True):
            return self.both(x, train, not use_running_average)

    module = One() if switch == "train" else Two()
    return in_linen(module) if framework == "linen" else lambda: (module, None)


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_statistics_that_share_their_only_switch_with_noise_are_refused(framework):
    make = centered(framework, "train")
    with pytest.raises(ValueError, match=r"One switch, train.* use_running_average .* rngs=\(\)"):
        dqn.q_values(learner_of(make), OBS, key=KEY)
    with pytest.raises(ValueError, match="One switch"):
        dqn.learn(learner_of(make), BATCH, KEY)
    quiet, _, _ = dqn.learn(learner_of(make, rngs=()), BATCH, KEY)
    assert_close(dqn.q_values(quiet, OBS, key=KEY), OBS - 2)
    noisy, _, _ = dqn.learn(learner_of(centered(framework, "use_running_average")), BATCH, KEY)
    assert_close(values(dqn.q_values(noisy, OBS, key=KEY)), [0, 8])


@pytest.mark.parametrize("is_inside", [False, True])
def test_an_nnx_module_may_override_train_and_eval(is_inside):
    class Noisy(nnx.Module):
        def __init__(self):
            self.scale, self.rngs, self.on = nnx.Param(jnp.ones(())), nnx.Rngs(0), False

        def train(self):
            self.on = True

        def eval(self):
            self.on = False

        def __call__(self, x):
            mask = 2 * jax.random.bernoulli(self.rngs(), 0.5, x.shape) if self.on else 1
            return x * self.scale[...] * mask

    learner = dqn.init(nnx.Sequential(Noisy()) if is_inside else Noisy(), FROZEN)
    assert_close(values(dqn.learn(learner, BATCH, KEY)[1]), [-12, -4, 0])
    assert_close(values(dqn.q_values(learner, OBS, key=KEY)), [0, 4, 12])
    assert_close(dqn.q_values(learner, OBS), OBS)


def with_call(framework, call, noise=True):
    """A module with this `__call__`. Its `plain` is the identity, and its `noisy` is not."""
    call.__name__ = "__call__"  # Linen knows a method by this name.

    class InLinen(linen.Module):
        def setup(self):
            self.scale = self.param("scale", lambda _: jnp.ones(()))

        def plain(self, x):
            return x * self.scale

        def noisy(self, x):
            return x + jax.random.normal(self.make_rng("noise"))

        __call__ = call

    if framework == "linen":
        return in_linen(InLinen())

    class InNNX(nnx.Module):
        def __init__(self):
            self.scale = nnx.Param(jnp.ones(()))
            self.rngs = nnx.Rngs(0) if noise else None

        def plain(self, x):
            return x * self.scale[...]

        def noisy(self, x):
            return x + jax.random.normal(self.rngs())

        __call__ = call

    return lambda: (InNNX(), None)


@pytest.mark.parametrize("framework", ["linen", "nnx"])
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s, x, noisy=False: s.noisy(x) if noisy else s.plain(x), "noisy=True"),
        (lambda s, x, greedy=True: s.plain(x) if greedy else s.noisy(x), "greedy=False"),
        (lambda s, x, **kw: s.noisy(x) if kw.get("train") else s.plain(x), "train=True"),
        (lambda s, x, key=None: s.plain(x) if key is None else jax.random.normal(key), "key="),
    ],
)
def test_noise_behind_another_argument_needs_a_decision(framework, call, cause):
    make = with_call(framework, call)
    with pytest.raises(ValueError, match=rf"{cause}, which the learner does not.* rngs=\(\)"):
        dqn.learn(learner_of(make), BATCH, KEY)
    assert_close(dqn.learn(learner_of(make, rngs=()), BATCH, KEY)[1], -OBS[:, 0])


@pytest.mark.parametrize(
    "call",
    [
        lambda s, x, is_train=False: s.dropout(s.norm(x)) if is_train else x,
        lambda s, x: s.dropout(s.norm(x)) if getattr(s, "is_train", False) else x,
    ],
    ids=["argument", "attribute"],
)
def test_nnx_layers_that_are_passed_by_need_a_decision(call):
    module = type("Skipping", (type(in_nnx("plain")[0]),), {"__call__": call})()
    for given, missing in (("rngs", "mutable"), ("mutable", "rngs")):
        with pytest.raises(ValueError, match=rf"argument named train.* {missing}=\(\)"):
            dqn.learn(dqn.init(module, FROZEN, **{given: ()}), BATCH, KEY)


@pytest.mark.parametrize("framework", ["linen", "nnx"])
@pytest.mark.parametrize(
    ("call", "noise"),
    [
        (lambda s, x, train=False: (x, x) if train else s.plain(x), False),
        (lambda s, x, train=True: s.plain(x) if train else x.argmax(), False),
        (lambda s, x, features=False: (x, x) if features else s.plain(x), True),
    ],
)
def test_a_module_with_nothing_to_turn_on_keeps_its_defaults(framework, call, noise):
    learner = learner_of(with_call(framework, call, noise))
    assert_close(dqn.learn(learner, BATCH, KEY)[1], -OBS[:, 0])
    assert_close(dqn.q_values(learner, OBS), OBS)


def test_dropout_of_rate_zero_needs_no_decision():
    rngs = nnx.Rngs(0)
    layer = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, rngs=rngs)
    learner = dqn.init(nnx.Sequential(layer, nnx.Dropout(0.0, rngs=rngs)), FROZEN)
    assert_close(dqn.learn(learner, BATCH, KEY)[1], -OBS[:, 0])


def averaging(switch):
    """An NNX layer that keeps a mean in a type of its own, and the type. It obeys `switch`."""

    class Mean(nnx.Variable):
        pass

    class Centered(nnx.Module):
        def __init__(self):
            self.scale, self.mean = nnx.Param(jnp.ones(())), Mean(jnp.zeros(()))
            setattr(self, switch, False)

        def __call__(self, x):
            if getattr(self, switch):
                nnx.update(self, jax.tree.map(lambda _: x.mean(), nnx.state(self, Mean)))
            return self.scale[...] * (x - self.mean[...])

    return Centered(), Mean


def test_noise_elsewhere_does_not_turn_on_a_named_type_of_statistics():
    layer, kind = averaging("training")
    network = nnx.Sequential(layer, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    before = dqn.init(network, FROZEN, mutable=kind)
    assert_close(values(dqn.q_values(before, OBS, key=KEY)), [0, 4, 12])
    assert_close(dqn.q_values(dqn.learn(before, BATCH, KEY)[0], OBS), OBS - 4)


def test_a_type_of_statistics_behind_a_switch_of_statistics_needs_a_decision():
    with pytest.raises(ValueError, match="pass mutable=Mean"):
        dqn.learn(dqn.init(averaging("update_stats")[0], FROZEN), BATCH, KEY)


def test_batch_statistics_stay_fixed_when_only_another_collection_is_named():
    class Counting(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            passes = self.variable("counts", "passes", jnp.zeros, ())
            if train:
                passes.value += 1
            return Norm(not train)(x)

    learner, errors, _ = dqn.learn(learner_of(in_linen(Counting()), mutable="counts"), BATCH, KEY)
    assert_close((errors, dqn.network(learner)["counts"]["passes"]), (-OBS[:, 0], 1))
    assert_close(dqn.q_values(learner, OBS), OBS)
