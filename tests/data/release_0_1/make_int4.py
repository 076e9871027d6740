"""Wrote the files named int4, in the way that make.py describes."""

import pickle

import flax.serialization
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jreplay
from tests.data.release_0_1.make import FOLDER, write

if __name__ == "__main__":
    numbers = np.arange(-8, 8).astype(jnp.int4)
    buffer = jreplay.extend(jreplay.init(numbers[0], 20), numbers)
    if not hasattr(jreplay, "_layout"):
        raise SystemExit("This is not release 0.1 of jreplay.")
    write("int4.pickle", pickle.dumps(buffer))
    write("int4.msgpack", flax.serialization.to_bytes(buffer))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER.resolve() / "int4_orbax", buffer)
    (FOLDER / "int4_orbax" / "commit_success.txt").write_text("")
