"""Writes a buffer's episodes as a Minari dataset."""

import inspect
import itertools
import re
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import is_key
from jreplay._core.contents import episodes


def to_minari(buffer: Any, dataset_id: str, **options: Any) -> Any:
    """Writes every episode to a new local Minari dataset, and returns the `MinariDataset`.

    `extras` become the `infos`, with zeros for the final observation. It needs the extra `minari`,
    with Minari 0.5.4 or later.

    Args:
        buffer: A `Buffer` or a `Memory`, under a view of `Step`s.
        dataset_id: A name such as `"cartpole/dqn-v0"`, which is not in use.
        **options: As in `minari.create_dataset_from_buffers`, such as `env` and `author`. Without
            `env` or spaces, each leaf gets a `Box` as wide as its dtype. Images are stored without
            loss, unless you pass `jpeg_encoding=True`.

    Examples:
        >>> jreplay.to_minari(buffer, "cartpole/dqn-v0", env="CartPole-v1")  # doctest: +SKIP
    """
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.storage import get_dataset_path

    if "jpeg_encoding" not in inspect.signature(minari.create_dataset_from_buffers).parameters:
        raise ImportError("to_minari needs Minari 0.5.4 or later: 0.5.3 stores images with loss.")
    if not re.search(r"-v\d+$", str(dataset_id)):
        raise ValueError(f'dataset_id must end in a version, as in "{dataset_id}-v0".')
    stored: Iterator[Step] = buffer.episodes() if hasattr(buffer, "episodes") else episodes(buffer)
    if (first := next(stored, None)) is None:
        raise ValueError("buffer holds no steps, so there is nothing to write.")
    if not isinstance(first.reward, np.ndarray):
        raise TypeError("Minari stores one array of rewards, but reward is a pytree. Combine it.")
    obs, action, _ = (_nested(name, getattr(first, name)) for name in ("obs", "action", "extras"))
    if options.get("env") is None:
        options = {"observation_space": _space(obs), "action_space": _space(action)} | options

    def converted(steps: Step) -> Any:
        obs = jax.tree.map(
            lambda a, b: np.concatenate([a, b[-1:]]),
            *(_nested("obs", x) for x in (steps.obs, steps.next_obs)),
        )
        infos = _nested("extras", steps.extras)
        infos = jax.tree.map(lambda x: np.concatenate([x, np.zeros_like(x[-1:])]), infos)
        return EpisodeBuffer(
            observations=obs,
            actions=_nested("action", steps.action),
            rewards=_nested("reward", steps.reward),
            terminations=steps.terminated,
            truncations=steps.truncated,
            infos=infos if isinstance(infos, dict | None) else {"extras": infos},
        )

    folder = get_dataset_path(dataset_id)
    is_new = not folder.exists()
    try:
        every: Any = map(converted, itertools.chain([first], stored))
        options = {"jpeg_encoding": False} | options
        dataset = minari.create_dataset_from_buffers(dataset_id, every, **options)
        _check_fits("obs", obs, dataset.observation_space)
        _check_fits("action", action, dataset.action_space)
        return dataset
    except BaseException:
        if is_new:  # Half a dataset would pass for a whole one.
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _check_fits(name: str, rows: PyTree, space: Any) -> None:
    """Minari writes whatever it is given. Bounds are not compared, as data may be normalized."""
    member = space.sample()
    shapes = jax.tree.map(lambda x: str(x.shape[1:]), rows)
    wanted = jax.tree.map(lambda x: str(np.shape(x)), member)
    pairs = zip(jax.tree.leaves(rows), jax.tree.leaves(member), strict=False)
    has_fractions = any(x.dtype.kind == "f" != np.asarray(y).dtype.kind for x, y in pairs)
    if shapes != wanted or has_fractions:
        raise ValueError(f"{name} does not fit the space {space}: it is {_space(rows)}.")


def _nested(name: str, tree: PyTree) -> PyTree:
    """Returns the tree as dicts and tuples of arrays, in dtypes that HDF5 has."""
    if isinstance(tree, Mapping):
        if odd := [key for key in tree if not isinstance(key, str) or "/" in key]:
            raise TypeError(
                f"Minari needs keys that are strings without /, but {name} has {odd[0]!r}."
            )
        return {key: _nested(f"{name}[{key!r}]", x) for key, x in tree.items() if x is not None}
    if isinstance(tree, tuple | list):
        return tuple(_nested(f"{name}[{i}]", x) for i, x in enumerate(tree))
    if isinstance(tree, jax.Array) and is_key(tree.dtype):
        return np.asarray(jax.random.key_data(tree))
    if isinstance(tree, np.ndarray) and tree.dtype.type.__module__ != "numpy":  # Such as bfloat16.
        return tree.astype(np.float32 if jnp.issubdtype(tree.dtype, jnp.floating) else np.int8)
    if not isinstance(tree, np.ndarray | None):
        raise TypeError(
            f"Minari stores arrays, dicts and tuples, but {name} is a {type(tree).__name__}."
        )
    return tree


def _space(tree: PyTree) -> Any:
    from gymnasium import spaces

    if isinstance(tree, dict):
        return spaces.Dict({key: _space(x) for key, x in tree.items()})
    if isinstance(tree, tuple):
        return spaces.Tuple(tuple(map(_space, tree)))
    if tree is None:
        raise TypeError("Minari needs an observation and an action in every step, got None.")
    low, high = (0, 1) if tree.dtype == bool else (-np.inf, np.inf)
    if tree.dtype.kind in "iu":
        low, high = np.iinfo(tree.dtype).min, np.iinfo(tree.dtype).max
    return spaces.Box(low, high, tree.shape[1:], tree.dtype.type)
