"""The structure, shapes and dtypes of an item, as JSON and back."""

import collections
import enum
import json
from collections.abc import Container, Iterable, Iterator
from dataclasses import fields
from typing import Any, cast

import jax
import jax.numpy as jnp

from jreplay._base import versions
from jreplay._base.pytree import PyTree
from jreplay._base.records import (
    Batch,
    Chunk,
    HindsightTransition,
    Sequence,
    Stats,
    Step,
    Transition,
)
from jreplay._base.schema import Field, is_key

Json = dict[str, Any]

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Step, Transition, HindsightTransition, Sequence, Chunk, Batch, Stats)
}
_PLAIN = (str, int, float, bool, type(None))
_NODES = ("none", "array", "flag", "key", "dict", "list", "tuple", "other", *_RECORDS)


def check_known(kind: str, names: Iterable[Any], known: Container[Any]) -> None:
    """Refuses a name that this release never writes. The manifest's checksum rules out damage."""
    for name in names:
        if name not in known:
            raise ValueError(
                f"The checkpoint has the unknown {kind} {name!r}, so it needs a newer jreplay."
            )


def describe(node: PyTree, with_code: bool) -> Json:
    """Returns the description of a pytree of `Field`s.

    A pickle can also hold `code`, the structure with which JAX rebuilds a user's own type of node.
    """
    if node is None:
        return {"type": "none"}
    if isinstance(node, Field):
        return _describe_field(node)
    kind = type(node)
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    named: list[Any] = [(_child_name(path), x) for path, x in children]
    head: Json = {"type": kind.__name__}
    if kind is dict and all(map(_is_plain, node)):
        named = [(path[0].key, x) for path, x in children]
    elif kind in (list, tuple):
        named = list(enumerate(node))
    elif kind in _RECORDS.values():  # Without its empty fields, a record can gain new ones.
        named = [(name, x) for name, x in named if x is not None]
    else:
        static = cast(Any, structure).node_data()[1]
        head = {"type": "other", "class": kind.__name__, "static": list(_plain_values(static))}
        if kind is collections.OrderedDict and not all(map(_is_plain, node)):
            head["class"] = "collections.OrderedDict"  # Or `rebuild` would give enums as strings.
        if with_code:
            head["code"] = structure
    return head | {"children": [[name, describe(child, with_code)] for name, child in named]}


def _child_name(path: Any) -> str:
    key = getattr(path[0], "key", None)
    return str(key.name) if isinstance(key, enum.Enum) else jax.tree_util.keystr(path, simple=True)


def _describe_field(field: Field) -> Json:
    if not is_key(field.dtype):
        head = {"type": "flag" if field.flag else "array", "dtype": field.dtype.name}
        return head | {"shape": list(field.shape)}
    return {"type": "key", "impl": str(versions.key_impl(field.dtype)), "shape": list(field.shape)}


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else type(key) in _PLAIN


def _plain_values(static: Any) -> Iterator[Any]:
    """The strings, numbers and enum names in static data. Other objects have no lasting name."""
    if isinstance(static, tuple | list):
        for part in static:
            yield from _plain_values(part)
    elif isinstance(static, enum.Enum):
        yield static.name
    elif static is not None and type(static) in _PLAIN:
        yield static


def nodes(node: Json, name: str = "item") -> Iterator[tuple[str, Json]]:
    """Yields the path and description of every node, depth first."""
    yield name, node
    for key, child in node.get("children", ()):
        yield from nodes(child, name + _step(node, key))


def check_nodes(item: Json) -> None:
    """Refuses the types of node, and the fields of records, that a later release has added."""
    for _, node in nodes(item):
        check_known("type of item", [kind := node["type"]], _NODES)
        if kind in _RECORDS:
            known = [field.name for field in fields(_RECORDS[kind])]
            check_known(f"{kind} field", (key for key, _ in node["children"]), known)


def rebuild(node: Json, name: str = "item") -> PyTree:
    """The inverse of `describe`. Raises for a node type that only `like` can supply."""
    kind = node["type"]
    if kind == "none":
        return None
    if kind == "key":
        return Field(tuple(node["shape"]), versions.key_dtype(node["impl"]))
    if kind in ("array", "flag"):
        return Field(tuple(node["shape"]), jnp.dtype(node["dtype"]), flag=kind == "flag")
    if needs_code(node):
        raise ValueError(
            f"{name} was saved as {show(node)}, which a checkpoint cannot rebuild because it "
            "holds no code. Pass like=, made with the arguments that the saved buffer had at init."
        )
    children = [rebuild(child, name + _step(node, key)) for key, child in node["children"]]
    if "code" in node:
        return node["code"].unflatten(children)
    if kind == "other":
        return collections.OrderedDict(zip(node["static"], children, strict=True))
    if kind in ("list", "tuple"):
        return children if kind == "list" else tuple(children)
    named = dict(zip(_keys(node), children, strict=True))
    if kind == "dict":
        return named
    return _RECORDS[kind](**{field.name: named.get(field.name) for field in fields(_RECORDS[kind])})


def needs_code(node: Json) -> bool:
    """Whether the node is of a user's own type, and lacks what would rebuild it."""
    return node["type"] == "other" and "code" not in node and not _is_ordered_dict(node)


def _is_ordered_dict(node: Json) -> bool:
    """Its static values are its keys, unless `_plain_values` has split or dropped some."""
    return node["class"] == "OrderedDict" and list(map(str, node["static"])) == _keys(node)


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list | tuple) else key


def _keys(node: Json) -> list[Any]:
    return [_as_key(key) for key, _ in node.get("children", ())]


def difference(saved: Json, like: Json) -> str | None:
    """Says where two descriptions first differ."""
    for (name, ours), (_, theirs) in zip(nodes(saved), nodes(like), strict=True):
        if not are_alike(ours, theirs):
            return f"{name} was saved as {show(ours)}, but like has {show(theirs)}"
    return None


def are_alike(one: Json, other: Json) -> bool:
    """Compares two nodes, but not what is below their children's names."""
    return _outline(one) == _outline(other)


def _outline(node: Json) -> str:
    """Leaves out the name of a class: renaming one must not strand its checkpoints."""
    return json.dumps(node | {"children": _keys(node), "class": None, "code": None}, sort_keys=True)


def _step(node: Json, key: Any) -> str:
    return f"[{_as_key(key)!r}]" if node["type"] in ("dict", "list", "tuple") else f".{key}"


def show(node: Json) -> str:
    """Returns a node in words."""
    if "shape" in node:
        return f"{node.get('dtype') or node['impl'] + ' key'}{node['shape']}"
    if node["type"] == "none":
        return "None"
    static = f" and static values {node['static']}" if node.get("static") else ""
    return f"a {node.get('class', node['type'])} with entries {_keys(node)}{static}"
