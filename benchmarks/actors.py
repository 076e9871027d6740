"""Actors that add one step at a time while the learner draws, beside cpprb's.

python -m benchmarks.actors
"""

import argparse
import contextlib
import itertools
import multiprocessing
import statistics
import time

import jax
import numpy as np

import jreplay
from benchmarks import report
from benchmarks.timing import race
from benchmarks.workload import ALPHA, BETA

BATCH = 32
SPAWN = multiprocessing.get_context("spawn")
KINDS = {"16 features": ((16,), np.float32), "84 x 84 frames": ((84, 84), np.uint8)}
TRAINING_SECONDS = 0.002
"""The learner's pause after each draw. Without one, cpprb's actors would seldom get its lock."""


def steps_of(kind, count=100):
    """An episode, as an environment gives it: arrays for observations, and Python's numbers."""
    obs = np.random.default_rng(0).integers(256, size=(count + 1, *KINDS[kind][0]))
    obs = obs.astype(KINDS[kind][1])
    return [
        {
            "obs": obs[t],
            "action": t % 18,
            "reward": 0.5,
            "next_obs": obs[t + 1],
            "done": t == count - 1,
        }
        for t in range(count)
    ]


def as_step(done, **fields):
    return jreplay.Step(**fields, terminated=done, truncated=False)


def act(target, how, kind, orders):
    add = {
        "cpprb": lambda step: target.add(**step),
        "Items": target.add,
        "Transitions": lambda step: target.add(as_step(**step)),
    }[how]
    steps = steps_of(kind)
    cycle = itertools.cycle(steps)
    while seconds := orders.recv():
        end, count = time.perf_counter() + seconds, 0
        while time.perf_counter() < end:
            add(next(cycle))
            count += 1
        if how != "cpprb":
            target.truncate()  # It returns once all is stored.
        orders.send(count)


class Team:
    """A learner and its actors. A call returns the seconds for each step that was stored."""

    def __init__(self, how, kind, actors, args):
        (shape, dtype), capacity = KINDS[kind], args.capacity
        self.seconds, self.draws, self.has_data = args.seconds, [], False
        if how == "cpprb":
            import cpprb

            obs = {"shape": shape, "dtype": dtype}
            fields = {"obs": obs, "next_obs": obs, "action": {"dtype": np.int32}, "reward": {}}
            fields["done"] = {"dtype": bool}
            buffer = cpprb.MPPrioritizedReplayBuffer(capacity, fields, alpha=ALPHA, ctx=SPAWN)
            targets, errors = [buffer] * actors, np.ones(BATCH)
            self.draw = lambda: buffer.update_priorities(
                buffer.sample(BATCH, BETA)["indexes"], errors
            )
        else:
            memory = jreplay.Memory(capacity, view=getattr(jreplay, how)(), sampler=prioritized())
            targets, self.draw = [memory.writer() for _ in range(actors)], lambda: draw(memory)
        self.orders, self.actors = [], []
        for target in targets:
            ours, theirs = SPAWN.Pipe()
            self.actors.append(SPAWN.Process(target=act, args=(target, how, kind, theirs)))
            self.actors[-1].start()
            self.orders.append(ours)
        for _ in range(2 if how == "cpprb" else args.rounds):  # Most programs are compiled by then.
            self()

    def __call__(self):
        start, busy, steps, draws = time.perf_counter(), list(self.orders), 0, 0
        for orders in busy:
            orders.send(self.seconds)
        while busy:
            if self.has_data:
                self.draw()
                draws += 1
            time.sleep(TRAINING_SECONDS)
            for orders in multiprocessing.connection.wait(busy, 0):
                steps += orders.recv()
                busy.remove(orders)
        seconds, self.has_data = time.perf_counter() - start, True
        self.draws.append(draws / seconds)
        return seconds / steps

    def close(self):
        for orders, actor in zip(self.orders, self.actors, strict=True):
            orders.send(0)
            actor.join()


def prioritized():
    return jreplay.Prioritized(alpha=ALPHA, beta=BETA)


def draw(memory):
    batch = memory.sample(BATCH)
    memory.update(batch.id, np.asarray(batch.weight))


def beside_cpprb(kind, actors, contenders, args):
    with contextlib.ExitStack() as stack:
        teams = {
            how: stack.enter_context(contextlib.closing(Team(how, kind, actors, args)))
            for how in contenders
        }
        for how, timing in race(teams, args.rounds).items():
            yield {
                "case": f"{kind}, {actors} actor(s), {how}",
                "steps/s": round(1 / timing["seconds"]),
                "times the first": round(1 / timing["ratio"], 2),
                "draws/s": round(statistics.median(teams[how].draws[-args.rounds :])),
            }


def one_stream(kind, args):
    """The writer is in the learner's thread, so the time has the work of both sides."""
    capacity, count = args.capacity, round(4000 * args.seconds)
    steps = [as_step(**step) for step in steps_of(kind)]

    def runner(streams):
        view = jreplay.Transitions()
        memory = jreplay.Memory(capacity, streams=streams, view=view, sampler=prioritized())
        writer = memory.writer(stream=streams // 2)

        def run():
            start = time.perf_counter()
            for t in range(count):
                writer.add(steps[t % len(steps)])
            writer.truncate()
            jax.block_until_ready(memory.stats())
            return (time.perf_counter() - start) / count

        for _ in range(4):
            run()
        return run

    timing = race({1: runner(1), 64: runner(64)}, 3 * args.rounds)[64]
    return {
        "case": f"{kind}, one stream of 64 over a lone one",
        "times as long": round(timing["ratio"], 2),
    }


def idle(args):
    def runner(count):
        memory = jreplay.Memory(2**16, sampler=prioritized())
        memory.add(item := steps_of("16 features")[0])
        writers = [memory.writer() for _ in range(count)]
        for writer in writers:
            writer.add(item)

        def run(writers=writers):
            start = time.perf_counter()
            for _ in range(round(200 * args.seconds)):
                draw(memory)
            return time.perf_counter() - start

        return run

    timing = race({0: runner(0), 64: runner(64)}, 5 * args.rounds)[64]
    return {
        "case": "a draw with 64 idle writers over one with none",
        "times as long": round(timing["ratio"], 2),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.actors", description=__doc__)
    parser.add_argument("--actors", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--contenders", nargs="+", default=["cpprb", "Items", "Transitions"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a round")
    parser.add_argument("--capacity", type=int, default=2**15, help="cpprb slows as this grows")
    args = parser.parse_args(arguments)
    cases = [(kind, actors) for kind in args.kinds for actors in args.actors]
    rows = [row for case in cases for row in beside_cpprb(*case, args.contenders, args)]
    print(report.table([report.setting()]), report.table(rows), sep="\n\n", flush=True)
    print(
        "", report.table([*(one_stream(kind, args) for kind in args.kinds), idle(args)]), sep="\n"
    )


if __name__ == "__main__":
    main()
