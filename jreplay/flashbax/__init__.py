"""flashbax's interface on jreplay's buffers: `import jreplay.flashbax as fbx`."""

from jreplay.flashbax import buffers, utils
from jreplay.flashbax.buffers import *  # noqa: F403

__all__ = ["buffers", "utils"]
__all__ += buffers.__all__
