"""Random programs, run on a real buffer and on the reference, and the comparison of the two."""

import math

import jax
import numpy as np

import jreplay
from tests.helpers.reference import Reference

BATCH = 48
FIELDS = ("obs", "reward", "next_obs", "terminated", "truncated", "extras")


def as_item(columns, view):
    if isinstance(view, jreplay.Items):
        return columns
    return jreplay.Step(action=columns["uid"], **{name: columns[name] for name in FIELDS})


def uids_of(data, view):
    if isinstance(view, jreplay.Items):
        return data["uid"]
    if isinstance(view, jreplay.Sequences):
        return data.action[view.burn_in] if view.time_major else data.action[:, view.burn_in]
    return data.action


class Scenario:
    """One configuration, and a source of random input for it."""

    def __init__(self, seed, view, sampler, capacity, streams, reject=False):
        self.rng = np.random.default_rng(seed)
        self.view, self.sampler, self.capacity, self.streams = view, sampler, capacity, streams
        self.reject, self.uid = reject, 0

    def buffer(self):
        example = jax.tree.map(lambda x: x[(0,) * x.ndim], self.steps())
        return jreplay.init(
            as_item(example, self.view),
            self.capacity,
            streams=self.streams,
            view=self.view,
            sampler=self.sampler,
            when_full=jreplay.Reject() if self.reject else jreplay.Overwrite(),
        )

    def reference(self):
        streams = math.prod(self.streams)
        return Reference(self.capacity, streams, self.view, self.sampler, self.reject)

    def steps(self, *time):
        shape = (*time, *self.streams)
        uid = np.asarray(self.uid + 1 + np.arange(math.prod(shape)).reshape(shape), np.int32)
        self.uid += uid.size
        ending = self.rng.choice([0.0, 0.05, 0.15, 0.6])
        # next_obs differs from the following obs, to show which of the two a buffer keeps.
        return {
            "uid": uid,
            "obs": np.asarray(uid + 0.25, np.float32),
            "next_obs": np.asarray(uid + 0.5, np.float32),
            "reward": np.asarray(self.rng.normal(size=shape), np.float32),
            "terminated": np.asarray(self.rng.random(shape) < ending),
            "truncated": np.asarray(self.rng.random(shape) < ending / 2),
            "extras": np.asarray(-uid),
        }

    def mask(self, *time, rates=(0.0, 0.3, 0.8, 1.0)):
        return np.asarray(self.rng.random((*time, *self.streams)) < self.rng.choice(rates))

    def priorities(self, *shape):
        """Mostly distinct, with ties, zeros and values that must be ignored."""
        special = self.rng.choice([0.0, 1.0, -1.0, 2.0, 2.0, np.nan, np.inf, -np.inf], shape)
        spread = self.rng.normal(size=shape) * 3
        return np.asarray(np.where(self.rng.random(shape) < 0.4, special, spread), np.float32)

    def rounds(self, number, burst):
        """The input of so many calls of `play_round`, stacked."""
        rounds = [
            {
                "step": self.steps(),
                "mask": self.mask(),
                "priority": self.priorities(*self.streams),
                "plain": self.steps(),
                "steps": self.steps(burst),
                "masks": self.mask(burst, rates=(0.0, 0.0, 0.1, 0.5, 1.0)),
                "priorities": self.priorities(burst, *self.streams),
                "errors": self.priorities(BATCH),
                "cut": self.mask(rates=(0.0, 0.0, 0.5)),
                "clear": np.asarray(self.rng.random() < 0.06),
                "seed": np.int32(self.rng.integers(2**31)),
            }
            for _ in range(number)
        ]
        return jax.tree.map(lambda *x: np.stack(x), *rounds)

    def look(self, buffer, seed):
        """All that a user can see of a buffer under `jit`."""
        return {
            "batch": jreplay.sample(buffer, jax.random.key(seed), BATCH),
            "stats": jreplay.stats(buffer),
            "size": jreplay.size(buffer),
            "is_full": jreplay.is_full(buffer),
            "space": jreplay.space(buffer),
        }

    def start(self):
        return self.buffer(), np.zeros((BATCH, 2), np.uint32)

    def play_round(self, carry, x):
        """Every verb once. The masks make the mix random, and the ids are a round old."""
        buffer, id = carry
        view = self.view
        buffer = jreplay.add(
            buffer, as_item(x["step"], view), mask=x["mask"], priority=x["priority"]
        )
        buffer = jreplay.update(buffer, id, x["errors"])
        if isinstance(x["clear"], jax.core.Tracer):
            buffer = jax.lax.cond(x["clear"], jreplay.clear, lambda b: b, buffer)
        elif x["clear"]:
            buffer = jreplay.clear(buffer)
        buffer = jreplay.add(buffer, as_item(x["plain"], view))
        items = as_item(x["steps"], view)
        buffer = jreplay.extend(buffer, items, mask=x["masks"], priority=x["priorities"])
        buffer = jreplay.truncate(buffer, mask=x["cut"])
        seen = self.look(buffer, x["seed"])
        return (buffer, seen["batch"].id), seen

    def check_rounds(self, rounds, seen):
        """Plays the rounds on a new reference, and holds what was seen to it."""
        reference, uids = self.reference(), [0] * BATCH
        seen = jax.device_get(seen)
        for i in range(len(rounds["seed"])):
            x, now = jax.tree.map(lambda leaf, i=i: leaf[i], (rounds, seen))
            add_to(reference, x["step"], x["mask"], x["priority"])
            reference.update(uids, x["errors"].tolist())
            if x["clear"]:
                reference.clear()
            add_to(reference, x["plain"], np.ones(self.streams, bool))
            extend_to(reference, x["steps"], x["masks"], x["priorities"])
            reference.truncate(np.ravel(x["cut"]))
            uids = check(reference, now)
        return reference


