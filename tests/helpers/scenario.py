"""Random programs, run on a real buffer and on the reference, and the comparison of the two."""

import math

import jax
import numpy as np

import jreplay
from tests.helpers.reference import Reference

BATCH = 48
FIELDS = ("obs", "reward", "next_obs", "terminated", "truncated", "extras")


def as_item(columns, view):
    if isinstance(view, jreplay.Items | jreplay.Windows):
        return columns
    return jreplay.Step(action=columns["uid"], **{name: columns[name] for name in FIELDS})


def uids_of(data, view):
    if isinstance(view, jreplay.Items):
        return data["uid"]
    if isinstance(view, jreplay.Windows):
        return data["uid"][0] if view.time_major else data["uid"][:, 0]
    if isinstance(view, jreplay.Sequences):
        return data.action[view.burn_in] if view.time_major else data.action[:, view.burn_in]
    return data.action[:, 0] if isinstance(view, jreplay.Chunks) else data.action


class Scenario:
    """One configuration, and a source of random input for it."""

    endings = (0.0, 0.05, 0.15, 0.6)
    """Each call of `steps` picks one as the chance that a step terminates."""
    jumps = (0.0, 0.0, 0.1, 0.5)

    def __init__(self, seed, view, sampler, capacity, streams, reject=False, keep_best=None):
        self.rng = np.random.default_rng(seed)
        self.view, self.sampler, self.capacity, self.streams = view, sampler, capacity, streams
        self.reject, self.uid, self.newest = reject, 0, np.ones(streams, np.float32)
        self.keep_best = keep_best
        self.when_full = jreplay.KeepBest(by=keep_best) if keep_best else jreplay.Overwrite()
        self.when_full = jreplay.Reject() if reject else self.when_full

    def buffer(self, sharding=None):
        example = jax.tree.map(lambda x: x[(0,) * x.ndim], self.steps())
        return jreplay.init(
            as_item(example, self.view),
            self.capacity,
            streams=self.streams,
            view=self.view,
            sampler=self.sampler,
            when_full=self.when_full,
            sharding=sharding,
        )

    def reference(self):
        streams = math.prod(self.streams)
        return Reference(
            self.capacity, streams, self.view, self.sampler, self.reject, self.keep_best
        )

    def steps(self, *time, mask=True):
        shape = (*time, *self.streams)
        uid = np.asarray(self.uid + 1 + np.arange(math.prod(shape)).reshape(shape), np.int32)
        self.uid += uid.size
        ending = self.rng.choice(self.endings)
        next_obs = np.asarray(uid + 0.5, np.float32)
        return {
            "uid": uid,
            "obs": self._joining(next_obs, np.broadcast_to(mask, shape)),
            "next_obs": next_obs,
            "reward": np.asarray(self.rng.normal(size=shape), np.float32),
            "terminated": np.asarray(self.rng.random(shape) < ending),
            "truncated": np.asarray(self.rng.random(shape) < ending / 2),
            "extras": np.asarray(-uid),
        }

    def _joining(self, next_obs, mask):
        """Most obs are the last unmasked next_obs. Some are rounded, to show which is kept."""
        rng, obs = np.random.default_rng(self.uid), []
        newest, jump = np.resize(self.newest, self.streams), rng.choice(self.jumps)
        for after, taken in zip(
            *(x.reshape(-1, *self.streams) for x in (next_obs, mask)), strict=True
        ):
            rounded = np.where(
                rng.random(self.streams) < 0.3, np.nextafter(newest, -newest), newest
            )
            obs.append(np.where(rng.random(self.streams) < jump, after - 0.25, rounded))
            newest = np.where(taken, after, newest)
        self.newest = newest
        return np.float32(obs).reshape(next_obs.shape)

    def mask(self, *time, rates=(0.0, 0.3, 0.8, 1.0)):
        return np.asarray(self.rng.random((*time, *self.streams)) < self.rng.choice(rates))

    def priorities(self, *shape):
        """Mostly distinct, with ties, zeros and values that must be ignored."""
        special = self.rng.choice([0.0, 1.0, -1.0, 2.0, 2.0, np.nan, np.inf, -np.inf], shape)
        spread = self.rng.normal(size=shape) * 3
        return np.asarray(np.where(self.rng.random(shape) < 0.4, special, spread), np.float32)

    def rewriting(self):
        """Returns values and a mask for `rewrite`, and then the same for the reference."""
        view = self.view
        has_windows = isinstance(view, jreplay.Windows | jreplay.Sequences)
        window = (getattr(view, "burn_in", 0) + view.length,) if has_windows else ()
        shape = (BATCH, *window)
        values = {
            "reward": self.rng.normal(size=shape).astype(np.float32),
            "extras": self.rng.integers(1, 1000, shape, np.int32),
        }
        mask = self.rng.random(shape) < self.rng.choice([0.1, 0.5, 1.0])
        plain = jax.tree.map(lambda x: x.reshape(BATCH, -1).tolist(), (values, mask))
        if getattr(view, "time_major", False):
            return jax.tree.map(np.transpose, (values, mask)), plain
        return (values, mask), plain

    def rounds(self, number, burst):
        """The input of so many calls of `play_round`, stacked."""
        rounds = [
            {
                "mask": (mask := self.mask()),
                "step": self.steps(mask=mask),
                "priority": self.priorities(*self.streams),
                "plain": self.steps(),
                "masks": (masks := self.mask(burst, rates=(0.0, 0.0, 0.1, 0.5, 1.0))),
                "steps": self.steps(burst, mask=masks),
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
    check_counts(reference, seen)
    return check_batch(reference, seen["batch"])


def check_counts(reference, seen):
    seen = jax.device_get(seen)
    stats = seen["stats"]
    assert seen["size"] == stats.size == len(reference.drawable())
    assert np.ravel(seen["space"]).tolist() == reference.space()
    assert seen["is_full"] == (not any(reference.space()))
    assert stats.max_priority == reference.default_priority()
    assert stats.stale_ids == reference.stale
    assert stats.nonfinite_priorities == reference.nonfinite
    assert stats.misfits == reference.misfits
    assert stats.rejected == reference.rejected


def check_batch(reference, batch, **overrides):
    """Asserts that the reference could have given this batch. Returns the uids drawn."""
    batch, view = jax.device_get(batch), reference.view
    drawable = reference.drawable()
    law = reference.law(drawable)
    uids = uids_of(batch.data, view)
    rows = len(uids) if any(law.values()) else 0
    if isinstance(reference.sampler, jreplay.Uniform) and not reference.sampler.replace:
        rows = min(rows, len(drawable))
        assert len(set(uids[:rows])) == rows
    assert batch.valid.tolist() == [True] * rows + [False] * (len(uids) - rows)
    check_rows(reference, batch, uids.tolist(), **overrides)
    if rows:
        _check_law(reference, law, batch, uids[:rows].tolist())
    return uids.tolist()


def check_rows(reference, batch, uids, **overrides):
    """Asserts that the batch shows the entries of these uids, and zeros for any that is gone."""
    batch, drawable = jax.device_get(batch), reference.drawable()
    valid = np.array([uid in drawable for uid in uids])
    assert batch.valid.tolist() == valid.tolist()
    data = batch.data if isinstance(batch.data, dict) else vars(batch.data)
    if getattr(reference.view, "time_major", False):
        data = {name: np.swapaxes(leaf, 0, 1) for name, leaf in data.items()}
    for leaf in (*data.values(), batch.weight, batch.probability, batch.id, batch.stream):
        assert not leaf[~valid].any()
    if not (uids := [uid for uid in uids if uid in drawable]):
        return
    data = {name: leaf[valid] for name, leaf in data.items()}
    assert batch.stream[valid].tolist() == [drawable[uid][0] for uid in uids]
    read = {uid: reference.read(*drawable[uid], **overrides) for uid in set(uids)}
    for name in read[uids[0]]:
        tolerance = 1e-5 if name in ("reward", "discount") else 0
        wanted = [read[uid][name] for uid in uids]
        if not np.array_equal(data[name], wanted):  # This is much quicker.
            np.testing.assert_allclose(data[name], wanted, 0, tolerance, err_msg=name)
    if isinstance(reference.view, jreplay.Hindsight):
        for uid, obs, steps in zip(uids, data["future_obs"], data["future_steps"], strict=True):
            assert steps >= 1 and reference.futures(*drawable[uid])[steps - 1] == obs.tolist()


def check_entries(reference, entries, uids):
    """Asserts that the rows describe the entries of these uids, and zeros for any that is gone."""
    entries, drawable = jax.device_get(entries), reference.drawable()

    def row(s, i):
        return True, s, reference.age(s, i), reference.places[s][i].priority

    age = 0 * entries.stream if reference.keep_best else entries.age
    columns = entries.valid, entries.stream, age, entries.priority
    expected = [row(*drawable[uid]) if uid in drawable else (False, 0, 0, 0) for uid in uids]
    assert list(zip(*(x.tolist() for x in columns), strict=True)) == expected
    assert not entries.id[~entries.valid].any()


def check_all_entries(reference, entries, batch, shards=1):
    """Takes `entries(buffer)`, and what `read` gave for all its ids. Returns their uids."""
    uids = uids_of(jax.device_get(batch.data), reference.view).tolist()
    assert len(uids) == reference.slots * len(reference.streams)
    assert sorted(filter(None, uids)) == sorted(reference.drawable())
    drawable = reference.drawable()
    for shard, listed in enumerate(np.reshape(uids, (shards, -1)).tolist()):
        own = np.array_split(reference.streams, shards)[shard]
        expected = [
            place.step["uid"] if drawable.get(place.step["uid"]) == (s, i) else 0
            for s in own
            for i, place in enumerate(reference.places[s])
            if place.step is not None
        ]
        assert listed == expected + [0] * (len(listed) - len(expected))
    check_entries(reference, entries, uids)
    check_rows(reference, batch, uids)
    return uids


def _check_law(reference, law, batch, uids):
    rows = len(uids)
    assert all(law.get(uid, 0) > 0 for uid in uids)
    np.testing.assert_allclose(batch.probability[:rows], [law[uid] for uid in uids], rtol=1e-4)
    np.testing.assert_allclose(batch.weight[:rows], reference.weights(uids, law), rtol=1e-4)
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
