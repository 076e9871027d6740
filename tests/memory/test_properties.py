"""Random mixes of all of `Memory`'s methods, held to the reference buffer."""

import copy
import math
import pickle

import jax
import numpy as np
import pytest

import jreplay
from jreplay import Memory
from jreplay._memory import codec, staging
from jreplay._memory.storage import Compression, Directory
from tests.helpers.own_samplers import Clipped
from tests.helpers.scenario import (
    BATCH,
    add_to,
    as_item,
    check_batch,
    check_contents,
    check_entries,
    check_rows,
    extend_to,
)
from tests.helpers.seeded import pick, random_sampler, random_scenario

UNBOUNDED = 10**6
# A random program may begin with mostly steps that do not join.
pytestmark = pytest.mark.filterwarnings("ignore:In .* steps, obs is not the next_obs")


class Twins:
    """A memory and a reference. Each method does the same to both."""

    def __init__(self, rng, scenario, least, path, grows, storage):
        self.rng, self.scenario, self.path, self.grows = rng, scenario, path, grows
        self.storage = storage
        self.is_items = isinstance(scenario.view, jreplay.Items)
        self.capacities = [scenario.capacity, least * math.prod(scenario.streams)]
        self.samplers = [scenario.sampler, random_sampler(rng, "uniform")]
        self.reference = scenario.reference()
        self.reference.keeps_earlier = storage is not dict  # Its row is stored already.
        self.memory = Memory(
            None if grows else scenario.capacity,
            streams=scenario.streams,
            view=scenario.view,
            sampler=scenario.sampler,
            when_full=scenario.when_full,
            **storage(),
        )
        if grows:
            self.reference.slots = UNBOUNDED
        self.batches = []
        self.add()

    def somewhere(self, tree):
        return jax.device_put(tree) if self.rng.random() < 0.2 else tree

    def needed_scores(self):
        """Returns None, unless an `add` cannot do without scores."""
        scenario = self.scenario
        return scenario.priorities(*scenario.streams) if scenario.keep_best == "score" else None

    def add(self):
        scenario = self.scenario
        step = scenario.steps()
        mask, scores = pick(self.rng, None, scenario.mask()), self.needed_scores()
        priority = pick(self.rng, scores, scores, scenario.priorities(*scenario.streams))
        item = self.somewhere(as_item(step, scenario.view))
        self.memory.add(item, mask=self.somewhere(mask), priority=priority)
        add_to(self.reference, step, np.ones(scenario.streams) if mask is None else mask, priority)

    def extend(self):
        scenario, length = self.scenario, self.rng.integers(5)
        steps, mask = scenario.steps(length), scenario.mask(length, rates=(0.5, 1))
        priority = scenario.priorities(length, *scenario.streams)
        items = self.somewhere(as_item(steps, scenario.view))
        self.memory.extend(items, mask=mask, priority=priority)
        extend_to(self.reference, steps, mask, priority)

    def sample(self):
        if not self.reference.drawable():
            with pytest.raises(ValueError, match="empty"):
                self.memory.sample(BATCH)
            return
        batch = self.memory.sample(BATCH)
        self.batches = [
            *self.batches[-2:],
            (batch.id, np.array(check_batch(self.reference, batch))),
        ]

    def update(self):
        if not self.batches:
            return
        (id, uids), errors = pick(self.rng, *self.batches), self.scenario.priorities(BATCH)
        how = pick(self.rng, "plain", "plain", "on the device", "masked", "some rows")
        if how == "masked":
            self.memory.update(id, errors, mask=(mask := self.rng.random(BATCH) < 0.5))
            uids = uids * mask
        elif how == "some rows":
            rows = self.rng.integers(33, BATCH)
            uids, errors = uids[:rows], errors[:rows]
            self.memory.update(np.asarray(id)[:rows], errors)
        else:
            self.memory.update(id, errors if how == "plain" else jax.device_put(errors))
        self.reference.update(uids.tolist(), errors.tolist())

    def rewrite(self):
        if self.batches:
            (id, uids), ((values, mask), plain) = self.batches[-1], self.scenario.rewriting()
            self.memory.rewrite(id, self.somewhere(values), mask=mask)
            self.reference.rewrite(uids.tolist(), *plain)

    def read(self):
        if self.batches:
            id, uids = pick(self.rng, *self.batches)
            check_rows(self.reference, self.memory.read(id), uids.tolist())
            check_entries(self.reference, self.memory.entries(id), uids.tolist())

    def neighbours(self):
        if self.scenario.keep_best:
            return
        newest = self.memory.newest(2).reshape(-1, 2)
        check_rows(self.reference, self.memory.read(newest), self.reference.newest(2))
        if self.batches:
            (id, uids), by = self.batches[-1], self.rng.integers(-9, 9, BATCH)
            shifted, steps = zip(*map(self.reference.shift, uids, by), strict=True)
            id, went = self.memory.shift(id, by)
            assert went.tolist() == list(steps)
            check_rows(self.reference, self.memory.read(id), shifted)

    def remove(self):
        if self.reference.drawable() and not isinstance(self.scenario.view, jreplay.Windows):
            self.sample()
            id, uids = self.batches[-1]
            self.memory.remove(np.asarray(id)[:2])
            self.reference.remove(uids[:2].tolist())
            self.batches = []

    def cycles(self):
        """The usual loop, which gets a program of its own."""
        for _ in range(3):
            step, everywhere = self.scenario.steps(), np.ones(self.scenario.streams)
            scores = self.needed_scores()
            self.memory.add(as_item(step, self.scenario.view), priority=scores)
            add_to(self.reference, step, everywhere, scores)
            self.sample()
            if self.batches:
                (id, uids), errors = self.batches[-1], self.scenario.priorities(BATCH)
                self.memory.update(id, errors)
                self.reference.update(uids.tolist(), errors.tolist())

    def truncate(self):
        self.memory.truncate(mask=(mask := self.scenario.mask()))
        self.reference.truncate(np.ravel(mask))

    def pop(self):
        if self.is_items and not self.scenario.keep_best:
            assert self.memory.pop(2).data["uid"].tolist() == self.reference.pop(2)

    def clear(self):
        self.memory.clear()
        self.reference.clear()

    def resize(self):
        if not self.grows and not self.scenario.reject:
            self.capacities.reverse()
            self.memory.resize(self.capacities[0])
            self.reference.resize(self.capacities[0])
            self.batches = [(id, -abs(uids)) for id, uids in self.batches]

    def set_sampler(self):
        self.samplers.reverse()
        self.memory.set_sampler(self.samplers[0])
        self.reference.sampler = self.samplers[0]

    def ask(self):
        stats, reference = jax.device_get(self.memory.stats()), self.reference
        assert stats.size == len(reference.drawable())
        assert stats.max_priority == reference.default_priority()
        assert (stats.stale_ids, stats.rejected) == (reference.stale, reference.rejected)
        assert stats.nonfinite_priorities == reference.nonfinite
        assert self.grows or np.ravel(self.memory.space()).tolist() == reference.space()
        check_contents(reference, self.memory)

    def clone(self):
        how = pick(self.rng, "copy", "pickle", "buffer")
        if "directory" in self.storage():
            how = "buffer"
        if how == "copy":
            self.memory = copy.deepcopy(self.memory)
        elif how == "pickle":
            self.memory = pickle.loads(pickle.dumps(self.memory))
        elif not self.grows:
            self.memory = Memory.from_buffer(
                self.memory.to_buffer(), seed=self.rng.integers(99), **self.storage()
            )

    def reload(self):
        self.memory.save(self.path)
        like = self.memory if isinstance(self.memory.sampler, Clipped) else None
        self.memory = Memory.load(self.path, like=like, **self.storage())

    def play(self, turns, rare):
        usual = {"add": 8, "extend": 2, "sample": 4, "update": 4, "cycles": 2, "ask": 1, "clone": 1}
        weights = usual | {"truncate": 1, "pop": 1, "clear": 0.2, "rewrite": 1, "read": 1}
        weights |= {"neighbours": 1, "remove": 0.5}
        names, chances = list(weights), np.array(list(weights.values())) / sum(weights.values())
        for turn in range(1, turns):
            # Each of the rare ones makes programs compile anew, so they come at fixed turns.
            getattr(self, rare.get(turn) or self.rng.choice(names, p=chances))()
            if self.rng.random() < 0.5:  # These two run nothing that is staged.
                assert len(self.memory) == len(self.reference.drawable())
                assert self.memory.is_full() == (not any(self.reference.space()))
        self.ask()