def add_to(reference, columns, mask, priority=None):
    steps = [
        {name: np.ravel(column)[s].item() for name, column in columns.items()}
        for s in reference.streams
    ]
    reference.add(steps, np.ravel(mask), None if priority is None else np.ravel(priority).tolist())


def extend_to(reference, columns, masks, priorities):
    for t, mask in enumerate(masks):
        add_to(reference, {name: x[t] for name, x in columns.items()}, mask, priorities[t])


def check(reference, seen):
    """Asserts that the buffer showed what the reference holds. Returns the uids drawn."""
    seen = jax.device_get(seen)
    stats = seen["stats"]
    assert seen["size"] == stats.size == len(reference.drawable())
    assert np.ravel(seen["space"]).tolist() == reference.space()
    assert seen["is_full"] == (not any(reference.space()))
    assert stats.max_priority == reference.max_priority
    assert stats.stale_ids == reference.stale
    assert stats.nonfinite_priorities == reference.nonfinite
    assert stats.rejected == reference.rejected
    return check_batch(reference, seen["batch"])


def check_batch(reference, batch):
    """Asserts that the reference could have given this batch. Returns the uids drawn."""
    batch, view = jax.device_get(batch), reference.view
    drawable = reference.drawable()
    law = reference.law(drawable)
    uids = uids_of(batch.data, view)
    rows = len(uids) if any(law.values()) else 0
    if getattr(reference.sampler, "replace", True) is False:
        rows = min(rows, len(drawable))
        assert len(set(uids[:rows])) == rows
    assert batch.valid.tolist() == [True] * rows + [False] * (len(uids) - rows)
    data = batch.data if isinstance(batch.data, dict) else vars(batch.data)
    if getattr(view, "time_major", False):
        data = {name: np.swapaxes(leaf, 0, 1) for name, leaf in data.items()}
    for leaf in (*data.values(), batch.weight, batch.probability):
        assert not leaf[rows:].any()
    if rows:
        _check_rows(reference, drawable, law, batch, data, uids[:rows].tolist())
    return uids.tolist()


def _check_rows(reference, drawable, law, batch, data, uids):
    rows = len(uids)
    assert all(law.get(uid, 0) > 0 for uid in uids)
    assert batch.stream[:rows].tolist() == [drawable[uid][0] for uid in uids]
    np.testing.assert_allclose(batch.probability[:rows], [law[uid] for uid in uids], rtol=1e-4)
    np.testing.assert_allclose(batch.weight[:rows], reference.weights(uids, law), rtol=1e-4)
    read = {uid: reference.read(*drawable[uid]) for uid in set(uids)}
    expected = [read[uid] for uid in uids]
    for name in expected[0]:
        tolerance = 1e-5 if name in ("reward", "discount") else 0
        wanted = [row[name] for row in expected]
        if not np.array_equal(data[name][:rows], wanted):  # This is much quicker.
            np.testing.assert_allclose(data[name][:rows], wanted, 0, tolerance, err_msg=name)
    if isinstance(reference.view, jreplay.Hindsight):
        for uid, obs, steps in zip(uids, data["future_obs"], data["future_steps"], strict=False):
            assert steps >= 1 and reference.futures(*drawable[uid])[steps - 1] == obs
    if getattr(reference.sampler, "stratified", False):
        for uid, chance in law.items():  # A position spans whole strata but for its two ends.
            assert abs(uids.count(uid) - chance * rows) < 2.01


def check_contents(reference, buffer):
    """Takes a buffer or a memory."""
    is_memory = isinstance(buffer, jreplay.Memory)
    stored = buffer.contents() if is_memory else jreplay.contents(buffer)
    expected = reference.contents()
    if not isinstance(stored, dict):
        stored = vars(stored) | {"uid": stored.action}
    for name in ("uid", *FIELDS):
        assert stored[name].tolist() == [step[name] for step in expected], name
