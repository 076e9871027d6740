"""One pass through a Linen module.

A Linen module shows its layers and random streams only when it runs. So a pass watches it run, and
sets the switches of each layer as that is called.
"""

import dataclasses
import inspect
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import errors, linen
from flax.core import Scope

from jreplay._base.pytree import PyTree
from jreplay.dqn._switches import (
    SWITCHES,
    Effects,
    Pass,
    Path,
    Uses,
    argument,
    check_other_arguments,
    check_statistics_are_off,
    held_off,
    value_for,
)

_RUNS = itertools.count()


def call(
    module: linen.Module, variables: dict[str, PyTree], args: tuple[PyTree, ...], allowed: Pass
) -> tuple[Any, PyTree]:
    """Returns the output and the variables other than parameters, after the pass."""
    others = {name: x for name, x in variables.items() if name != "params"}
    # Only a run with everything turned on shows what the module can do.
    trial = _Trial(tuple(others))
    if allowed.streams != () or allowed.mutable or allowed.must_change:
        found = trial.attempt(module, variables, args, {})
        if allowed.must_draw or allowed.must_change:
            check_other_arguments(
                module,
                allowed,
                found,
                lambda x: _Trial(tuple(others)).attempt(module, variables, args, x),
            )
    real = _Real(allowed, trial)
    try:
        output, changed = real.run(module, variables, args, {})
    except errors.InvalidRngError as error:
        raise ValueError(
            "The module draws from a random stream that has no key. Pass key= to dqn.q_values, and "
            "if you set rngs= in dqn.init, name the stream there. To run without noise where there "
            "is no key, let the layer obey an argument named train or deterministic."
        ) from error
    except errors.ModifyScopeVariableError as error:
        real.check_statistics()
        raise ValueError(
            "The module changes a collection that is fixed in this pass. Only the pass that learns "
            'changes any: "batch_stats", or those named in dqn.init(mutable=...). Let the layer '
            "write only if self.is_mutable_collection(name)."
        ) from error
    real.check_statistics()
    _check_nothing_held_off(allowed, trial, real)
    for name in allowed.mutable:
        if all(map(operator.is_, jax.tree.leaves(others[name]), jax.tree.leaves(changed[name]))):
            raise ValueError(
                f"The module has the collection {name!r}, but does not change it in the pass that "
                "learns. Give the module's __call__ an argument named train, and BatchNorm "
                "use_running_average=not train. To keep it as it is, pass mutable=() to dqn.init."
            )
    return output, others | changed


def _check_nothing_held_off(allowed: Pass, trial: "_Trial", real: "_Real") -> None:
    if allowed.must_draw and (idle := trial.draws - real.draws):
        path, stream = min(idle)
        raise held_off(repr("/".join(path)), "rngs", stream)
    if allowed.must_change and (idle := trial.writes - real.writes):
        path, collection = min(idle)
        if collection in allowed.mutable:
            raise held_off(repr("/".join(path)), "mutable", collection)
        raise ValueError(
            f"The module can change the collection {collection!r}, which by default is fixed. Name "
            "it in dqn.init(mutable=...) to train it, or pass mutable=() to keep it as it is."
        )


