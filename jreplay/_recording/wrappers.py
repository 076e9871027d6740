"""The recorders. One class follows the episodes, with a bool or an array of them for each flag."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from jreplay._base import checks
from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import FLAG, Shape, field_of
from jreplay._recording import conventions
from jreplay._recording.atari import Games, Info, Lives
from jreplay._recording.spaces import Copier, Leaves, fields_in, without_jax
from jreplay._recording.stacks import Stacks
from jreplay._recording.target import Target

Extras = Callable[[Info], PyTree]

_UNSEEN = "The recorder has seen no observation yet. Call reset on what record returned."
_FAILED = "The last step or reset raised, so the state of the environment is unknown. Call reset."
_ENDED = "An episode has ended, and this environment does not reset itself. Call reset."
_CUT = "The memory has ended this episode, so it could not give back the next stacks. Call reset."
_SKIPPED = "The stacks of frames reach back into the pause, which is not stored. Call reset."


class Recording:
    """Stores each step of `env` in the target.

    `flags ^ True` is the negation that works on both a bool and an array.
    """

    env: Any
    _flags: Callable[[Any], Any]
    """Copies what the environment returned as a flag for each stream."""
    _any: Callable[[Any], Any]
    _leaf: Callable[[Any], np.ndarray]
    """Returns flags as a flat array."""

    def __init__(
        self, env: Any, target: Target, extras: Extras | None, terminal_on_life_loss: bool
    ) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        streams, observations, actions = self._spaces()
        self._target, self._extras = target, extras
        mode = conventions.reset_mode(env)
        self._needs_resets = mode is AutoresetMode.DISABLED
        self._resets_at_once = mode is AutoresetMode.SAME_STEP
        self._resets_twice = mode is AutoresetMode.NEXT_STEP and conventions.resets_twice(env)
        obs = fields_in("observation_space", observations)
        fields = Step(
            obs=obs,
            action=fields_in("action_space", actions),
            reward=field_of("reward", 0.0),
            next_obs=obs,
            terminated=FLAG,
            truncated=FLAG,
        )
        fields, stack, pad = target.prepare(fields, streams, conventions.padding(env))
        self._observations = Copier("obs", fields.obs, streams)
        self._finals = Copier("final_obs", fields.obs, ())
        self._actions = Copier("action", fields.action, streams)
        self._rewards = Copier("reward", fields.reward, streams)
        self._stacks = Stacks(stack, pad, streams) if stack else None
        self._lives = Lives(streams, self._stacks) if terminal_on_life_loss else None
        self._games = Games() if conventions.is_vector_ale(env) else None
        self._all, self._none = self._flags(np.ones(streams)), self._flags(np.zeros(streams))

        self._obs: Leaves = []
        """A copy of the last observation."""
        self._is_over = self._none
        """The streams whose episode has ended, and that have not been reset."""
        self._is_open = self._none
        """The streams whose stored episode may have no end yet."""
        self._fault: str | None = _UNSEEN
        """Why no step can be taken before a reset."""
        self._is_paused = self._has_skipped = False

    def _spaces(self) -> tuple[Shape, gym.Space, gym.Space]:
        """Returns the streams, and the spaces of one stream's observations and actions."""
        raise NotImplementedError

    def _reset_rows(self, options: Any) -> Any:
        return self._all

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Info]:
        rows = self._reset_rows(options)
        kept = rows ^ True
        is_partial = self._any(kept)
        if is_partial and self._fault:
            raise ResetNeeded(f"{self._fault} Leave out reset_mask for that.")
        self._fault = _FAILED
        self._truncate(rows)
        obs, info = self.env.reset(seed=seed, options=options)
        seen = self._observations.leaves(obs)
        if is_partial:
            _check_kept(self._obs, seen, kept)
        else:
            self._has_skipped = False
        if self._games:
            self._games.follow(info, restarted=False)
        self._begin(seen, info, rows)
        if not self._resets_twice:
            self._is_over = self._is_over & kept
        obs = self._lives.shown(obs) if self._lives else obs
        self._obs, self._fault = seen, None
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Info]:
        if self._target.is_cut:
            self._target.is_cut = False
            if self._stacks and self._any(self._is_open):
                self._fault = self._fault or _CUT
        if self._fault:
            raise ResetNeeded(self._fault)
        was_over = self._any(self._is_over)
        if was_over and self._needs_resets:
            raise ResetNeeded(_ENDED)
        action = without_jax(action)
        taken = self._actions.leaves(action)
        self._fault = _FAILED
        obs, reward, terminated, truncated, info = self.env.step(action)

        seen = next_obs = self._observations.leaves(obs)
        is_terminal, is_cut = self._flags(terminated), self._flags(truncated)
        # With next-step reset, the step after an episode's end only resets.
        is_real, restarted, is_over = self._is_over ^ True, self._is_over, is_terminal | is_cut
        if self._lives:
            is_terminal = is_terminal | self._flags(self._lives.step(info, is_over))
        if self._resets_at_once:
            restarted, is_over = is_over, self._none
            next_obs = self._with_final(seen, info, restarted)
        if self._games:
            self._games.follow(info, restarted)
        if self._any(restarted):
            self._begin(seen, info, restarted)

        if self._is_paused:
            self._has_skipped = True
            self._truncate(self._all)
        elif self._any(is_real):
            before = self._obs
            mask = is_real if was_over else None
            if self._stacks:
                before, next_obs = self._stacks.newest(before, next_obs, mask)
            leaves = [*before, *taken, *self._rewards.leaves(reward), *next_obs]
            leaves += self._leaf(is_terminal), self._leaf(is_cut)
            self._add(leaves, info, mask, ended=restarted)
            self._is_open = is_real & ((is_terminal | is_cut) ^ True)
        obs = self._lives.shown(obs) if self._lives else obs
        self._obs, self._is_over, self._fault = seen, is_over, None
        return obs, reward, terminated, truncated, info

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stores none of the steps that are taken inside, as for an evaluation."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused
            if self._stacks and self._has_skipped and not was_paused:
                self._fault = self._fault or _SKIPPED

    def close(self, **options: Any) -> None:
        """Ends the open episodes, and closes the environment. The memory stays open."""
        try:
            self._truncate(self._all)
        finally:
            self.env.close(**options)

    @property
    def spec(self) -> Any:
        """That of the environment, because no spec can make the memory again."""
        return self.env.spec

    def _begin(self, obs: Leaves, info: Info, rows: Any) -> None:
        if self._stacks:
            self._stacks.check_start(obs, rows)
        if self._lives:
            self._lives.begin(info, rows)

    def _with_final(self, obs: Leaves, info: Info, ended: np.ndarray) -> Leaves:
        """Puts the final observations in place of those from a same-step reset."""
        if not ended.any():
            return obs
        if "final_obs" not in info:
            raise ValueError(
                'An episode ended with a same-step reset, but info has no "final_obs", so its '
                "last observation is lost. Use next-step reset."
            )
        leaves = [leaf.copy() for leaf in obs]
        for row in np.flatnonzero(ended):
            finals = self._finals.leaves(info["final_obs"][row])
            for leaf, final in zip(leaves, finals, strict=True):
                leaf.reshape(len(ended), -1)[row] = final
        return leaves

    def _add(self, leaves: Leaves, info: Info, mask: np.ndarray | None, ended: Any) -> None:
        extras = None
        if self._extras is not None:
            has_final = self._resets_at_once and "final_info" in info
            extras = self._extras(_merged(info, info["final_info"], ended) if has_final else info)
        if not self._any(self._is_open):
            self._target.claim()
        self._is_open = self._all  # If `add` is interrupted, it may have stored the step.
        self._target.add(leaves, extras, mask)

    def _truncate(self, rows: Any) -> None:
        if self._any(cut := self._is_open & rows):
            self._target.truncate(np.asarray(cut))
            self._is_open = self._is_open ^ cut


