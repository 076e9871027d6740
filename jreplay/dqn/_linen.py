"""One pass through a Linen module.

A Linen module shows its layers and random streams only when it runs. So a trial with everything
turned on shows what each layer can do, and the real run sets its switches as the layer is called.
"""

import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import errors, linen
from flax.core import Scope

from jreplay._base.pytree import PyTree
from jreplay.dqn import _switches
from jreplay.dqn._switches import SWITCHES, Effects, Pass, Path, Switches, layer_at

_RUNS = itertools.count()


def call(
    module: linen.Module, variables: dict[str, PyTree], args: tuple[PyTree, ...], allowed: Pass
) -> tuple[Any, PyTree]:
    """Returns the output, and the collections that the pass may change."""
    apply = functools.partial(module.apply, variables, *args)
    new_trial = functools.partial(_Trial, apply, tuple(variables.keys() - {"params"}))
    trial, is_inert = new_trial(), False
    if allowed.streams != () or allowed.mutable or allowed.must_change:
        is_inert = not any(_switches.rehearse(trial.attempt, {}))
    possible = trial.effects
    _switches.check_other_arguments(module, allowed, possible, lambda x: new_trial().attempt(x))
    rngs = _keys(allowed, trial.asked)
    # Flax lets "params" stand in for any stream that has no key.
    seeded = trial.asked | {"params"} if "params" in rngs else set(rngs)

    def switches_at(path: Path) -> Switches:
        streams = {name for at, name in possible.draws if at[: len(path)] == path}
        collections = {name for at, name in possible.writes if at[: len(path)] == path}
        return allowed.switches(path, streams, collections, seeded, is_inert)

    run = _Run(apply, allowed.mutable, rngs, switches_at)
    owners = [] if allowed.mutable else sorted(path for path, _ in possible.writes)
    try:
        output, changed = run.call({})
    except errors.InvalidRngError as error:
        raise _switches.unseeded("a random stream") from error
    except errors.ModifyScopeVariableError as error:
        _switches.check_statistics_are_off(owners, run.values)
        raise ValueError(
            "The module changes a collection that is fixed in this pass. Only the pass that learns "
            'changes any: "batch_stats", or those named in dqn.init(mutable=...). Let the layer '
            "write only if self.is_mutable_collection(name)."
        ) from error
    _switches.check_statistics_are_off(owners, run.values)
    _check_nothing_held_off(allowed, possible, run.effects)
    for name in allowed.mutable:
        if all(map(operator.is_, jax.tree.leaves(variables[name]), jax.tree.leaves(changed[name]))):
            raise ValueError(
                f"The module has the collection {name!r}, but does not change it in the pass that "
                "learns. Give the module's __call__ an argument named train, and BatchNorm "
                "use_running_average=not train. To keep it as it is, pass mutable=() to dqn.init."
            )
    return output, changed


def _keys(allowed: Pass, asked: set[str]) -> dict[str, jax.Array]:
    """Returns a key for each stream that the pass seeds."""
    if allowed.key is None:
        return {}
    names = sorted(asked) if allowed.streams is None else list(allowed.streams)
    if asked and asked.isdisjoint(names) and "params" not in names:
        raise ValueError(
            f"rngs names {names}, but the random streams that the module draws from are "
            f"{sorted(asked)}. Leave rngs out to seed them all."
        )
    return {name: jax.random.fold_in(allowed.key, number) for number, name in enumerate(names)}


def _check_nothing_held_off(allowed: Pass, possible: Effects, done: Effects) -> None:
    if allowed.must_draw and (idle := possible.draws - done.draws):
        path, stream = min(idle)
        raise _switches.held_off(layer_at(path), "rngs", stream)
    if allowed.must_change and (idle := possible.writes - done.writes):
        path, collection = min(idle)
        if collection not in allowed.mutable:
            raise _switches.undeclared(repr(collection))
        raise _switches.held_off(layer_at(path), "mutable", collection)


