"""The names that scripts import from `flashbax.buffers.mixer`."""

from jreplay._dropin.mixer import make_mixer
from jreplay._dropin.records import Mixer

__all__ = ["Mixer", "make_mixer"]
