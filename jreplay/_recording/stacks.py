"""Stacks of frames. A memory rebuilds them from single frames, so each one is checked."""

from typing import Any

import numpy as np

from jreplay._base.schema import Shape
from jreplay._recording.spaces import Leaves

_WHOLE = "Or leave stack out of the view, to store each observation whole."


class Stacks:
    """Observations `[*streams, size, ...]`, whose leaves may come flat."""

    def __init__(self, size: int, pad: str, streams: Shape) -> None:
        self.size, self._pad, self._shape = size, pad, (*streams, size, -1)

    def padded(self, leaf: Any, age: np.ndarray) -> np.ndarray:
        """Returns the stacks of episodes that began `age` steps ago, with these newest frames."""
        stack = np.reshape(leaf, self._shape)
        first = np.maximum(self.size - 1 - age, 0)[..., None, None]
        is_early = np.arange(self.size)[:, None] < first
        frame = np.take_along_axis(stack, first, axis=-2)
        padding = frame if self._pad == "reset" else np.zeros_like(frame)
        return np.where(is_early, padding, stack).reshape(leaf.shape)

    def check_start(self, obs: Leaves, rows: Any) -> None:
        age = np.where(rows, 0, self.size)
        if any(leaf.tobytes() != self.padded(leaf, age).tobytes() for leaf in obs):
            padding = "its first frame repeated" if self._pad == "reset" else "zeros"
            raise ValueError(
                f"An episode began with an observation that is not a stack of {self.size} frames "
                f"padded with {padding}, so the view could not give it back. Make "
                "FrameStackObservation the last wrapper that changes observations, or for a stack "
                f"of your own, give the view its pad. {_WHOLE}"
            )

    def newest(self, obs: Leaves, next_obs: Leaves, mask: Any) -> tuple[Leaves, Leaves]:
        """Returns the newest frames of a step, once sure that its stack has moved on by one."""
        rows = ... if mask is None else mask
        frames, next_frames = [], []
        for leaf, next_leaf in zip(obs, next_obs, strict=True):
            before, after = leaf.reshape(self._shape), next_leaf.reshape(self._shape)
            if before[rows, 1:, :].tobytes() != after[rows, :-1, :].tobytes():
                raise ValueError(
                    "An observation is not the stack before it, moved on by one frame, so the "
                    "view could not give it back. Make FrameStackObservation the last wrapper "
                    f"that changes observations. {_WHOLE}"
                )
            frames.append(before[..., -1, :].flatten())
            next_frames.append(after[..., -1, :].flatten())
        return frames, next_frames
