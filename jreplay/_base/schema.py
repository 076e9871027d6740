"""The shapes and dtypes of an item, and the check of what users write against them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base.checks import MAX_NESTING, is_traced
from jreplay._base.matching import leaves_like
from jreplay._base.pytree import PyTree
from jreplay._base.records import Step

Shape = tuple[int, ...]
Read = Callable[[str, Any], Any]
"""`as_array`, or a function like it."""
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_LARGEST = float(np.finfo(np.float32).max)
_WIDEST = {np.longdouble: np.float64, np.clongdouble: np.complex128}


@functools.cache
def is_key(dtype: Any) -> bool:
    """Whether this is the dtype of typed PRNG keys."""
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def is_narrow_float(dtype: Any) -> bool:
    """Whether this is a float of 8 or 16 bits. Those are stored as integers."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.finfo(dtype).bits in (8, 16)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_gradient(name: str, value: jax.Array) -> jax.Array:
    return value


@_without_gradient.defjvp
def _(name: str, values: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
    raise TypeError(
        f"{name} is stored as {values[0].dtype}, through which a buffer cannot carry a gradient. "
        "Give the example float32 there, or write jax.lax.stop_gradient of the value."
    )


@functools.cache
def _kind(dtype: Any) -> int | None:
    """The place in `_KINDS`: a value fits a field of its own kind or a later one."""
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


def as_array(name: str, value: Any) -> Any:
    """Returns a NumPy or JAX array of numbers or keys, without touching a device."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":  # The usual case, quickly.
        return value
    if isinstance(value, (list, tuple)) and any(map(is_traced, jax.tree.leaves(value))):
        value = jnp.asarray(value)
    try:
        array = value if _is_in_jax(value) else np.asarray(value)
    except (ValueError, TypeError) as error:
        raise TypeError(f"{name} must be an array or a number: {error}") from None
    if not is_key(array.dtype) and _kind(array.dtype) is None:
        if isinstance(value, int):
            raise ValueError(
                f"{name} is {value}, which fits no integer dtype. Store it as a float."
            )
        got = f"dtype {array.dtype}" if hasattr(value, "dtype") else f"a {type(value).__name__}"
        raise TypeError(f"{name} must be an array or a number, got {got}. Encode or remove it.")
    return array


def _is_in_jax(value: Any) -> bool:
    is_number = isinstance(value, (int, float, np.generic))
    return not is_number and (isinstance(value, jax.Array) or is_traced(value))


def detached(array: Any) -> Any:
    """Copies a NumPy array. JAX may read it after the call, when the user has reused it."""
    return array.copy() if isinstance(array, np.ndarray) else array


@functools.cache
def _range(dtype: Any) -> tuple[int, int]:
    return (0, 1) if dtype == np.bool_ else (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))


@functools.cache
def _largest(dtype: Any) -> np.longdouble:
    """The largest finite magnitude of a number, or of each part of a complex one."""
    if _kind(dtype) in (0, 1):
        return np.longdouble(max(map(abs, _range(dtype))))
    info = np.finfo(dtype) if dtype.type in _WIDEST else jnp.finfo(dtype)
    return np.longdouble(info.max)


@functools.cache
def _keeps(dtype: Any, number: float) -> bool:
    """Whether a float dtype has this infinity, NaN or zero. Some of 8 bits and fewer do not."""
    with np.errstate(invalid="ignore"):
        return np.array_equal(np.float32(number).astype(dtype).item(), number, equal_nan=True)


@functools.cache
def _overflow_above(dtype: Any, wide: Any) -> Any:
    """The largest number of the dtype `wide` that rounds to a finite one of `dtype`."""
    largest = _largest(dtype)
    half_step = np.ldexp(np.longdouble(jnp.finfo(dtype).eps), np.frexp(largest)[1] - 2)
    tie = wide.type(largest + half_step)
    with np.errstate(over="ignore", invalid="ignore"):
        return tie if np.isfinite(tie.astype(dtype)) else np.nextafter(tie, wide.type(0))


def _float_misfits(value: Any, dtype: Any) -> Any:
    """Flags the entries that a float or complex dtype cannot hold, even rounded.

    It compares with a bound, because XLA may skip the rounding in a cast there and back.
    """
    may_overflow = _largest(value.dtype) > _largest(dtype)
    is_ordinary = dtype.itemsize > 1
    if is_ordinary and not may_overflow:
        return None
    if _kind(value.dtype) == 3:
        return _either_part(value, dtype)
    xp = np if isinstance(value, np.ndarray) else jnp
    if _kind(value.dtype) != 2 or value.dtype.itemsize < 4:
        value = value.astype(np.float32)
    bound, size = _overflow_above(dtype, np.dtype(value.dtype.type)), xp.abs(value)
    misfits = size > bound
    if xp is np and is_ordinary and not misfits.any():  # The usual case, quickly.
        return None
    if _keeps(dtype, math.inf):
        misfits &= xp.isfinite(value)
    if not _keeps(dtype, math.nan):
        misfits |= xp.isnan(value)
    return misfits if _keeps(dtype, 0.0) else misfits | (value <= 0)


def _either_part(value: Any, dtype: Any) -> Any:
    real, imag = (_float_misfits(part, dtype) for part in (value.real, value.imag))
    return imag if real is None else real if imag is None else real | imag


@dataclasses.dataclass(frozen=True)
class Field:
    """One leaf of an item. A `flag` is a bool that users may also write as 0 or 1."""

    shape: Shape
    dtype: Any
    flag: bool = False

    def misfits(self, value: Any) -> Any:
        """Flags the entries that a cast would change by more than rounding; None if none can."""
        if _kind(self.dtype) is None or value.dtype in (self.dtype, np.bool_):
            return None
        if _kind(self.dtype) in (2, 3):
            return _float_misfits(value, self.dtype)
        if _kind(value.dtype) == 2:
            return (value != 0) & (value != 1)
        (low, high), (least, most) = _range(self.dtype), _range(value.dtype)
        if low <= least and most <= high:
            return None
        if isinstance(value, np.ndarray) and value.size == 1 and low <= value.item() <= high:
            return None
        bounds = np.array([max(low, least), min(high, most)], value.dtype)
        return (value < bounds[0]) | (value > bounds[1])

    def _holds(self) -> str:
        if _kind(self.dtype) in (0, 1):
            return "{} to {}".format(*_range(self.dtype))
        info = jnp.finfo(self.dtype)
        return f"{float(info.min):g} to {float(info.max):g}"

    def _remedy(self) -> str:
        if self.flag:
            return "Pass bools."
        has_32_bits = self.dtype.itemsize == (8 if _kind(self.dtype) == 3 else 4)
        if has_32_bits and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
            numbers = "integers" if _kind(self.dtype) == 1 else "floats"
            return f"JAX stores 64-bit {numbers} only with jax_enable_x64."
        return "Give the example a wider dtype."

    def check(self, name: str, array: Any, mask: Any = None) -> Any:
        """Refuses a dtype or concrete value that does not fit. Casts and copies NumPy arrays."""
        if array.dtype == self.dtype:
            return detached(array)
        got, wanted = _kind(array.dtype), _kind(self.dtype)
        if got is None or wanted is None:
            raise TypeError(
                f"{name} is stored as {self.dtype}, got {array.dtype}. Write the kind of key that "
                "the example had: jax.random.key_data and wrap_key_data convert them."
            )
        if got > max(wanted, 2 if self.flag else 1):
            raise TypeError(
                f"{name} is stored as {self.dtype}, got {array.dtype}, which would lose "
                "information. Cast it, or give the example the dtype that you write."
            )
        if is_traced(array):
            return array
        misfits = self.misfits(array)
        if misfits is not None and not is_traced(misfits):
            misfits = np.asarray(misfits)
            if mask is not None and not is_traced(mask):
                misfits = misfits & _spread(np.asarray(mask, bool), misfits)
            if misfits.any():
                raise ValueError(
                    f"{name} is stored as {self.dtype}, which holds {self._holds()}, got "
                    f"{np.asarray(array)[misfits][0]}. {self._remedy()}"
                )
        if not isinstance(array, np.ndarray):
            return array
        with np.errstate(over="ignore", invalid="ignore"):  # Masked entries may hold anything.
            return array.astype(self.dtype)


FLAG = Field((), np.dtype(bool), flag=True)


def _spread(mask: Any, like: Any) -> Any:
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))


@dataclasses.dataclass(frozen=True)
class Schema:
    """A pytree of fields, in a form that can be hashed."""

    structure: Any
    fields: tuple[Field, ...]
    paths: tuple[str, ...]

    @classmethod
    def of(cls, fields: PyTree) -> "Schema":
        """Flattens a pytree whose leaves are `Field`s."""
        leaves, structure = jax.tree.flatten_with_path(fields)
        paths = tuple(jax.tree_util.keystr(path) for path, _ in leaves)
        return cls(structure, tuple(field for _, field in leaves), paths)

    def __eq__(self, other: object) -> bool:
        """Only their hashes tell apart the structures of two dataclasses with the same fields."""
        return isinstance(other, Schema) and self._identity() == other._identity()

    def _identity(self) -> tuple[Any, ...]:
        return hash(self.structure), self.structure, self.fields, self.paths

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of one item."""
        return sum(math.prod(field.shape) * field.dtype.itemsize for field in self.fields)

    def tree(self) -> PyTree:
        """The inverse of `of`."""
        return self.structure.unflatten(self.fields)

    def check(
        self, item: PyTree, lead: "LeadingAxes", mask: Any, root: str = "", read: Read = as_array
    ) -> list[Any]:
        """Returns the leaves of what the user wrote, or raises."""
        root = root or ("items" if lead.timed else "item")
        try:
            leaves = self.structure.flatten_up_to(item)
        except (ValueError, TypeError):
            leaves = self._match_by_key(root, item)
        checked = []
        for path, field, leaf in zip(self.paths, self.fields, leaves, strict=True):
            if leaf is None or isinstance(leaf, dict):
                raise self._structure_error(root, item)
            array = read(name := root + path, leaf)
            lead.check(name, array.shape, field.shape)
            checked.append(field.check(name, array, mask))
        return checked

    def cast(self, leaves: list[Any], leading: int) -> tuple[PyTree, jax.Array | None]:
        """Makes items of checked leaves, some of which may be None.

        Also flags, under so many leading axes, those that did not fit. None if all must.
        """
        values, lost = [], None
        for path, field, leaf in zip(self.paths, self.fields, leaves, strict=True):
            if leaf is not None and leaf.dtype != field.dtype:
                if (misfits := field.misfits(leaf)) is not None:
                    misfits = misfits.any(axis=tuple(range(leading, leaf.ndim)))
                    lost = misfits if lost is None else lost | misfits
                leaf = leaf.astype(field.dtype)
            if leaf is not None and is_narrow_float(field.dtype):
                leaf = _without_gradient("item" + path, leaf)
            values.append(leaf)
        return self.structure.unflatten(values), lost

    def _match_by_key(self, root: str, item: PyTree) -> list[Any]:
        check_nesting(root, item)
        try:
            return leaves_like(self.tree(), item, root)
        except ValueError:
            raise self._structure_error(root, item) from None

    def _structure_error(self, root: str, item: PyTree) -> ValueError:
        check_nesting(root, item)
        leaves, structure = jax.tree.flatten_with_path(item)
        given = [jax.tree_util.keystr(path) for path, _ in leaves]
        faults = [f"{root}{path} is missing" for path in self.paths if path not in given]
        faults += [f"{root}{path} is surplus" for path in given if path not in self.paths]
        return ValueError(
            f"{root} must have the structure of the example given to init"
            f"{': ' if faults else ''}{', '.join(faults[:8])}. "
            f"Expected {self.structure}, got {structure}."
        )


@dataclasses.dataclass
class LeadingAxes:
    """The axes that come before a field's own: `[*streams]`, or `[T, *streams]` if `timed`.

    The first array checked decides T.
    """

    streams: Shape
    timed: bool
    steps: int | None = None

    def check(self, name: str, got: Shape, own: Shape) -> None:
        """Refuses any other shape, and guesses what went wrong."""
        each = self.streams + own
        if got == each and not self.timed:
            return
        if self.timed and self.steps is None and len(got) == len(each) + 1:
            self.steps = got[0]
        time: tuple[Any, ...] = ("T" if self.steps is None else self.steps,) if self.timed else ()
        if got == time + each:
            return
        if self.timed and got == each:
            fix = "It has no time axis: use add for a single step."
        elif not self.timed and got[1:] == each and got:
            fix = "It has one axis too many: use extend for several steps"
            fix += "." if self.streams else ", or streams=N for a vector environment, even of one."
        elif self.streams and got[len(time) :] == own:
            fix = f"The stream axis is missing: this buffer has streams={self.streams}."
        elif self.timed and got[1:] == each:
            fix = "Every field, the mask and the priority need the same number of steps."
        elif self.timed and got[: len(self.streams)] + got[len(self.streams) + 1 :] == each:
            fix = "Time comes first, as lax.scan stacks it: move that axis to the front."
        else:
            fix = "Nothing is broadcast, and the example has no stream or time axis."
        expected = f"({', '.join(map(str, time + each))}{',' * (len(time + each) == 1)})"
        raise ValueError(f"{name} must have shape {expected}, got {got}. {fix}")


def check_mask(mask: Any, lead: LeadingAxes, read: Read = as_array) -> Any:
    """Returns the mask as an array of bools or of 0/1 numbers; None stays None."""
    if mask is None:
        return None
    array = read("mask", mask)
    lead.check("mask", array.shape, ())
    return FLAG.check("mask", array)


def check_priority(priority: Any) -> Any:
    """Returns an array of real numbers. Finite ones stay finite in float32."""
    array = as_array("priority", priority)
    if _kind(array.dtype) not in (0, 1, 2):
        raise TypeError(f"priority must be real numbers, such as TD errors, got {array.dtype}.")
    if array.dtype == np.float64:
        xp = np if isinstance(array, np.ndarray) else jnp
        # The sum of squares is a bound that NumPy finds several times faster than the largest.
        if xp is jnp or not np.vdot(array, array) <= _LARGEST:
            array = xp.where(xp.isfinite(array), xp.clip(array, -_LARGEST, _LARGEST), array)
    return array.astype(np.float32) if isinstance(array, np.ndarray) else array


def field_of(name: str, leaf: Any) -> Field:
    """Returns the field that stores values like this one."""
    array = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else as_array(name, leaf)
    dtype = array.dtype
    if not is_key(dtype):
        # JAX has neither long doubles nor the other byte order, which files can bring.
        dtype = np.dtype(_WIDEST.get(dtype.type, dtype.type))
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    return Field(tuple(array.shape), dtype)


def check_nesting(name: str, tree: PyTree) -> None:
    """Refuses a pytree that is absurdly deep, or that holds itself."""
    level = [tree]
    for _ in range(MAX_NESTING + 1):
        level = list({id(child): child for node in level for child in _children(node)}.values())
    if level:
        raise ValueError(f"{name} is nested more than {MAX_NESTING} levels deep. Flatten it.")


def _children(node: PyTree) -> list[PyTree]:
    visits = itertools.count()  # The first is that of the node itself.
    children, structure = jax.tree.flatten(node, is_leaf=lambda _: next(visits) > 0)
    return [] if jax.tree_util.treedef_is_leaf(structure) else children


def fields_of(example: PyTree) -> PyTree:
    """Returns the example with a `Field` in place of each leaf."""

    def field(path: Any, leaf: Any) -> Field:
        return field_of("example" + jax.tree_util.keystr(path), leaf)

    check_nesting("example", example)
    if not jax.tree.leaves(example):
        raise ValueError("example holds no arrays. Pass one item like those that you will add.")
    if not isinstance(example, Step):
        return jax.tree.map_with_path(field, example)
    # Many environments pay a Python 0 first and fractions later.
    reward = jax.tree.map(lambda r: float(r) if isinstance(r, int) else r, example.reward)
    fields = jax.tree.map_with_path(field, example.replace(reward=reward))

    def as_flag(field: Field) -> Field:
        return dataclasses.replace(field, flag=field.dtype == jnp.bool_)

    return fields.replace(
        terminated=jax.tree.map(as_flag, fields.terminated),
        truncated=jax.tree.map(as_flag, fields.truncated),
    )