class _Run:
    """One call of a module, and what its layers drew and wrote."""

    def __init__(self, rngs: dict[str, jax.Array], mutable: tuple[str, ...]) -> None:
        self.rngs, self.mutable = rngs, mutable
        self.draws: Uses = set()
        self.writes: Uses = set()

    def has_rng(self, scope: Scope, name: str) -> bool:
        raise NotImplementedError

    def make_rng(self, scope: Scope, name: str) -> jax.Array:
        raise NotImplementedError

    def setting(self, layer: linen.Module, switch: str, given: Any) -> Any:
        """Returns the value for a switch that the module has set to `given`."""
        raise NotImplementedError

    def run(
        self,
        module: linen.Module,
        variables: PyTree,
        args: tuple[PyTree, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        # A new name keeps `linen.jit` from reusing a trace that had other settings.
        mutable = [*self.mutable, f"jreplay_run_{next(_RUNS)}"]
        with linen.intercept_methods(self._intercept):
            return module.apply(variables, *args, rngs=self.rngs, mutable=mutable, **kwargs)

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if layer.scope is None:
            return method(*args, **kwargs)
        self._watch(layer.scope)
        if context.method_name == "setup":
            self._set_attributes(layer)
        if context.method_name != "__call__":
            return method(*args, **kwargs)
        attributes = self._set_attributes(layer)
        call = inspect.signature(context.orig_method).bind_partial(*args, **kwargs)
        for switch in call.signature.parameters.keys() & SWITCHES:
            # Flax's layers take a switch as an attribute or as an argument, and refuse both.
            if (given := argument(call, switch)) is not None or switch not in attributes:
                call.arguments[switch] = self.setting(layer, switch, given)
        return method(*call.args, **call.kwargs)

    def _set_attributes(self, layer: linen.Module) -> list[str]:
        """Sets the switches among the layer's fields, and returns their names."""
        arguments = inspect.signature(layer).parameters if callable(layer) else {}
        switches = [
            name
            for name in (field.name for field in dataclasses.fields(layer))
            if name in SWITCHES and isinstance(getattr(layer, name), bool | None)
            if getattr(layer, name) is not None or name not in arguments
        ]
        for name in switches:  # The layer is frozen, but it is this run's own copy.
            object.__setattr__(layer, name, self.setting(layer, name, getattr(layer, name)))
        return switches

    def _watch(self, scope: Scope) -> None:
        def make_rng(name: str = "params") -> jax.Array:
            self.draws.add((scope.path, name))
            return self.make_rng(scope, name)

        def put_variable(col: str, name: str, value: Any) -> None:
            # `sow` keeps its records in tuples, and `linen.vmap` and its like put back whole dicts.
            if not isinstance(value, tuple | Mapping):
                self.writes.add((scope.path, col))
            Scope.put_variable(scope, col, name, value)

        vars(scope).update(
            has_rng=lambda name: self.has_rng(scope, name),
            make_rng=make_rng,
            put_variable=put_variable,
        )


class _Trial(_Run):
    """A run for shapes alone, in which every switch is on and every stream has a key."""

    def __init__(self, collections: tuple[str, ...]) -> None:
        super().__init__({}, collections)
        self.asked: set[str] = set()
        self.is_inert = False

    def attempt(self, *call: Any) -> Effects:
        jax.eval_shape(lambda: self.run(*call))
        self.is_inert = not (self.draws or self.writes)
        return Effects(self.draws, self.writes)

    def has_rng(self, scope: Scope, name: str) -> bool:
        if name == "params":  # A module that asks for this wants to know whether `init` runs.
            return False
        self.asked.add(name)
        return True

    def make_rng(self, scope: Scope, name: str) -> jax.Array:
        self.asked.add(name)
        return jax.random.key(0)

    def setting(self, layer: linen.Module, switch: str, given: Any) -> bool:
        return value_for(switch, True)


class _Real(_Run):
    """The run that counts. It turns off what must not train, and on what the module leaves open."""

    def __init__(self, allowed: Pass, trial: _Trial) -> None:
        streams = sorted(trial.asked) if allowed.streams is None else allowed.streams
        key = allowed.key
        rngs = (
            {}
            if key is None
            else {name: jax.random.fold_in(key, n) for n, name in enumerate(streams)}
        )
        super().__init__(rngs, allowed.mutable)
        self.allowed, self.trial = allowed, trial
        self.switches: dict[Path, dict[str, Any]] = {}
        # Flax lets "params" stand in for any stream that has no key.
        self.seeded = trial.asked | {"params"} if "params" in rngs else set(rngs)
        if rngs and trial.asked and not trial.asked & self.seeded:
            raise ValueError(
                f"rngs names {list(rngs)}, but the random streams that the module draws from are "
                f"{sorted(trial.asked)}. Leave rngs out to seed them all."
            )

    def has_rng(self, scope: Scope, name: str) -> bool:
        if name in self.rngs and name not in scope.rngs and "params" not in scope.rngs:
            raise ValueError(
                f"The random stream {name!r} does not reach the layer {'/'.join(scope.path)!r}. "
                "Name it in split_rngs= of the linen.vmap or linen.scan around that layer, or pass "
                "rngs=() to dqn.init."
            )
        return name in scope.rngs

    def make_rng(self, scope: Scope, name: str) -> jax.Array:
        return Scope.make_rng(scope, name)

    def setting(self, layer: linen.Module, switch: str, given: Any) -> Any:
        if self.trial.is_inert and given is not None:
            return given  # The switch serves something else, such as a second output.
        path = layer.path
        own = {stream for at, stream in self.trial.draws if at[: len(path)] == path}
        has_statistics = any(at[: len(path)] == path for at, _ in self.trial.writes)
        wanted = self.allowed.settings(self.seeded, own, has_statistics)[switch]
        # A layer inside that its module turns off may be meant to stay off.
        is_decided = bool(path) and given is not None and wanted == value_for(switch, True)
        value = self.switches.setdefault(path, {})[switch] = given if is_decided else wanted
        return value

    def check_statistics(self) -> None:
        if not self.mutable:
            check_statistics_are_off(sorted(at for at, _ in self.trial.writes), self.switches)