def play(rng, view, sampler, tmp_path, turns, rare, *, grows=False, storage=dict, **rule):
    scenario, least = random_scenario(rng, view, sampler, spare=pick(rng, 2, 5, 11), **rule)
    Twins(rng, scenario, least, tmp_path / "saved", grows, storage).play(turns, rare)


@pytest.mark.parametrize(
    ("layout", "view", "rare"),
    [
        ("gpu", "items", {150: "set_sampler", 160: "set_sampler"}),
        ("cpu", "sequences", {100: "reload", 150: "resize", 151: "resize"}),
    ],
    indirect=["layout"],
    ids=["items", "sequences"],
)
def test_random_mixes_of_methods(rng, layout, view, rare, tmp_path):
    play(rng, view, "prioritized", tmp_path, 250, rare)


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "view", "sampler", "options"),
    [
        ("cpu", "items", "ranked", {"reject": True}),
        ("cpu", "transitions", "prioritized", {"grows": True}),
        ("gpu", "sequences", "ranked", {}),
        ("cpu", "hindsight", "distinct", {}),
        ("cpu", "windows", "max_stored", {}),
        ("cpu", "full", "own", {}),
        ("cpu", "items", "prioritized", {"keep_best": "error"}),
        ("cpu", "items", "ranked", {"keep_best": "score"}),
        ("gpu", "windows", "recent", {"grows": True}),
    ],
    indirect=["layout"],
)
def test_longer_mixes_of_methods(rng, layout, view, sampler, options, tmp_path, monkeypatch):
    monkeypatch.setattr("jreplay._memory.options._FIRST_CAPACITY", 128)
    monkeypatch.setattr(staging, "_REPEATS", 4)
    rare = {60: "reload", 120: "resize", 180: "resize", 240: "set_sampler", 270: "set_sampler"}
    play(rng, view, sampler, tmp_path, 400, rare, **options)


@pytest.mark.parametrize(
    ("storage", "view", "sampler", "options"),
    [
        ("compress", "sequences", "prioritized", {}),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("directory", "sequences", "distinct", {}),
                ("directory", "items", "prioritized", {"reject": True}),
                ("compress", "items", "uniform", {}),
                ("directory", "transitions", "prioritized", {"grows": True}),
                ("compress", "hindsight", "ranked", {}),
                ("compress", "chunks", "own", {}),
                ("directory", "windows", "recent", {}),
            ]
        ),
    ],
    indirect=["storage"],
)
def test_mixes_of_methods_outside_the_device(
    rng, storage, view, sampler, options, tmp_path, monkeypatch
):
    monkeypatch.setattr("jreplay._memory.options._FIRST_CAPACITY", 128)
    monkeypatch.setattr(codec, "_LEAST_BETWEEN_SWEEPS", 4)
    for kind in (Compression, Directory):  # The scenario's leaves are single numbers.
        monkeypatch.setattr(kind, "least_bytes", 1)
    rare = {60: "reload", 120: "resize", 121: "resize"}
    play(rng, view, sampler, tmp_path, 200, rare, storage=storage, **options)
