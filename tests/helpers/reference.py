"""A slow, obvious replay buffer made of lists: the oracle of the property tests.

It shares no code with the package. Items and steps are dicts of Python numbers, and each carries a
unique positive `uid`, by which the tests recognise what was drawn.
"""

import copy
import dataclasses
import itertools
import math

import numpy as np

import jreplay
from tests.helpers.own_samplers import Clipped

NO_SCORE = float(np.finfo(np.float32).min)


@dataclasses.dataclass
class Place:
    """An item, or an observation with the step that leaves it."""

    obs: float | None = None
    step: dict | None = None
    time: int = 0
    number: int = 0
    slot: int | None = None
    priority: float = 1.0
    serial: int = 0


class Reference:
    def __init__(self, capacity, streams, view, sampler, reject=False, keep_best=None):
        self.slots = math.ceil(capacity / streams)
        self.view, self.sampler, self.reject = view, sampler, reject
        self.keep_best, self.full = keep_best, getattr(view, "full", False)
        self.frames = getattr(view, "stack", None) or getattr(view, "history", 1)
        self.episodic = not isinstance(view, jreplay.Items | jreplay.Windows)
        self.streams = range(streams)
        self.stale = self.nonfinite = self.rejected = self.misfits = 0
        self.keeps_earlier = False
        """Which of two observations that differ only by rounding is kept."""
        self.clear()

    def clear(self):
        self.places = [[] for _ in self.streams]
        self.open = [False for _ in self.streams]
        self.entries = [0 for _ in self.streams]
        self.written = [0 for _ in self.streams]
        self.taken = [0 for _ in self.streams]
        self.max_priority = 1.0

    @property
    def weighted(self):
        return self.keep_best or not isinstance(self.sampler, jreplay.Uniform | jreplay.Recent)

    def _priority(self, given):
        return given if self.keep_best == "score" else abs(given)

    def default_priority(self):
        if getattr(self.sampler, "initial", None) != "max_stored":
            return self.max_priority
        stored = (self.places[s][i].priority for s, i in self.drawable().values())
        return max((priority for priority in stored if priority + self.sampler.eps), default=1.0)

    # Writing

    def add(self, steps, mask, priorities=None):
        default = self.default_priority()
        for s in self.streams:
            if not mask[s]:
                continue
            given = priorities[s] if priorities is not None and self.weighted else default
            fallback = {"score": NO_SCORE, "error": 0.0, None: default}[self.keep_best]
            priority = self._priority(given) if math.isfinite(given) else fallback
            if self.keep_best and len(self.places[s]) == self.slots:
                place = self._replace_lowest(s, steps[s], priority)
            elif (place := self._append(s, steps[s])) and self._starts_a_window(place):
                place.slot = self.entries[s] % self.slots
                self.entries[s] += 1
                self.written[s] += 1
                place.serial = self.written[s]
            if place is not None and place.slot is not None:
                place.priority = priority
                self.max_priority = max(self.max_priority, priority)
                self.nonfinite += not math.isfinite(given)
            self._take_back_short_windows(s)

    def _starts_a_window(self, place):
        earliest = self.view.burn_in if self.full else 0
        return place.time >= earliest and place.time % getattr(self.view, "stride", 1) == 0

    def _take_back_short_windows(self, s):
        for i, place in enumerate(self.places[s] if self.full and not self.open[s] else ()):
            if place.slot is not None and not self._has_future(s, i):
                place.slot = None
                self.entries[s] -= 1
                self.written[s] -= 1

    def _replace_lowest(self, s, step, priority):
        lowest = min(self.places[s], key=lambda place: place.priority)
        if priority <= lowest.priority:
            self.rejected += 1
            return None
        lowest.step = dict(step)
        return lowest

    def _append(self, s, step):
        places = self.places[s]
        if not self.episodic:
            if self.reject and len(places) == self.slots:
                self.rejected += 1
                return None
            place = Place(step=dict(step), time=self.taken[s])
            self.taken[s] += 1
            places.append(place)
        else:
            jumps = self.open[s] and not math.isclose(step["obs"], places[-1].obs, rel_tol=2**-16)
            if jumps and self.view.check_joins:
                self.misfits += 1
                self.truncate([other == s for other in self.streams])
            if not self.open[s]:
                places.append(Place(number=places[-1].number + 1 if places else 0))
            place = places[-1]
            if not (self.open[s] and self.view.check_joins and self.keeps_earlier):
                place.obs = step["obs"]
            place.step = step | {"obs": place.obs}
            places.append(Place(obs=step["next_obs"], time=place.time + 1, number=place.number + 1))
            self.open[s] = not (step["terminated"] or step["truncated"])
        del places[: -self.slots]
        return place

    def truncate(self, mask):
        for s in self.streams:
            if mask[s] and self.open[s]:
                self.places[s][-2].step["truncated"] = True
                self.open[s] = False
                self._take_back_short_windows(s)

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
                winners[uid] = max(winners.get(uid, -math.inf), self._priority(priority))
        for uid, priority in winners.items():
            s, i = drawable[uid]
            self.places[s][i].priority = priority
            self.max_priority = max(self.max_priority, priority)

    def rewrite(self, uids, values, mask):
        """Takes a mask and values `[B, T]`, where T is 1 unless the view reads windows."""
        drawable = self.drawable()
        for row, uid in enumerate(uids):
            if uid not in drawable:
                self.stale += bool(uid and any(mask[row]))
                continue
            for t, step in enumerate(self.window(*drawable[uid])):
                if step is not None and mask[row][t]:
                    step.update({name: column[row][t] for name, column in values.items()})

    def pop(self, count):
        rows = []
        for places in self.places:
            taken = [place.step["uid"] for place in places[:count]]
            rows += taken + [0] * (count - len(taken))
            del places[:count]
        return rows

    def remove(self, uids):
        drawable = self.drawable()
        self.stale += sum(uid != 0 and uid not in drawable for uid in uids)
        self._forget_lost_entries()
        for s, places in enumerate(self.places):
            episodes = self._episode_numbers(s)
            gone = {episodes[i] for own, i in map(drawable.get, drawable.keys() & uids) if own == s}
            if not gone:
                continue
            first = 0 if episodes[0] in gone else places[0].number
            self.open[s] &= episodes[-1] not in gone
            places[:] = [
                x for x, episode in zip(places, episodes, strict=True) if episode not in gone
            ]
            for number, place in enumerate(places, first):
                place.number = number
        self._lay_out(self.slots)

    def _episode_numbers(self, s):
        """Under `Items` and `Windows`, each item has its own."""
        ends = [not self.episodic or place.step is None for place in self.places[s]]
        return list(itertools.accumulate([0, *ends[:-1]]))

    def resize(self, capacity):
        self.slots = math.ceil(capacity / len(self.streams))
        self._forget_lost_entries()
        for places in self.places if self.keep_best else ():
            best = sorted(places, key=lambda place: -place.priority)[: self.slots]
            places[:] = [place for place in places if place in best]
        self._lay_out(self.slots)

    def _forget_lost_entries(self):
        for places in self.places:
            for i, place in enumerate(places):
                if place.slot is not None and not self._has_past(places, i):
                    place.slot = None

    def _lay_out(self, slots):
        """Ties rank by slot, so the newest entries are numbered again from slot 0."""
        for s, places in enumerate(self.places):
            entries = [place for place in places if place.slot is not None][-slots:]
            for slot, place in enumerate(entries):
                place.slot = place.serial = slot
            self.entries[s], self.written[s] = len(entries), len(entries) - 1
            del places[:-slots]

    def restream(self, capacity, streams):
        """`resize` with another number of streams."""
        self.truncate([True] * len(self.streams))
        default, max_priority = self.default_priority(), self.max_priority
        for places in self.places:
            for i, place in enumerate(places):
                if place.slot is not None and not self._has_past(places, i):
                    place.slot, place.priority = None, default
        self.slots = math.ceil(capacity / streams)
        hands = self._deal_episodes(streams) if self.episodic else self._deal_items(streams)
        self.streams = range(streams)
        self.clear()
        self.places, self.max_priority = hands, max_priority
        for s, places in enumerate(hands):
            is_headless = self.episodic and places and places[0].time > 0
            for number, place in enumerate(places):
                place.number, place.slot = number + 10**6 * bool(is_headless), None
                is_whole = not self.full or self._has_future(s, number)
                if place.step is not None and self._starts_a_window(place) and is_whole:
                    place.slot = self.entries[s] % self.slots
                    place.serial = self.entries[s] = self.written[s] = self.entries[s] + 1

    def _deal_items(self, streams):
        aged = [(i - len(x), s, x[i]) for s, x in enumerate(self.places) for i in range(len(x))]
        newest = [place for *_, place in sorted(aged)][-streams * self.slots :]
        return [newest[s::streams] for s in range(streams)]

    def _deal_episodes(self, streams):
        view, episodes = self.view, []
        shows_starts = isinstance(view, jreplay.Sequences) or self.frames > 1
        for s, places in enumerate(self.places):
            ends = [i + 1 for i, place in enumerate(places) if place.step is None]
            for start, end in itertools.pairwise([0, *ends]):
                episode = places[start:end]
                for time, place in enumerate([] if shows_starts else episode):
                    place.time = time
                is_headless = episode[0].time > 0
                if len(episode) > 1 and (
                    not is_headless or any(x.slot is not None for x in episode)
                ):
                    episodes.append((is_headless, len(places) - end, -s, episode))
        hands = [[] for _ in range(streams)]
        back = getattr(view, "burn_in", 0) + self.frames - 1
        waiting = [episode for *_, episode in sorted(episodes)]
        while waiting and (has_room := [x for x in hands if not (x and x[0].time)]):
            episode, hand = waiting.pop(0), min(has_room, key=len)
            excess = len(episode) + len(hand) - self.slots
            if excess <= 0:
                hand[:0] = episode
                continue
            entries = [
                i
                for i, place in enumerate(episode[:-1])
                if place.time % getattr(view, "stride", 1) == 0 and i >= min(back, place.time)
            ]
            overlap = view.length - 1 if self.full else 0
            cuts = (i for i in entries if i - back >= excess and i + overlap < len(episode) - 1)
            if (cut := next(cuts, None)) is not None:
                earlier = copy.deepcopy(episode[: cut + overlap + 1])
                earlier[-1].step, earlier[-2].step["truncated"] = None, True
                hand[:0] = episode[cut - back :]
                waiting[:0] = [earlier] if entries[0] < cut else []
        return hands

    # Reading

    def age(self, s, i):
        return 0 if self.keep_best else self.written[s] - self.places[s][i].serial

    def window(self, s, i):
        """The steps that a row shows, with None for padding."""
        places = self.places[s]
        if isinstance(self.view, jreplay.Sequences):
            return [None if j is None else places[j].step for j in self._rows(places, i)[:-1]]
        length = self.view.length if isinstance(self.view, jreplay.Windows) else 1
        return [place.step for place in places[i : i + length]]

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
        return start >= 0 and start - min(self.frames - 1, places[start].time) >= 0

    def _has_future(self, s, i):
        if not self.episodic:
            return i + getattr(self.view, "length", 1) <= len(self.places[s])
        places = self.places[s]
        needed = getattr(self.view, "n", None) or getattr(self.view, "length", 1)
        if getattr(self.view, "cross_episodes", False):
            return i + needed < len(places)
        steps = self._steps(places, i, needed)
        if self.full:
            return len(steps) == needed
        return len(steps) == needed or steps[-1]["terminated"] or steps[-1]["truncated"]

    def _steps(self, places, i, most):
        steps = []
        while len(steps) < most and places[i + len(steps)].step is not None:
            steps.append(places[i + len(steps)].step)
        return steps

    def _obs(self, places, i):
        stack = getattr(self.view, "stack", None) or getattr(self.view, "history", None)
        if stack is None:
            return 0.0 if i is None else places[i].obs
        if i is None:
            return [0.0] * stack
        frames = [place.obs for place in places[i - min(stack - 1, places[i].time) : i + 1]]
        filler = 0.0 if getattr(self.view, "pad", "reset") == "zero" else frames[0]
        return [filler] * (stack - len(frames)) + frames

    def read(self, s, i, n=None, gamma=None):
        """The fields that the view gives for this place."""
        places = self.places[s]
        if isinstance(self.view, jreplay.Windows):
            return {name: [step[name] for step in self.window(s, i)] for name in places[i].step}
        if not self.episodic:
            return places[i].step
        if isinstance(self.view, jreplay.Sequences):
            return self._sequence(places, i)
        is_chunk = isinstance(self.view, jreplay.Chunks)
        steps = self._steps(places, i, self.view.length if is_chunk else n or self.view.n)
        chunk = {}
        if is_chunk:
            missing = self.view.length - len(steps)
            chunk["action"] = [step["uid"] for step in steps + steps[-1:] * missing]
            chunk["mask"] = [True] * len(steps) + [False] * missing
        gamma = self.view.gamma if gamma is None else gamma
        return {
            "obs": self._obs(places, i),
            "action": steps[0]["uid"],
            "reward": sum(gamma**k * step["reward"] for k, step in enumerate(steps)),
            "discount": 0.0 if steps[-1]["terminated"] else gamma ** len(steps),
            "next_obs": self._obs(places, i + len(steps)),
            "steps": len(steps),
            "extras": steps[0]["extras"],
        } | chunk

    def newest(self, count):
        """The uids `[count * streams]`."""
        drawable = self.drawable()
        columns = [[uid for uid in drawable if drawable[uid][0] == s][::-1] for s in self.streams]
        return [column[k] if k < len(column) else 0 for k in range(count) for column in columns]

    def shift(self, uid, steps):
        """Returns the uid that is reached, and the steps to it."""
        if uid not in (drawable := self.drawable()):
            return 0, 0
        s, i = drawable[uid]
        episodes = self._episode_numbers(s) if self.episodic else [0] * len(self.places[s])
        own = [x for x, (t, j) in drawable.items() if t == s and episodes[j] == episodes[i]]
        reached = min(max(own.index(uid) + steps, 0), len(own) - 1)
        return own[reached], reached - own.index(uid)

    def futures(self, s, i):
        """The observations that `Hindsight` chooses among."""
        number = len(self._steps(self.places[s], i, self.view.horizon))
        return [self._obs(self.places[s], i + k + 1) for k in range(number)]

    def _rows(self, places, i):
        view = self.view
        ahead = view.length if view.cross_episodes else len(self._steps(places, i, view.length))
        inside = range(self._window_start(places, i), i + ahead + 1)
        return [j if j in inside else None for j in range(i - view.burn_in, i + view.length + 1)]

    def _sequence(self, places, i):
        rows = self._rows(places, i)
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
            place.step | (self._ending(places, i) if self.episodic else {})
            for places in self.places
            for i, place in enumerate(places)
            if place.step is not None
        ]

    def _ending(self, places, i):
        step, is_last = places[i].step, places[i + 1].step is None
        truncated = step["truncated"] or (is_last and not step["terminated"])
        return {"next_obs": places[i + 1].obs, "truncated": truncated}

    def space(self):
        return [self.slots - len(places) for places in self.places]

    def law(self, drawable=None):
        """Maps each drawable uid to its probability."""
        sampler, drawable = self.sampler, drawable or self.drawable()
        places = {uid: (s, self.places[s][i]) for uid, (s, i) in drawable.items()}
        if isinstance(sampler, jreplay.Prioritized):
            bases = {uid: x.priority + sampler.eps for uid, (_, x) in places.items()}
            mass = {uid: base**sampler.alpha if base else 0.0 for uid, base in bases.items()}
        elif isinstance(sampler, jreplay.Ranked):
            keys = {uid: (-place.priority, place.slot, s) for uid, (s, place) in places.items()}
            ranking = sorted(keys, key=keys.get)
            mass = {uid: rank**-sampler.alpha for rank, uid in enumerate(ranking, 1)}
        elif isinstance(sampler, Clipped):
            mass = {uid: max(place.priority, sampler.floor) for uid, (_, place) in places.items()}
        elif isinstance(sampler, jreplay.Recent):
            mass = {uid: 0.5 ** (self.age(*at) / sampler.half_life) for uid, at in drawable.items()}
        else:
            mass = dict.fromkeys(places, 1.0)
        total = sum(mass.values())
        return {uid: m / total if total else 0.0 for uid, m in mass.items()}

    def weights(self, uids, law):
        if isinstance(self.sampler, jreplay.Uniform):
            return [1.0] * len(uids)
        raw = {uid: (len(law) * p) ** -self.sampler.beta for uid, p in law.items() if p}
        among = {"batch": [raw[uid] for uid in uids], "buffer": raw.values(), "none": [1.0]}
        return [raw[uid] / max(among[getattr(self.sampler, "normalize", "batch")]) for uid in uids]
