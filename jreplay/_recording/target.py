"""What a recorder needs of the place that its steps go to."""

from typing import NamedTuple, Protocol

import numpy as np

from jreplay._base.pytree import PyTree
from jreplay._base.records import Step
from jreplay._base.schema import Shape


class Form(NamedTuple):
    """How a target stores the steps of an environment."""

    fields: Step
    """The environment's fields, in the stored dtypes."""
    stack: int | None
    """If set, the target takes only the newest frame of each observation."""
    pad: str


class Target(Protocol):
    """The streams of one recorder. Masks have their shape."""

    is_cut: bool
    """Set when someone else has ended their episodes. The recorder clears it."""

    def prepare(self, fields: Step, streams: Shape, pad: str | None) -> Form:
        """Adapts to steps with these `Field`s, which lack the extras, or refuses them.

        `pad` is how the environment fills a new stack of frames, if that is known.
        """

    def claim(self) -> None:
        """Says that the next steps begin episodes, whoever has written to the streams before."""

    def add(self, leaves: list[np.ndarray], extras: PyTree, mask: np.ndarray | None) -> None:
        """Stores a step. Its leaves are flat, in the prepared form, and never change.

        The extras are as the user gave them.
        """

    def truncate(self, mask: np.ndarray) -> None:
        """Ends the open episodes."""
