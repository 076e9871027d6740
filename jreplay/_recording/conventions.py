"""How an environment resets itself and pads its stacks, and the environments that cannot say."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList


def _wrappers(env: Any, kind: type) -> Iterator[Any]:
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        if isinstance(env, kind):
            yield env
        env = env.env


def _may_change_obs(wrapper: VectorWrapper) -> bool:
    """Of Gymnasium's own steps, only one does. Of any other, nothing is known."""
    is_known = type(wrapper).step.__module__.startswith("gymnasium.")
    return isinstance(wrapper, gym.vector.VectorObservationWrapper) or not is_known


def is_vector_ale(env: Any) -> bool:
    return isinstance(env, VectorEnv) and hasattr(env.unwrapped, "ale")


def reset_mode(env: Any) -> AutoresetMode:
    """Also refuses a vector environment whose steps could not be pieced together."""
    if not isinstance(env, VectorEnv):
        resets_itself = any(_wrappers(env, gym.wrappers.Autoreset))
        return AutoresetMode.NEXT_STEP if resets_itself else AutoresetMode.DISABLED
    base: Any = env.unwrapped
    # An environment that takes the mode as an option writes it into metadata that others share.
    metadata = {} if base.metadata is VectorEnv.metadata else base.metadata
    if (mode := getattr(base, "autoreset_mode", metadata.get("autoreset_mode"))) is None:
        raise ValueError(
            f"{base} does not say when it resets an episode that has ended. Set "
            "env.unwrapped.autoreset_mode to its gymnasium.vector.AutoresetMode."
        )
    mode = AutoresetMode(mode)
    if mode is AutoresetMode.SAME_STEP and any(map(_may_change_obs, _wrappers(env, VectorWrapper))):
        raise ValueError(
            "With same-step reset, a vector wrapper that changes observations may leave the final "
            "ones unchanged. Wrap each environment of the vector instead, or use next-step reset. "
            "If your own wrapper changes none, put it around the recorder."
        )
    if any(_wrappers(env, DictInfoToList)):
        raise ValueError("record reads info as a dict. Put DictInfoToList around the recorder.")
    if is_vector_ale(env) and base.batch_size != base.num_envs:
        raise ValueError(
            "With batch_size, each step of ALE returns other games than the actions went to. "
            "Leave it out."
        )
    return mode


def resets_twice(env: Any) -> bool:
    """Whether a step after an episode's end only resets, even if `reset` came in between.

    Gymnasium's workers forget the end at a reset only if they have shared memory.
    """
    return isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory


def padding(env: Any) -> str | None:
    """Returns the `padding_type` of the environment's stacks, or None if it has no known ones."""
    base = env.unwrapped
    if is_vector_ale(env):
        return "zero"
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv):
        # Asking a worker for an attribute that it lacks would end it.
        is_stacked = all(base.call("has_wrapper_attr", "padding_type"))
        return base.get_attr("padding_type")[0] if is_stacked else None
    stackers = _wrappers(env, gym.wrappers.FrameStackObservation)
    return next((stacker.padding_type for stacker in stackers), None)
