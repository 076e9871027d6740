"""Opens what the releases wrote into `tests/data`, and holds their buffers to the reference."""

import gzip
import pickle

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jreplay
from tests.data.release_0_1.recipes import history
from tests.helpers.scenario import (
    BATCH,
    Scenario,
    add_to,
    as_item,
    check,
    check_contents,
    extend_to,
)


def read(folder, name):
    return gzip.decompress((folder / f"{name}.gz").read_bytes())


def unpickle(folder, name):
    try:
        return pickle.loads(read(folder, f"{name}.pickle"))
    except ModuleNotFoundError as error:
        # JAX pickles a tree structure or a key under the name of a private module, which a JAX
        # older than the writer's may lack.
        if jax.__version_info__ >= (0, 10, 2) or error.name.split(".")[0] not in ("jax", "jaxlib"):
            raise
        pytest.skip(f"JAX 0.10.2 pickled a class of {error.name}, which this older JAX lacks")


def restore(folder, name, source, target):
    """Opens a train state, whose source is "pickle", "flax" or "orbax"."""
    if source == "pickle":
        return unpickle(folder, name)
    if source == "flax":
        return flax.serialization.from_bytes(target, read(folder, f"{name}.msgpack"))
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(folder / f"{name}_orbax", target)
    return jax.device_get(state)  # Arrays bound to a device would compile every verb anew.


def replayed(capacity, steps, options):
    """Returns a source of more input, and a reference that took what the release's buffer did."""
    view, sampler = options.get("view", jreplay.Items()), options.get("sampler", jreplay.Uniform())
    scenario = Scenario(0, view, sampler, capacity, (2,), reject="when_full" in options)
    scenario.uid = 2 * steps
    reference = scenario.reference()
    if reference.episodic:  # The releases let each obs replace the next_obs before it.
        reference.view = view.replace(check_joins=False)
    extend_to(reference, *history(steps))
    reference.view = view
    return scenario, reference


def check_goes_on(buffer, scenario, reference, ids, uids):
    """The old ids find their steps at first, and go stale as those are overwritten."""
    check(reference, scenario.look(buffer, 0))
    check_contents(reference, buffer)
    for turn in range(12):
        errors = scenario.priorities(BATCH)
        buffer = jreplay.update(buffer, ids, errors)
        reference.update(uids, errors.tolist())
        step, mask, priority = scenario.steps(), np.ones(2, bool), scenario.priorities(2)
        buffer = jreplay.add(buffer, as_item(step, scenario.view), mask=mask, priority=priority)
        add_to(reference, step, mask, priority)
        check(reference, scenario.look(buffer, turn))
    check_contents(reference, buffer)
