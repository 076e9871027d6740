"""A slow, obvious replay buffer made of lists: the oracle of the property tests.

It shares no code with the package. Items and steps are dicts of Python numbers, and each carries a
unique positive `uid`, by which the tests recognise what was drawn.
"""

import dataclasses
import math

import jreplay


@dataclasses.dataclass
class Place:
    """An item, or an observation with the step that leaves it."""

    obs: float | None = None
    step: dict | None = None
    time: int = 0
    number: int = 0
    slot: int | None = None
    priority: float = 1.0


class Reference:
    def __init__(self, capacity, streams, view, sampler, reject=False):
        self.slots = math.ceil(capacity / streams)
        self.view, self.sampler, self.reject = view, sampler, reject
        self.episodic = not isinstance(view, jreplay.Items)
        self.streams = range(streams)
        self.stale = self.nonfinite = self.rejected = 0
        self.clear()

    def clear(self):
        self.places = [[] for _ in self.streams]
        self.open = [False for _ in self.streams]
        self.entries = [0 for _ in self.streams]
        self.max_priority = 1.0

    @property
    def weighted(self):
        return not isinstance(self.sampler, jreplay.Uniform)

    # Writing

    def add(self, steps, mask, priorities=None):
        default = self.max_priority
        for s in self.streams:
            place = self._append(s, steps[s]) if mask[s] else None
            if place is None or place.time % getattr(self.view, "stride", 1):
                continue
            place.slot = self.entries[s] % self.slots
            self.entries[s] += 1
            place.priority = default
            if priorities is not None and self.weighted:
                if math.isfinite(priorities[s]):
                    place.priority = abs(priorities[s])
                    self.max_priority = max(self.max_priority, place.priority)
                else:
                    self.nonfinite += 1

    def _append(self, s, step):
        places = self.places[s]
        if not self.episodic:
            if self.reject and len(places) == self.slots:
                self.rejected += 1
                return None
            place = Place(step=step)
            places.append(place)
        else:
            if not self.open[s]:
                places.append(Place(number=places[-1].number + 1 if places else 0))
            place = places[-1]
            place.obs, place.step = step["obs"], dict(step)
            places.append(Place(obs=step["next_obs"], time=place.time + 1, number=place.number + 1))
            self.open[s] = not (step["terminated"] or step["truncated"])
        del places[: -self.slots]
        return place

    def truncate(self, mask):
        for s in self.streams:
            if mask[s] and self.open[s]:
                self.places[s][-2].step["truncated"] = True
                self.open[s] = False

    def update(self, uids, priorities):
        """A uid of 0 is an invalid row, and a negative one an id from before a resize."""
        if not self.weighted:
            return
        drawable, winners = self.drawable(), {}
        for uid, priority in zip(uids, priorities, strict=True):
            if uid == 0:
                continue
            if uid not in drawable:
                self.stale += 1
            elif not math.isfinite(priority):
                self.nonfinite += 1
            else:
                winners[uid] = max(winners.get(uid, 0.0), abs(priority))
        for uid, priority in winners.items():
            s, i = drawable[uid]
            self.places[s][i].priority = priority
            self.max_priority = max(self.max_priority, priority)

    def pop(self, count):
        rows = []
        for places in self.places:
            taken = [place.step["uid"] for place in places[:count]]
            rows += taken + [0] * (count - len(taken))
            del places[:count]
        return rows

    def resize(self, capacity):
        """Ties rank by slot, so this also lays the newest entries out again from slot 0."""
        slots, drawable = math.ceil(capacity / len(self.streams)), self.drawable()
        for s, places in enumerate(self.places):
            for i, place in enumerate(places):
                gone = place.slot is not None and place.step["uid"] not in drawable
                if gone and not self._has_past(places, i):
                    place.slot = None
            entries = [place for place in places if place.slot is not None][-slots:]
            for slot, place in enumerate(entries):
                place.slot = slot
            self.entries[s] = len(entries)
            del places[:-slots]
        self.slots = slots

    # Reading

    def drawable(self):
        """Maps each drawable uid to its stream and its index in that stream's list."""
        return {
            place.step["uid"]: (s, i)
            for s, places in enumerate(self.places)
            for i, place in enumerate(places)
            if place.slot is not None and self._has_past(places, i) and self._has_future(s, i)
        }

    def _window_start(self, places, i):
        crosses = getattr(self.view, "cross_episodes", False)
        available = places[i].number if crosses else places[i].time
        return i - min(getattr(self.view, "burn_in", 0), available)

    def _has_past(self, places, i):
        start = self._window_start(places, i)
        frames = getattr(self.view, "stack", None) or 1
        return start >= 0 and start - min(frames - 1, places[start].time) >= 0

    def _has_future(self, s, i):
        if not self.episodic:
            return True
        places = self.places[s]
        needed = getattr(self.view, "n", None) or getattr(self.view, "length", 1)
        if getattr(self.view, "cross_episodes", False):
            return i + needed < len(places)
        steps = self._steps(places, i, needed)
        return len(steps) == needed or steps[-1]["terminated"] or steps[-1]["truncated"]

    def _steps(self, places, i, most):
        steps = []
        while len(steps) < most and places[i + len(steps)].step is not None:
            steps.append(places[i + len(steps)].step)
        return steps

    def _obs(self, places, i):
        stack = getattr(self.view, "stack", None)
        if stack is None:
            return 0.0 if i is None else places[i].obs
        return [
            places[i - back].obs if i is not None and back <= places[i].time else 0.0
            for back in reversed(range(stack))
        ]

    def read(self, s, i):
        """The fields that the view gives for this place."""
        places = self.places[s]
        if not self.episodic:
            return places[i].step
        if isinstance(self.view, jreplay.Sequences):
            return self._sequence(places, i)
        steps, gamma = self._steps(places, i, getattr(self.view, "n", 1)), self.view.gamma
        return {
            "obs": self._obs(places, i),
            "action": steps[0]["uid"],
            "reward": sum(gamma**k * step["reward"] for k, step in enumerate(steps)),
            "discount": 0.0 if steps[-1]["terminated"] else gamma ** len(steps),
            "next_obs": self._obs(places, i + len(steps)),
            "steps": len(steps),
            "extras": steps[0]["extras"],
        }

    def futures(self, s, i):
        """The observations that `Hindsight` chooses among."""
        number = len(self._steps(self.places[s], i, self.view.horizon))
        return [self.places[s][i + k + 1].obs for k in range(number)]

    def _sequence(self, places, i):
        view = self.view
        ahead = view.length if view.cross_episodes else len(self._steps(places, i, view.length))
        inside = range(self._window_start(places, i), i + ahead + 1)
        rows = [j if j in inside else None for j in range(i - view.burn_in, i + view.length + 1)]
        steps = [None if j is None else places[j].step for j in rows[:-1]]
        names = {"action": "uid"}
        return {
            "obs": [self._obs(places, j) for j in rows],
            "mask": [step is not None for step in steps],
            "first": [bool(x) and places[j].time == 0 for j, x in zip(rows, steps, strict=False)],
        } | {
            name: [step[names.get(name, name)] if step else 0 for step in steps]
            for name in ("action", "reward", "terminated", "truncated", "extras")
        }

    def contents(self):
        return [
            place.step | ({"next_obs": places[i + 1].obs} if self.episodic else {})
            for places in self.places
            for i, place in enumerate(places)
            if place.step is not None
        ]

    def space(self):
        return [self.slots - len(places) for places in self.places]

    def law(self, drawable=None):
        """Maps each drawable uid to its probability."""
        sampler, drawable = self.sampler, drawable or self.drawable()
        places = {uid: (s, self.places[s][i]) for uid, (s, i) in drawable.items()}
        if isinstance(sampler, jreplay.Prioritized):
            bases = {uid: place.priority + sampler.eps for uid, (_, place) in places.items()}
            mass = {uid: base**sampler.alpha if base else 0.0 for uid, base in bases.items()}
        elif isinstance(sampler, jreplay.Ranked):
            keys = {uid: (-place.priority, place.slot, s) for uid, (s, place) in places.items()}
            ranking = sorted(keys, key=keys.get)
            mass = {uid: rank**-sampler.alpha for rank, uid in enumerate(ranking, 1)}
        else:
            mass = dict.fromkeys(places, 1.0)
        total = sum(mass.values())
        return {uid: m / total if total else 0.0 for uid, m in mass.items()}

    def weights(self, uids, law):
        if not self.weighted:
            return [1.0] * len(uids)
        raw = {uid: (len(law) * p) ** -self.sampler.beta for uid, p in law.items() if p}
        among = {"batch": [raw[uid] for uid in uids], "buffer": raw.values(), "none": [1.0]}
        return [raw[uid] / max(among[self.sampler.normalize]) for uid in uids]
