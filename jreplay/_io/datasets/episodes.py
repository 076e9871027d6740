"""Steps from the episodes of a Minari dataset."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import FLAG, Field, LeadingAxes, Schema, as_array, field_of
from jreplay._core.buffer import Buffer
from jreplay._io.datasets.loader import Recording, load


def from_minari(dataset: Any, **init_options: Any) -> Buffer:
    """Returns a buffer that holds every step of a Minari dataset, final observations included.

    An episode whose last step has neither flag is stored as truncated. `infos` are not read.

    Args:
        dataset: A `minari.MinariDataset`, whole, filtered or split, whose spaces hold numbers.
        **init_options: As in `from_arrays`.

    Examples:
        >>> import minari  # doctest: +SKIP
        >>> dataset = minari.load_dataset("cartpole/random-v0")  # doctest: +SKIP
        >>> buffer = jreplay.from_minari(dataset, view=jreplay.Transitions(n=3))  # doctest: +SKIP
    """
    if not hasattr(dataset, "iterate_episodes"):
        raise TypeError(
            "dataset must be a MinariDataset, such as minari.load_dataset(name) returns, "
            f"got a {type(dataset).__name__}."
        )
    if not len(dataset):
        raise ValueError("The dataset has no episodes.")
    fields = _fields(_steps(dataset[0]))
    schema = Schema.of(fields)

    def checked(episode: Any) -> Step:
        name = f"episode {episode.id}: step"
        leaves = schema.check(_steps(episode), LeadingAxes((), timed=True), None, root=name)
        steps: Step = schema.structure.unflatten(leaves)
        steps.truncated[-1:] |= ~steps.terminated[-1:]
        return steps

    # Metadata has the lengths, but flags inside an episode take slots too.
    episodes = map(checked, tqdm(dataset, desc="Checking", unit="episode", leave=False))
    ends = [steps.terminated | steps.truncated for steps in episodes]
    starts = np.cumsum([0, *map(len, ends)])

    def read(start: int, stop: int, most: int) -> Iterator[Step]:
        chosen = np.flatnonzero((starts[1:] > start) & (starts[:-1] < stop))
        episodes = dataset.iterate_episodes(np.asarray(dataset.episode_indices)[chosen])
        for first, episode in zip(starts[chosen], episodes, strict=True):
            yield _rows(checked(episode), slice(max(start - first, 0), stop - first))

    return load(Recording(fields, np.concatenate(ends), read), init_options)


def _rows(tree: PyTree, rows: slice) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _steps(episode: Any) -> Step:
    def arrays(name: str) -> PyTree:
        return jax.tree.map_with_path(
            lambda path, leaf: as_array(name + jax.tree_util.keystr(path), leaf),
            getattr(episode, name),
            is_leaf=lambda node: isinstance(node, list),  # Text comes as a list of strings.
        )

    obs = arrays("observations")
    for leaf in jax.tree.leaves(obs):
        if len(leaf) != len(episode) + 1:
            raise ValueError(
                f"Episode {episode.id} has {len(episode)} steps, so it needs {len(episode) + 1} "
                f"observations, but it has {len(leaf)}. Leave it out with filter_episodes."
            )
    return Step(
        obs=_rows(obs, slice(-1)),
        action=arrays("actions"),
        reward=arrays("rewards"),
        next_obs=_rows(obs, slice(1, None)),
        terminated=episode.terminations,
        truncated=episode.truncations,
    )


def _fields(steps: Step) -> Step:
    fields = jax.tree.map(lambda x: field_of("episode", np.zeros(x.shape[1:], x.dtype)), steps)
    # One episode may pay only whole numbers, and the next fractions.
    reward = Field(fields.reward.shape, jax.dtypes.canonicalize_dtype(float))
    return fields.replace(reward=reward, terminated=FLAG, truncated=FLAG)