class Recorder(Recording, gym.Wrapper):  # type: ignore[override]
    """A single environment whose steps are stored."""

    _flags = _any = staticmethod(bool)
    _leaf = staticmethod({flag: np.array([flag]) for flag in (False, True)}.__getitem__)

    def _spaces(self) -> tuple[Shape, gym.Space, gym.Space]:
        return (), self.observation_space, self.action_space


class VectorRecorder(Recording, gym.vector.VectorWrapper):  # type: ignore[override]
    """A vector environment whose steps are stored, with a stream for each environment."""

    _flags = staticmethod(functools.partial(np.array, dtype=bool))
    _any = staticmethod(np.count_nonzero)
    _leaf = staticmethod(np.asarray)

    def _spaces(self) -> tuple[Shape, gym.Space, gym.Space]:
        return (self.num_envs,), self.single_observation_space, self.single_action_space

    def _reset_rows(self, options: Any) -> Any:
        mask = (options or {}).get("reset_mask", self._all)
        return Copier("reset_mask", FLAG, (self.num_envs,)).leaves(mask)[0]


def record(env: Any, target: Target, extras: Any, terminal_on_life_loss: Any) -> Recording:
    """Checks the arguments of `Memory.record`, and returns the wrapper that fits."""
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        raise TypeError(
            f"env must be a Gymnasium Env or VectorEnv, got a {type(env).__name__}. "
            "For another kind of environment, call add with each Step."
        )
    if extras is not None and not callable(extras):
        raise TypeError(
            f"extras must be a function that is called at each step, got a {type(extras).__name__}."
            " Write extras=lambda info: value."
        )
    kind = Recorder if isinstance(env, gym.Env) else VectorRecorder
    return kind(env, target, extras, checks.switch("terminal_on_life_loss", terminal_on_life_loss))


def _merged(info: Info, final: Info, ended: np.ndarray) -> Info:
    """Gives the streams that a same-step reset has restarted the info of their last step."""
    merged = info | final
    for key in info.keys() & final.keys():
        if isinstance(final[key], dict):
            merged[key] = _merged(info[key], final[key], ended)
        else:
            rows = ended.reshape(-1, *[1] * (final[key].ndim - 1))
            merged[key] = np.where(rows, final[key], info[key])
    return merged


def _check_kept(before: Leaves, after: Leaves, kept: np.ndarray) -> None:
    for pair in zip(before, after, strict=True):
        old, new = (leaf.reshape(len(kept), -1)[kept] for leaf in pair)
        if old.tobytes() != new.tobytes():
            raise ValueError(
                "reset changed observations that reset_mask left out, so this environment has no "
                'partial resets. Reset all of it, or make it with vectorization_mode="sync".'
            )
