"""Seeded random settings for the property tests."""

import math
import os
import zlib

import numpy as np

import jreplay
from tests.helpers.own_samplers import Clipped
from tests.helpers.scenario import Scenario

# Set JREPLAY_SEED to try other programs and configurations.
SEED = int(os.environ.get("JREPLAY_SEED", "0"))


def rng_named(name):
    return np.random.default_rng([SEED, zlib.crc32(name.encode())])


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_view(rng, kind):
    """Returns a view and the places that a stream needs for it."""
    stack, gamma = pick(rng, None, None, 1, 2, 4), pick(rng, 0.0, 0.5, 0.9, 1.0)
    pad = "reset" if stack == 4 else "zero"
    joins = {"check_joins": gamma != 0.5}
    if kind == "windows":
        length, stride = pick(rng, 1, 2, 3, 5), pick(rng, 1, 1, 2, 3, 7)
        return jreplay.Windows(length, stride=stride, time_major=pick(rng, False, True)), length
    if kind == "transitions":
        n = pick(rng, 1, 2, 3, 5)
        return jreplay.Transitions(n=n, gamma=gamma, stack=stack, pad=pad, **joins), n + (
            stack or 1
        )
    if kind == "sequences":
        length, burn_in = pick(rng, 1, 2, 4, 5), pick(rng, 0, 1, 3)
        view = jreplay.Sequences(
            length,
            burn_in=burn_in,
            stride=pick(rng, 1, 2, 3, 7),
            cross_episodes=pick(rng, False, True),
            stack=stack,
            pad=pad,
            time_major=pick(rng, False, True),
            **joins,
        )
        return view, length + burn_in + (stack or 1)
    if kind == "full":
        length, burn_in, stride = pick(rng, 1, 2, 4), pick(rng, 0, 1, 3), pick(rng, 1, 2, 3)
        view = jreplay.Sequences(length, burn_in=burn_in, stride=stride, stack=stack, full=True)
        return view, length + burn_in + (stack or 1)
    if kind == "chunks":
        length, history = pick(rng, 1, 2, 5), stack or 1
        return jreplay.Chunks(length, history=history, gamma=gamma, **joins), length + history
    if kind == "hindsight":
        horizon, n = pick(rng, 1, 3, 6), 1 if stack is None else 2
        view = jreplay.Hindsight(horizon, gamma=gamma, n=n, stack=stack, pad=pad, **joins)
        return view, max(horizon + 1, n + (stack or 1))
    return jreplay.Items(), 1


def random_sampler(rng, kind):
    if kind in ("uniform", "distinct"):
        return jreplay.Uniform(replace=kind == "uniform")
    if kind == "own":
        return Clipped(floor=pick(rng, 0.5, 2.0))
    if kind == "recent":
        return jreplay.Recent(pick(rng, 0.5, 3, 1e9), beta=pick(rng, 0.0, 0.4, 1.0))
    options = {
        "alpha": pick(rng, 0.0, 0.6, 1.0, 1.0),
        "beta": pick(rng, 0.4, 1.0),
        "stratified": pick(rng, True, True, False),
        "normalize": pick(rng, "batch", "buffer", "none"),
    }
    if kind == "ranked":
        return jreplay.Ranked(**options)
    initial = "max_stored" if kind == "max_stored" else "max_ever"
    return jreplay.Prioritized(eps=pick(rng, 0.0, 0.01), initial=initial, **options)


def random_scenario(rng, view_kind, sampler_kind, spare=None, **rule):
    view, least = random_view(rng, view_kind)
    streams = pick(rng, (), (1,), (3,), (2, 2))
    slots = least + (pick(rng, 0, 1, 2, 5, 11, 30, 70) if spare is None else spare)
    capacity = slots * math.prod(streams) - rng.integers(math.prod(streams))
    sampler = random_sampler(rng, sampler_kind)
    return Scenario(rng, view, sampler, int(capacity), streams, **rule), least
