"""The names that scripts import from `flashbax.buffers.mixer`."""

from jreplay.flashbax._mixer import make_mixer
from jreplay.flashbax._records import Mixer

__all__ = ["Mixer", "make_mixer"]
