"""Steps from the episodes of a Minari dataset."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr
from tqdm import tqdm

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import FLAG, Field, LeadingAxes, Schema, as_array, check_nesting
from jreplay._core.buffer import Buffer
from jreplay._datasets.columns import as_column, by_part
from jreplay._datasets.finite import NonFinite, check_rewards
from jreplay._datasets.loader import Into, Recording, Target


def from_minari(
    dataset: Any,
    *,
    exclude: str | Iterable[str] = (),
    into: Into | None = None,
    **init_options: Any,
) -> Buffer | Into:
    """Returns a buffer that holds every step of a Minari dataset, final observations included.

    An episode whose last step has neither flag is stored as truncated. `infos` are not read.

    Args:
        dataset: A `minari.MinariDataset`, whole, filtered or split.
        exclude: Fields of a `Dict` or `Tuple` space of observations or actions to leave out, such
            as `"mission"`, or `"task/text"` for a nested one. A `Text` field must be among them.
        into: As in `from_arrays`.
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
    return Target(init_options, into).load(_recording(dataset, exclude))


def _recording(dataset: Any, exclude: Any) -> Recording:
    indices = np.asarray(dataset.episode_indices)
    # The last episode shows at once whether the metadata claims more than there are.
    first, _ = _episodes(dataset, indices[[0, -1]])
    excluded = _check_excluded(exclude, first)
    fields = _fields(_steps(first, excluded))
    schema, non_finite = Schema.of(fields), NonFinite()

    def checked(episode: Any) -> Step:
        name = f"episode {episode.id}: step"
        leaves = schema.check(
            _steps(episode, excluded), LeadingAxes((), timed=True), None, root=name
        )
        steps: Step = schema.structure.unflatten(leaves)
        steps.truncated[-1:] |= ~steps.terminated[-1:]
        return steps

    def ends_of(episode: Any) -> np.ndarray:
        steps = checked(episode)

        def where(_: int) -> str:
            return f"episode {episode.id}"

        check_rewards("rewards", steps.reward, where)
        for tree in (steps.obs, steps.next_obs):
            for path, leaf in jax.tree.leaves_with_path(tree):
                non_finite.check("observations" + keystr(path), leaf, where)
        return steps.terminated | steps.truncated

    # Metadata has the lengths, but flags inside an episode take slots too.
    episodes = _episodes(dataset, indices)
    ends = list(map(ends_of, tqdm(episodes, "Checking", len(indices), False, unit="episode")))
    starts = np.cumsum([0, *map(len, ends)])
    unfinished: dict[int, Step] = {}

    def read(rows: np.ndarray) -> Step:
        wanted, pieces = dict(by_part(starts, rows)), []
        new = _episodes(dataset, indices[[i for i in wanted if i not in unfinished]])
        for i in unfinished.keys() - wanted.keys():
            del unfinished[i]
        for i, within in wanted.items():
            steps = unfinished.pop(i) if i in unfinished else checked(next(new))
            pieces.append(_rows(steps, within))
            # Minari reads only whole episodes, so one is kept until its last step has been taken.
            if within[-1] + 1 - within[0] > len(within) or within[-1] + 1 < len(ends[i]):
                unfinished[i] = steps
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)

    return Recording(fields, int(starts[-1]), read, non_finite, np.concatenate(ends))


def _episodes(dataset: Any, indices: np.ndarray) -> Iterator[Any]:
    try:
        yield from dataset.iterate_episodes(indices)
    except (KeyError, FileNotFoundError) as error:
        raise ValueError(
            f"The dataset claims {len(dataset):,} episodes, but its files lack some of them. "
            f"Download or write it again. ({error})"
        ) from error


def _rows(tree: PyTree, rows: slice | np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _check_excluded(exclude: Any, episode: Any) -> set[str]:
    is_one = isinstance(exclude, str) or not isinstance(exclude, Iterable)
    excluded = {str(name) for name in ([exclude] if is_one else exclude)}
    known: set[str] = set()
    for space in ("observations", "actions"):
        check_nesting(space, tree := getattr(episode, space))
        for path, _ in jax.tree.leaves_with_path(tree, lambda x: isinstance(x, list)):
            known |= {keystr(path[: i + 1], simple=True, separator="/") for i in range(len(path))}
    if unknown := sorted(excluded - known):
        raise ValueError(
            f"exclude names {unknown[0]!r}, but the fields of the observations and actions are "
            f"{sorted(known)}."
        )
    return excluded


def _kept(value: Any, name: str, label: str, excluded: set[str]) -> PyTree:
    """Returns the arrays of a space. `name` is its path for `exclude`, and `label` for errors."""
    if isinstance(value, dict | tuple):
        kept = {}
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if (path := f"{name}/{key}".removeprefix("/")) not in excluded:
                kept[key] = _kept(member, path, f"{label}[{key!r}]", excluded)
        return kept if isinstance(value, dict) else tuple(kept.values())
    if name and isinstance(value, list) and any(isinstance(row, str) for row in value):
        raise TypeError(
            f"{label} must be an array of numbers, got text. Leave it out with exclude={name!r}."
        )
    return as_array(label, value)


def _steps(episode: Any, excluded: set[str]) -> Step:
    def arrays(name: str) -> PyTree:
        tree = _kept(getattr(episode, name), "", name, excluded)
        if not jax.tree.leaves(tree):
            raise ValueError(f"exclude leaves nothing of the {name}. Keep a field of numbers.")
        return tree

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
    fields = jax.tree.map(lambda x: as_column("episode", x).field, steps)
    # One episode may pay only whole numbers, and the next fractions.
    reward = Field(fields.reward.shape, jax.dtypes.canonicalize_dtype(float))
    return fields.replace(reward=reward, terminated=FLAG, truncated=FLAG)
