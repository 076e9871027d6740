"""Wrote `cloudpickled.pickle.gz`. Run it only with the released commit, as `make.py` says."""

import gzip
from pathlib import Path

import cloudpickle

import jreplay.flashbax as fbx

functions = {
    "item": fbx.make_item_buffer(8, 1, 2),
    "prioritised": fbx.make_prioritised_flat_buffer(8, 1, 2),
    "queue": fbx.make_trajectory_queue(8, 1, 2, 2),
}
data = cloudpickle.dumps(functions)
Path(__file__).with_name("cloudpickled.pickle.gz").write_bytes(gzip.compress(data, mtime=0))
