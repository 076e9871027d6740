"""One pass through a Linen module."""

from typing import Any

import jax
from flax import errors, linen

from jreplay._base.pytree import PyTree

_FOLLOW_THE_LEARNER = 'use_running_average=not self.is_mutable_collection("batch_stats")'


def call(
    module: linen.Module,
    variables: dict[str, PyTree],
    args: tuple[PyTree, ...],
    keys: dict[str, jax.Array | None],
    mutable: tuple[str, ...],
) -> tuple[Any, PyTree]:
    """Returns the output and the variables other than parameters, after the pass."""
    rngs = {name: key for name, key in keys.items() if key is not None}
    try:
        output, changed = module.apply(variables, *args, rngs=rngs, mutable=list(mutable))
    except errors.InvalidRngError as error:
        raise ValueError(
            "The module draws from a random stream that has no key. Name the stream in "
            "dqn.init(rngs=...), and pass key= to dqn.q_values. To run without noise where there "
            'is no key, write deterministic=not self.has_rng("dropout") in the module.'
        ) from error
    except errors.ModifyScopeVariableError as error:
        raise ValueError(
            "The module changes a collection that is fixed in this pass. Name the collection in "
            "dqn.init(mutable=...). It is then mutable only in the pass that learns, so give "
            f"BatchNorm {_FOLLOW_THE_LEARNER}."
        ) from error
    for name in mutable:
        pairs = zip(jax.tree.leaves(variables[name]), jax.tree.leaves(changed[name]), strict=True)
        if all(old is new for old, new in pairs):
            raise ValueError(
                f"mutable names {name!r}, but the module does not change it. "
                f"Give BatchNorm {_FOLLOW_THE_LEARNER}."
            )
    return output, {name: x for name, x in {**variables, **changed}.items() if name != "params"}
