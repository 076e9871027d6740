"""A checkpoint saved under one platform's layout loads, whole, under every other's."""

import itertools

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jreplay
import jreplay.flashbax as fbx
from jreplay._kernels import platforms
from tests.helpers.pytrees import assert_same, types
from tests.helpers.runs import STEP, random_turn
from tests.helpers.setups import KEY, LAYOUTS

STEPS, STREAMS, CAPACITY, BATCH = 200, 2, 300, 32
LARGE = (9, 15)  # A TPU's layout stores such a row flat and padded.
OPTIONS = {
    "sum tree": {
        "view": jreplay.Transitions(n=2, stack=2),
        "sampler": jreplay.Prioritized(normalize="buffer"),
    },
    "rank order": {"sampler": jreplay.Ranked(), "when_full": jreplay.Reservoir(np.ones(2, "u4"))},
}


def with_large_frames(steps):
    def frame(obs):
        return np.multiply.outer(obs[..., 0], np.arange(np.prod(LARGE)).reshape(LARGE))

    return steps.replace(obs=frame(steps.obs), next_obs=frame(steps.next_obs))


def empty(name, **options):
    return jreplay.init(
        with_large_frames(STEP), CAPACITY, streams=STREAMS, **OPTIONS[name], **options
    )


def write(buffer, seed):
    steps, mask, priority, _, _ = random_turn(np.random.default_rng(seed), STEPS, (STREAMS,))
    return jreplay.extend(buffer, with_large_frames(steps), mask=mask, priority=priority)


def facts(buffer):
    return jreplay.contents(buffer), jreplay.stats(buffer), jreplay.sample(buffer, KEY, BATCH)


@pytest.mark.parametrize("name", ["sum tree", pytest.param("rank order", marks=pytest.mark.long)])
def test_what_loads_is_what_this_layout_would_have_built(name, tmp_path):
    built, ids = {}, None
    errors = np.arange(BATCH) / 4
    for layout in LAYOUTS:
        with platforms.forced(layout):
            buffer = write(empty(name), seed=0)
            # The first layout's ids must name the same steps in the others.
            ids = jreplay.sample(buffer, KEY, BATCH).id if ids is None else ids
            built[layout] = jreplay.update(buffer, ids, errors)
            assert jreplay.stats(built[layout]).stale_ids == 0
            jreplay.save(tmp_path / layout, built[layout])

    for source, target in itertools.permutations(LAYOUTS, 2):
        with platforms.forced(target):
            loaded, expected = jreplay.load(tmp_path / source), built[target]
            assert_same(jreplay.load(tmp_path / source, like=empty(name)), loaded)
            # A rank order has many forms, depending on when its logs merged.
            if name == "sum tree":
                assert_same(loaded, expected)
            assert types(loaded) == types(expected)
            assert_same(facts(loaded), facts(expected))
            later = [jreplay.update(write(b, seed=1), ids, errors) for b in (loaded, expected)]
            assert_same(*map(facts, later))
            assert jreplay.stats(later[0]).stale_ids > 0


def test_plain_orbax_opens_a_train_state_from_another_kind_of_device(tmp_path):
    drop_in = fbx.make_prioritised_item_buffer(8, 1, 2)
    with platforms.forced("gpu"):
        saved = write(empty("sum tree"), seed=0), drop_in.add(drop_in.init(0), 7)
        expected = facts(saved[0])
    target = empty("sum tree", layout="gpu"), drop_in.init(0, layout="gpu")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", saved)
        checkpointer.wait_until_finished()
        buffer, state = checkpointer.restore(tmp_path / "state", target)
    assert_same(facts(buffer), expected)
    assert drop_in.sample(state, KEY).experience.tolist() == [7, 7]
    with pytest.raises(ValueError, match="layout must be one of 'cpu', 'gpu', 'tpu'"):
        empty("sum tree", layout="cuda")
