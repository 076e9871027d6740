"""The measurements. Each suite yields the rows of one table."""

import dataclasses
import functools
import importlib.util
import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import jreplay
from benchmarks import compiling, devices, recording, whole_step
from benchmarks.contenders import ORDERS, contenders_on, empty_buffer, with_flashbax, with_jreplay
from benchmarks.from_python import Looped, with_cpprb, with_memory, without_buffer
from benchmarks.loops import PAIRS
from benchmarks.timing import Compiled, race
from benchmarks.training import SAMPLERS, dqn_training
from benchmarks.workload import CASES, ITEMS, LARGE_CASES, Case, example_of, random_steps


@dataclasses.dataclass(frozen=True)
class Effort:
    rounds: int
    shrink: int = 1
    """Divides the capacities, to try the benchmark itself."""

    def sized(self, case):
        return dataclasses.replace(
            case, capacity=max(case.capacity // self.shrink, min(case.capacity, 2**12))
        )

    def cycles(self, case):
        """Enough for a round of some tens of milliseconds."""
        cost = {"frames": 32, "sequences": 8, "windows": 8}.get(case.view, 1)
        rows = case.batch * (case.buffers or 1) * cost
        return max(min(500, 2**17 // rows) // self.shrink, 2)


def _has(peer):
    return importlib.util.find_spec(peer) is not None


def _micro(timing):
    return round(timing["seconds"] * 1e6, 1)


def beside_flashbax(case, effort):
    runners = {name: Compiled(c, case, effort.cycles(case)) for name, c in contenders_on().items()}
    timings = race(runners, effort.rounds)
    row = {f"{name} µs": _micro(timing) for name, timing in timings.items()}
    if "flashbax" in timings:
        row["times as fast"] = round(timings["flashbax"]["ratio"], 2)
    return row, runners


def cycle(effort):
    """The compiled cycle beside flashbax's and the floor."""
    for case in CASES if jax.default_backend() == "cpu" else CASES + LARGE_CASES:
        row, runners = beside_flashbax(effort.sized(case), effort)
        del runners["floor"]
        seconds = {f"{name} compile s": round(r.compile_seconds, 2) for name, r in runners.items()}
        yield {"case": str(effort.sized(case)), **row, **seconds}


def dropin(effort):
    """The cycle in flashbax's words, on the drop-in and on flashbax, beside the native one."""
    if not _has("flashbax"):
        return
    for case in (effort.sized(case) for case in CASES if not case.buffers):
        for order in ORDERS:
            found = {
                name: functools.partial(with_flashbax, library=library, order=order)
                for name, library in (("drop-in", "jreplay.flashbax"), ("flashbax", "flashbax"))
            }
            cycles = effort.cycles(case)
            if order == "add first":
                found["native"] = with_jreplay
            elif (case.streams, case.batch) != (16, 256):
                continue
            else:  # These orders may copy the buffer at every cycle.
                cycles = max(cycles // 16, 2)
            timings = race({n: Compiled(c, case, cycles) for n, c in found.items()}, effort.rounds)
            native = timings.get("native")
            yield {
                "case": str(case),
                "order": order,
                **{f"{name} µs": _micro(timings[name]) for name in ("drop-in", "flashbax")},
                "times as fast": round(timings["flashbax"]["ratio"], 2),
                "over native": round(1 / native["ratio"], 2) if native else "",
            }


def loops(effort):
    """Other ways to write the cycle, beside the plain loop."""
    for name, (case, *pair) in PAIRS.items():
        if effort.shrink > 1:  # The longest window still has to fit.
            case = dataclasses.replace(case, capacity=2**11, streams=2)
        cycles = max(effort.cycles(case) // 4, 2)
        runners = [Compiled(loop, case, cycles, loop.unroll) for loop in pair]
        timing = race(dict(enumerate(runners)), effort.rounds)[1]
        yield {"loop": name, "µs": _micro(timing), "times as long": round(timing["ratio"], 2)}


def samplers(effort):
    """The cost of exact ranks, and of drawing without replacement."""
    for plain, other in (("prioritized", "ranked"), ("uniform", "distinct")):
        for case in map(effort.sized, ITEMS[:2]):
            # A round must be long enough to hold at least one merge of the longest rank log.
            cycles = 2 * effort.cycles(case) if case.batch < 256 else effort.cycles(case) // 2
            cases = {name: dataclasses.replace(case, sampler=name) for name in (plain, other)}
            runners = {name: Compiled(with_jreplay, c, cycles) for name, c in cases.items()}
            timings = race(runners, effort.rounds // 2 + 1)
            yield {
                "case": str(cases[other]),
                "µs": _micro(timings[other]),
                "beside": plain,
                "times as long": round(timings[other]["ratio"], 2),
            }


def scaling(effort):
    """The cycle against the capacity."""
    for power in range(14, 25, 2):
        case = effort.sized(dataclasses.replace(ITEMS[1], capacity=2**power))
        yield {"capacity": case.capacity, **beside_flashbax(case, effort)[0]}


def python(effort):
    """The cycle from a Python loop, and a lone add, beside cpprb's."""
    buffers = {"Memory": with_memory} | ({"cpprb": with_cpprb} if _has("cpprb") else {})
    small = dataclasses.replace(ITEMS[0], capacity=2**10)
    for job, case in [*(("cycle", case) for case in [small, *ITEMS]), ("add", ITEMS[0])]:
        case, is_cycle = effort.sized(case), job == "cycle"
        # A round of adds is long enough to include the writes that `Memory` defers.
        turns = effort.cycles(case) // 2 if is_cycle else max(1024 // effort.shrink, 2)
        contenders = buffers | ({"floor": without_buffer} if is_cycle else {})
        runners = {name: Looped(c, case, turns, job) for name, c in contenders.items()}
        timings = race(runners, effort.rounds // 2 + 1)
        row = {"case": f"{job}: {case}"} | {f"{name} µs": "" for name in (*buffers, "floor")}
        row |= {f"{name} µs": _micro(timing) for name, timing in timings.items()}
        yield row | (
            {"times as fast": round(timings["cpprb"]["ratio"], 2)} if _has("cpprb") else {}
        )


def step(effort):
    """A whole step of a Python loop with a jitted learner, beside cpprb's and the learner alone."""
    jobs = {"cpprb": (whole_step.with_cpprb, "apart")} if _has("cpprb") else {}
    jobs |= {job: (whole_step.with_memory, job) for job in ("learn", "apart")}
    jobs["floor"] = whole_step.without_buffer, "alone"
    for batch in (32, 256):
        case = effort.sized(dataclasses.replace(ITEMS[0], batch=batch))
        turns = max(100 // effort.shrink, 2)
        runners = {name: Looped(make, case, turns, job) for name, (make, job) in jobs.items()}
        timings = race(runners, effort.rounds)
        row = {"case": str(case)} | {f"{name} µs": _micro(x) for name, x in timings.items()}
        for job in ("learn", "apart") if _has("cpprb") else ():
            row[f"{job}, times as fast"] = round(1 / timings[job]["ratio"], 2)
        yield row


def sizes(effort):
    """A first loop of `add`, `sample(min(len(memory), most))` and `update`, with its compiling."""
    if not _has("psutil"):
        return
    import psutil

    case, most, rng = effort.sized(ITEMS[0]), max(256 // effort.shrink, 2), np.random.default_rng(0)
    memory = jreplay.Memory(case.capacity // 2, streams=1, sampler=jreplay.Prioritized())
    memory.add(random_steps(case, rng))
    start, before = time.perf_counter(), psutil.Process().memory_info().rss
    for _ in range(most + 64 // effort.shrink):
        batch = memory.sample(min(len(memory), most))
        memory.update(batch.id, np.asarray(batch.weight))
        memory.add(random_steps(case, rng))
    seconds, grown = time.perf_counter() - start, psutil.Process().memory_info().rss - before
    yield {"most": most, "seconds": round(seconds, 1), "more MB": round(grown / 1e6)}


def record(effort):
    """A step of CartPole with `Memory.record`, writes included, beside a bare one."""
    if not _has("gymnasium"):
        return
    # A round is long enough to include the writes that `Memory` defers.
    steps = max(2048 // effort.shrink, 2)
    for name, (make, view) in recording.CASES.items():
        runners = {"bare": recording.Played(make(), steps)}
        runners["recorded"] = recording.Played(make(), steps, jreplay.Memory(2**16, view=view))
        timings = race(runners, effort.rounds // 2 + 1)
        row = {f"{kind} µs": _micro(timing) for kind, timing in timings.items()}
        yield {"case": name, **row, "added µs": round(row["recorded µs"] - row["bare µs"], 1)}


def extend(effort):
    """One bulk write under `Uniform`, beside a copy of the same arrays into memory in use."""
    case = effort.sized(Case("items", "uniform", 2**20, 1, 1))
    writes = {
        "extend": jax.jit(jreplay.extend, donate_argnums=0),
        "copy": jax.jit(lambda _, x: jax.tree.map(jnp.copy, x), donate_argnums=0, keep_unused=True),
    }
    for number in (62_500, 250_000, 1_000_000):
        number //= effort.shrink
        items = jax.device_put(random_steps(case, np.random.default_rng(0), number))
        states = {"extend": empty_buffer(case), "copy": jax.tree.map(jnp.copy, items)}
        seconds = {name: [] for name in writes}
        for _ in range(effort.rounds // 2 + 3):
            for name, write in writes.items():
                start = time.perf_counter()
                states[name] = jax.block_until_ready(write(states[name], items))
                seconds[name].append(time.perf_counter() - start)
        row = {
            f"{name} ms": round(statistics.median(s[2:]) * 1e3, 2) for name, s in seconds.items()
        }
        ratio = statistics.median(np.divide(seconds["extend"], seconds["copy"])[2:])
        yield {"items": number, **row, "times as long": round(ratio, 2)}


def bookkeeping(effort):
    """Bytes a position beyond the data itself."""
    for view in ("items", "transitions"):
        row = {"view": view}
        for sampler in ("uniform", "prioritized", "ranked"):
            case = effort.sized(Case(view, sampler, 2**20, 16, 1))
            unstored = () if view == "items" else ("next_obs", "done")
            data = sum(x.nbytes for name, x in example_of(case).items() if name not in unstored)
            leaves = jax.tree.leaves(jax.eval_shape(lambda case=case: empty_buffer(case)))
            total = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
            row[sampler] = round(total / case.capacity - data, 1)
        yield row


def training(effort):
    """One whole training step of examples/dqn.py, with its environments and its network."""
    if not _has("gymnax"):
        return
    for sampler in SAMPLERS:
        start, train = dqn_training(sampler)
        carry, turns, seconds = start(), np.arange(max(500 // effort.shrink, 2)), []
        train = jax.jit(train, donate_argnums=0)
        for _ in range(effort.rounds // 2 + 2):
            began = time.perf_counter()
            carry, _ = jax.block_until_ready(train(carry, turns))
            seconds.append((time.perf_counter() - began) / len(turns))
        yield {"sampler": sampler, "µs": round(statistics.median(seconds[1:]) * 1e6, 1)}


def _compiled_for(platform, effort):
    if not devices.has_compiler(platform):
        return
    others = [dataclasses.replace(ITEMS[1], sampler=name) for name in ("distinct", "ranked")]
    atari = Case("frames", "prioritized", 2**20, 8, 32)
    on_a_tpu = [dataclasses.replace(ITEMS[1], capacity=2**22), atari] if platform == "tpu" else []
    for case in map(effort.sized, CASES + LARGE_CASES + others + on_a_tpu):
        for name, contender in contenders_on(platform).items():
            if name == "jreplay" or case.sampler in ("uniform", "prioritized"):
                cost = compiling.cost_of_cycle(platform, contender, case)
                yield {"case": str(case), "contender": name, **cost.row()}
    for sampler in SAMPLERS if _has("gymnax") else ():
        cost = compiling.cost_of_training(platform, *dqn_training(sampler))
        yield {
            "case": f"a step of examples/dqn.py, {sampler}",
            "contender": "jreplay",
            **cost.row(),
        }


def h100(effort):
    """One cycle compiled for an H100, and not run. It needs the extra compile-gpu."""
    return _compiled_for("gpu", effort)


def tpu(effort):
    """One cycle compiled for a TPU v5e, and not run. It needs the extra compile-tpu."""
    return _compiled_for("tpu", effort)


SUITES = {
    suite.__name__: suite
    for suite in (
        cycle,
        dropin,
        loops,
        samplers,
        scaling,
        training,
        python,
        step,
        sizes,
        record,
        extend,
        bookkeeping,
        h100,
        tpu,
    )
}
