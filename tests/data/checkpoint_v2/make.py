"""Wrote these checkpoints, with the commit that brought format 2. Never run it again.

Each holds what its namesake of format 1 does. It is saved twice, so it has files of both saves.
"""

from pathlib import Path

import jreplay

HERE = Path(__file__).parent

for name in ("episodes", "reservoir", "sequences"):
    old = HERE.with_name("checkpoint_v1") / name
    for _ in range(2):
        if name == "reservoir":
            jreplay.Memory.load(old).save(HERE / name)
        else:
            jreplay.save(HERE / name, jreplay.load(old))
