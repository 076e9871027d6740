"""Pairs the leaves of what a user wrote with those of the example, matching mappings by key."""

from collections.abc import Mapping
from typing import Any

import jax

from jreplay._base.pytree import PyTree


def leaves_like(example: PyTree, tree: PyTree, root: str, *, partial: bool = False) -> list[Any]:
    """Returns what `tree` has in place of each leaf of the example, in the example's order.

    Any mapping stands for any other with the same keys. If `partial`, a mapping may also stand for
    a record or a tuple, and may leave entries out: each of their leaves is then None.

    Raises:
        ValueError: It names the first place, from `root`, where the two differ.
    """
    if example is None:
        if jax.tree.leaves(tree):
            raise ValueError(f"{root} is surplus")
        return []
    wanted, structure = _top(example)
    if structure.num_leaves > len(wanted):  # The example is itself a leaf.
        if tree is None or isinstance(tree, Mapping):
            raise ValueError(f"{root} must be an array, got {_kind(tree)}")
        return [tree]
    names = [_name(key) for key, _ in wanted]
    if isinstance(tree, Mapping) and (partial or isinstance(example, Mapping)):
        given = dict(tree)
    elif type(tree) is type(example) and _top(tree)[1] == structure:
        given = {_name(key): child for key, child in _top(tree)[0]}
    else:
        raise ValueError(f"{root} must be {_kind(example)} like the example's, got {_kind(tree)}")
    if surplus := [name for name in given if name not in names]:
        raise ValueError(f"{root}[{surplus[0]!r}] is surplus: the example has only {names} there")
    leaves = []
    for name, (key, child) in zip(names, wanted, strict=True):
        if name in given:
            leaves += leaves_like(child, given[name], f"{root}{key}", partial=partial)
        elif partial:
            leaves += [None] * len(jax.tree.leaves(child))
        else:
            raise ValueError(f"{root}{key} is missing")
    return leaves


def _top(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Returns a node's children with their keys, and its own level of the structure."""
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return [(path[0], child) for path, child in children if path], structure


def _name(key: Any) -> Any:
    """The key of a mapping, the name of a record's field, or the index in a tuple."""
    return next(getattr(key, kind) for kind in ("key", "name", "idx") if hasattr(key, kind))


def _kind(node: Any) -> str:
    if hasattr(node, "shape"):
        return "an array"
    return "None" if node is None else f"a {type(node).__name__}"
