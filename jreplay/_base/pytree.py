"""Frozen keyword-only dataclasses that are pytrees."""

import copy
import dataclasses
import functools
import operator
from typing import Any, ClassVar, Self, TypeAlias, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from jreplay._base.paths import PATHS, STATIC_FIELDS

PyTree: TypeAlias = Any


def static(**options: Any) -> Any:
    """Declares a field that is part of the pytree's structure, and so known when tracing."""
    return dataclasses.field(metadata={"static": True}, **options)


def optional(*, default: None = None) -> Any:
    """Declares an array field that a released class gains.

    While it is None it is no child of the pytree, so the train states saved without it still fit.
    """
    return dataclasses.field(default=default, metadata={"optional": True})


def children_of(node: "Node") -> dict[str, Any]:
    """Returns the children of a node in the pytree, by their paths."""
    kept = vars(node).get("_children", ())
    return {
        path: getattr(node, field.name)
        for path, field in node._array_fields.items()
        if not field.metadata.get("optional")
        or getattr(node, field.name) is not None
        or path in kept
    }


def _array_fields(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    """Returns them by their paths. A field that `PATHS` does not cover goes by its own name."""
    fields = [field for field in dataclasses.fields(cls) if not field.metadata.get("static")]
    ours = (base.__name__ for base in cls.__mro__ if base.__module__.startswith("jreplay."))
    released = next((PATHS[name] for name in ours if name in PATHS), ())
    paths = [*released, *(field.name for field in fields[len(released) :])]
    return dict(zip(paths, fields, strict=True))


def _register_with_jax(cls: Any) -> None:
    fields = cls._array_fields
    has_optional = any(field.metadata.get("optional") for field in fields.values())
    is_plain = not has_optional and all(path == field.name for path, field in fields.items())
    statics = [field.name for field in dataclasses.fields(cls) if field.metadata.get("static")]
    # JAX takes registered dataclasses with as many fields for equal, so its caches can mix them up.
    if is_plain and cls.__module__.startswith("jreplay.") and not cls._has_look_alike:
        if cls.__name__ in STATIC_FIELDS:
            return _register_as_released(cls, statics, STATIC_FIELDS[cls.__name__])
        jax.tree_util.register_dataclass(cls)  # It flattens in C++, which speeds up every call.
        return

    def flatten(node: Any) -> tuple[list[Any], Any]:
        children = children_of(node)
        keyed = [(jax.tree_util.GetAttrKey(path), child) for path, child in children.items()]
        return keyed, (tuple(children), tuple(getattr(node, name) for name in statics))

    def unflatten(layout: Any, children: Any) -> Any:
        paths, values = layout
        names = [fields[path].name for path in paths]
        # A pickled structure may lack the static fields that its class has gained since.
        node = cls(**dict(zip([*names, *statics], [*children, *values], strict=False)))
        if has_optional:  # A child that `jax.tree.map` turns into None must stay a child.
            vars(node)["_children"] = paths
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)


def _register_as_released(cls: Any, statics: list[str], count: int) -> None:
    """Registers a dataclass with so many static values. The last is a tuple of all the rest."""
    rest, init = statics[count - 1 :], cls.__init__

    @functools.wraps(init)
    def init_from_jax(node: Any, *args: Any, _rest: Any = (), **given: Any) -> None:
        values = _rest if isinstance(_rest, tuple) else (_rest,)  # As released, it was one value.
        init(node, *args, **given, **dict(zip(rest, values, strict=False)))

    cls.__init__, cls._rest = init_from_jax, property(operator.attrgetter(*rest))
    # JAX registers just the fields of a dataclass, so `_rest` stands in for those for a moment.
    fields = cls.__dataclass_fields__
    stand_in = copy.copy(fields[rest[0]])
    stand_in.name = "_rest"
    cls.__dataclass_fields__ = {x: fields[x] for x in fields if x not in rest} | {"_rest": stand_in}
    jax.tree_util.register_dataclass(cls)
    cls.__dataclass_fields__ = fields


def to_state_dict(node: Any) -> dict[str, Any]:
    """Returns the arrays of a `Node`, as `flax.serialization` saves them."""
    return serialization.to_state_dict(children_of(node))


def from_state_dict(node: Any, state: dict[str, Any]) -> Any:
    """Returns a `Node` like this one, with the arrays that `to_state_dict` gave."""
    children = serialization.from_state_dict(children_of(node), state)
    changes = {node._array_fields[path].name: child for path, child in children.items()}
    return dataclasses.replace(node, **changes)


@dataclass_transform(
    frozen_default=True,
    kw_only_default=True,
    field_specifiers=(static, optional, dataclasses.field),
)
class Node:
    """Subclasses become frozen keyword-only dataclasses, registered as pytrees."""

    _array_fields: ClassVar[dict[str, dataclasses.Field[Any]]]
    _has_look_alike: ClassVar[bool] = False
    """Whether a class with as many fields can take its place. A user's subclass always may."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, repr=False)(cls)
        cls._array_fields = _array_fields(cls)
        _register_with_jax(cls)
        serialization.register_serialization_state(cls, to_state_dict, from_state_dict)

    def __new__(cls, *args: Any, **_: Any) -> Self:
        if len(args) > len(getattr(cls, "__match_args__", ())):
            fields = dataclasses.fields(cls)  # type: ignore[arg-type]
            names = ", ".join(f"{field.name}=" for field in fields if field.kw_only) or "none"
            raise TypeError(f"{cls.__name__} takes its options by keyword: {names}.")
        return super().__new__(cls)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the arrays by their paths too."""
        paths = {field.name: path for path, field in self._array_fields.items()}
        return {paths.get(name, name): value for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = {path: field.name for path, field in self._array_fields.items()}
        vars(self).update({names.get(path, path): value for path, value in state.items()})

    # Without these, `copy` would pickle a buffer, which is slow and needs its values.
    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(children_of(self), memo))
        return twin

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with the given fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _show(self, value: Any) -> str:
        return repr(value)

    def __repr__(self) -> str:
        names = (field.name for field in dataclasses.fields(self))  # type: ignore[arg-type]
        shown = ", ".join(f"{name}={self._show(getattr(self, name))}" for name in names)
        return f"{type(self).__name__}({shown})"


class Setting(Node):
    """A choice that the user passes to `init`. It prints as it was typed."""

    @classmethod
    def _defaults(cls, *, static: bool) -> dict[str, Any]:
        """Returns the default of each static argument, or of each that is an array."""
        fields = dataclasses.fields(cls)
        return {f.name: f.default for f in fields if bool(f.metadata.get("static")) == static}

    def _arguments(self, *, static: bool) -> dict[str, Any]:
        """Returns the static arguments, or the arrays, by the names that the constructor takes."""
        if not static:
            return children_of(self)
        return {name: getattr(self, name) for name in self._defaults(static=True)}

    def _show(self, value: Any) -> str:
        if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
            return "<traced>"
        if isinstance(value, jax.Array) and value.is_deleted():
            return "<deleted>"
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            return "<on several hosts>"
        is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
        if is_array and jnp.issubdtype(value.dtype, np.floating):
            return np.array2string(
                np.asarray(value), separator=", ", threshold=6, formatter={"all": "{:g}".format}
            )
        return repr(value)
