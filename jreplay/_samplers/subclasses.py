"""Checks a sampler that a user wrote: its fields, and what its methods return."""

import dataclasses
import inspect
import re
import types
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base import checks
from jreplay._base.pytree import Node, PyTree
from jreplay._base.records import Entries

_STATIC_TYPE = re.compile(r"(Optional\[)?([\w.]+\.)?(int|bool|str|[tT]uple|Callable|Literal)\b")


def _text_of(annotation: Any) -> str:
    return annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)


def declare_overrides(cls: Any) -> None:
    """Lets a plain `name = value` change an inherited default. A dataclass would ignore it."""
    for field in (
        dataclasses.fields(cls.__mro__[1]) if dataclasses.is_dataclass(cls.__mro__[1]) else ()
    ):
        if field.name in vars(cls) and field.name not in inspect.get_annotations(cls):
            cls.__annotations__ = inspect.get_annotations(cls) | {field.name: field.type}
            default = vars(cls)[field.name]
            setattr(cls, field.name, dataclasses.field(default=default, metadata=field.metadata))


def declare_fields(cls: type, base: type) -> None:
    """Makes the fields static that could not be traced, or that may set a shape."""
    if "__init__" in vars(cls):
        raise TypeError(
            f"{cls.__name__} defines __init__, but a sampler is a frozen dataclass. Declare each "
            "setting as an annotated field, such as `floor: float = 1.0`."
        )
    annotations = inspect.get_annotations(cls)
    for name in {*vars(cls), *annotations} & set(dir(base)) - {"init", "refresh", "draw"}:
        if not name.startswith(("__", "_abc")):
            raise TypeError(f"{cls.__name__}.{name} hides a part of Sampler. Give it another name.")
    for name, annotation in annotations.items():
        if _STATIC_TYPE.match(_text_of(annotation)):
            field = vars(cls).get(name, dataclasses.MISSING)
            if not isinstance(field, dataclasses.Field):
                setattr(cls, name, field := dataclasses.field(default=field))
            field.metadata = types.MappingProxyType({"static": True, **field.metadata})


def with_checked_fields(sampler: Any) -> Any:
    """Returns the sampler with its other fields as arrays of 32 bits."""
    arrays = {}
    for field in dataclasses.fields(sampler):
        name, value = f"{type(sampler).__name__}.{field.name}", getattr(sampler, field.name)
        if field.metadata.get("static"):
            _check_static(name, value)
        elif field.name == "beta":
            arrays["beta"] = checks.real_number(name, value)
        elif value is not None:
            arrays[field.name] = _as_setting(name, value, _text_of(field.type) == "float")
    return sampler.replace(**arrays)


def _check_static(name: str, value: Any) -> None:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{name} is static, so it cannot be a {type(value).__name__}. To trace it, annotate it "
            "as float or jax.Array."
        ) from None


def _as_setting(name: str, value: Any, is_float: bool) -> Any:
    array = value if checks.is_traced(value) else np.asarray(value)
    if is_float or jnp.issubdtype(array.dtype, jnp.floating):
        dtype: Any = np.float32
    else:
        dtype = np.bool_ if array.dtype == np.bool_ else np.int32
    if array.dtype != np.bool_ and not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(
            f"{name} must be a number or an array, got a {type(value).__name__}. Give each array a "
            "field of its own. For a static one, annotate it as int, bool, str, tuple or Callable."
        )
    if dtype is np.int32 and not checks.is_traced(array) and (array != array.astype(dtype)).any():
        raise ValueError(f"{name} must fit an int32, got {value}.")
    return array.astype(dtype)


def checked_state(sampler: Any, state: PyTree, like: PyTree = NotImplemented) -> PyTree:
    """Accepts what `init` returned or, given the state before it, what `refresh` did."""
    method = f"{type(sampler).__name__}.{'init' if like is NotImplemented else 'refresh'}"
    for leaf in jax.tree.leaves(state):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"{method} must return a pytree of arrays, got {leaf!r} in it.")
    # A weak type would change at the first write, and compile the user's step again.
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    if like is not NotImplemented and (got := _outline(state)) != (wanted := _outline(like)):
        raise TypeError(f"{method} must return a state like that of init, {wanted}, got {got}.")
    return state


def _outline(state: PyTree) -> str:
    leaves, structure = jax.tree.flatten(state)
    return f"{structure} of {', '.join(f'{x.dtype}{list(x.shape)}' for x in leaves) or 'nothing'}"


def checked_draw(sampler: Any, drawn: Any, count: int) -> tuple[jax.Array, jax.Array]:
    """Accepts what `draw` returned. One probability may stand for all rows."""
    if isinstance(drawn, tuple | list) and len(drawn) == 2:
        position, chance = map(jnp.asarray, drawn)
        has_shapes = position.shape == (count,) and chance.shape in ((), (count,))
        if has_shapes and jnp.issubdtype(position.dtype, jnp.integer):
            return position.astype(jnp.int32), jnp.broadcast_to(chance, count).astype(jnp.float32)
    got = _outline(jax.tree.map(jnp.asarray, drawn))
    raise TypeError(
        f"{type(sampler).__name__}.draw must return integer positions [{count}] and their "
        f"probabilities [{count}], got {got}."
    )


class _NoAge(Node):
    """Stands in for the ages, so that a law which uses them is told why it cannot."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            "refresh gets no entries.age: every write changes the ages of a whole stream, so a "
            "state made from them would be out of date. To draw by age, use Recent, or newest "
            "with shift."
        )

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __neg__ = __getitem__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __jax_array__ = astype = _refuse


def without_age(entries: Entries) -> Entries:
    """Returns the entries as `refresh` gets them."""
    return entries.replace(age=_NoAge())