class _Run:
    """One call of a module, which sets each layer's switches and notes what the layer does."""

    def __init__(
        self,
        apply: Callable[..., Any],
        mutable: tuple[str, ...],
        rngs: dict[str, jax.Array],
        switches_at: Callable[[Path], Switches],
    ) -> None:
        self.apply, self.mutable, self.rngs, self.switches_at = apply, mutable, rngs, switches_at
        self.effects = Effects(set(), set())
        self.values: dict[Path, dict[str, Any]] = {}

    def call(self, kwargs: dict[str, Any]) -> Any:
        # A new name keeps `linen.jit` from reusing a trace that had other settings.
        mutable = [*self.mutable, f"jreplay_run_{next(_RUNS)}"]
        with linen.intercept_methods(self._intercept):
            return self.apply(rngs=self.rngs, mutable=mutable, **kwargs)

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if layer.scope is not None:
            self._watch(layer.scope)
        if layer.scope is None or context.method_name not in ("setup", "__call__"):
            return method(*args, **kwargs)
        switches = self.switches_at(layer.path)
        attributes = {name: switches.value(name, getattr(layer, name)) for name in _fields(layer)}
        vars(layer).update(attributes)  # The layer is frozen, but it is this run's own copy.
        call = inspect.signature(context.orig_method).bind_partial(*args, **kwargs)
        arguments = switches.for_call(call, skip=attributes)
        call.arguments.update(arguments)
        self.values.setdefault(layer.path, {}).update(attributes | arguments)
        return method(*call.args, **call.kwargs)

    def _watch(self, scope: Scope) -> None:
        def make_rng(name: str = "params") -> jax.Array:
            self.effects.draws.add((scope.path, name))
            return self.make_rng(scope, name)

        def put_variable(col: str, name: str, value: Any) -> None:
            # `sow` keeps its records in tuples, and `linen.vmap` and its like put back whole dicts.
            if not isinstance(value, tuple | Mapping):
                self.effects.writes.add((scope.path, col))
            Scope.put_variable(scope, col, name, value)

        has_rng = functools.partial(self.has_rng, scope)
        vars(scope).update(has_rng=has_rng, make_rng=make_rng, put_variable=put_variable)

    def has_rng(self, scope: Scope, name: str) -> bool:
        if name in self.rngs and name not in scope.rngs and "params" not in scope.rngs:
            raise ValueError(
                f"The random stream {name!r} does not reach {layer_at(scope.path)}. Name it in "
                "split_rngs= of the linen.vmap or linen.scan around that layer, or pass rngs=() to "
                "dqn.init."
            )
        return name in scope.rngs

    def make_rng(self, scope: Scope, name: str) -> jax.Array:
        return Scope.make_rng(scope, name)


class _Trial(_Run):
    """A run in which every switch is on, and every stream that is asked for has a key."""

    def __init__(self, apply: Callable[..., Any], collections: tuple[str, ...]) -> None:
        super().__init__(apply, collections, {}, lambda _: Switches(True, True))
        self.asked: set[str] = set()

    def attempt(self, kwargs: dict[str, Any]) -> Effects:
        self.call(kwargs)
        return self.effects

    def has_rng(self, scope: Scope, name: str) -> bool:
        if name == "params":  # A module that asks for this wants to know whether `init` runs.
            return False
        self.asked.add(name)
        return True

    def make_rng(self, scope: Scope, name: str) -> jax.Array:
        self.asked.add(name)
        return jax.random.key(0)


def _fields(layer: linen.Module) -> list[str]:
    """Returns the switches to set among the layer's fields.

    Flax's layers take a switch as a field or as an argument, and refuse to get both.
    """
    arguments = _switches.parameters(layer)
    names = [field.name for field in dataclasses.fields(layer) if field.name in SWITCHES]
    return [
        name
        for name in names
        if isinstance(getattr(layer, name), bool)
        or (getattr(layer, name) is None and name not in arguments)
    ]
