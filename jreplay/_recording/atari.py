"""The lives and the games of ALE, as its `info` reports them."""

from typing import Any

import jax
import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.schema import Shape
from jreplay._recording.stacks import Stacks

Info = dict[str, Any]


class Lives:
    """Makes an episode of each life, while the game goes on."""

    def __init__(self, streams: Shape, stacks: Stacks | None) -> None:
        self._stacks = stacks
        self._lives, self._age = np.zeros(streams, int), np.zeros(streams, int)

    def begin(self, info: Info, rows: Any) -> None:
        if "lives" not in info:
            raise ValueError(
                'terminal_on_life_loss needs info["lives"], as ALE gives it. Leave it out.'
            )
        self._lives = np.where(rows, info["lives"], self._lives)
        self._age = np.where(rows, 0, self._age)

    def step(self, info: Info, ended: Any) -> np.ndarray:
        """Flags the streams that have lost a life."""
        lives = np.where(ended, info.get("final_info", info)["lives"], info["lives"])
        is_lost = lives < self._lives
        self._lives, self._age = lives, np.where(is_lost & ~np.asarray(ended), 0, self._age + 1)
        return is_lost

    def shown(self, obs: PyTree) -> PyTree:
        """A stored stack reaches back only to the start of its life, so the agent's must too."""
        if (stacks := self._stacks) is None or self._age.min() >= stacks.size - 1:
            return obs
        return jax.tree.map(lambda leaf: stacks.padded(leaf, self._age), obs)


class Games:
    """Finds ALE's `life_loss_info`, which shows only in what the vector environment does."""

    def __init__(self) -> None:
        self._first_frame = np.zeros((), int)

    def follow(self, info: Info, restarted: Any) -> None:
        first_frame = info["frame_number"] - info["episode_frame_number"]
        if np.any(restarted & (first_frame == self._first_frame)):
            raise ValueError(
                "ALE ended an episode and did not reset its game, as it does with "
                "life_loss_info=True. Leave that out, and give record terminal_on_life_loss=True."
            )
        self._first_frame = first_frame
