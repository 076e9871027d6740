"""DQN on an Atari game: actor threads fill a compressed memory while a learner draws from it.

On SIGTERM or Ctrl-C it writes a checkpoint, from which the same command goes on.
"""

import argparse
import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ale_py
import gymnasium as gym
import jax
import numpy as np
import optax
from flax import nnx, serialization
from matplotlib.figure import Figure
from tqdm import tqdm

import jreplay
from jreplay import dqn

ACTORS, BATCH, STACK = 3, 32, 4
RATIO = 8  # Rows drawn for each step: a batch for every four.
OPTIMIZER = optax.adam(1e-4, eps=1.5e-4)


class Network(nnx.Module):
    """The small network of Mnih et al. (2013)."""

    def __init__(self, actions, rngs):
        self.first = nnx.Conv(STACK, 16, (8, 8), 4, padding="VALID", rngs=rngs)
        self.second = nnx.Conv(16, 32, (4, 4), 2, padding="VALID", rngs=rngs)
        self.hidden = nnx.Linear(9 * 9 * 32, 256, rngs=rngs)
        self.last = nnx.Linear(256, actions, rngs=rngs)

    def __call__(self, frames):
        x = nnx.relu(self.second(nnx.relu(self.first(frames.transpose(0, 2, 3, 1) / 255))))
        return self.last(nnx.relu(self.hidden(x.reshape(len(x), -1))))


@jax.jit
def best_action(learner, obs):
    return dqn.q_values(learner, obs).argmax(axis=1)


class Run:
    """What the threads share. The learner is immutable, so actors read it without a lock."""

    def __init__(self, args):
        self.args, self.folder = args, args.out / "checkpoint"
        options = {"stack_num": STACK, "repeat_action_probability": 0.25, "reward_clipping": False}
        self.envs = [ale_py.AtariVectorEnv(args.game, 1, **options) for _ in range(ACTORS)]
        self.actions = int(self.envs[0].single_action_space.n)
        network = Network(self.actions, nnx.Rngs(args.seed))
        self.learner = dqn.init(network, OPTIMIZER, target_period=2000)
        self.steps, self.episodes = [0] * ACTORS, []
        limit = jreplay.RateLimit(RATIO, min_size=args.warm_up, tolerance=8 * BATCH)
        options = {"compress": True, "samples_per_insert": limit}
        if (self.folder / "progress.json").exists():
            self.resume(options)
        else:
            view, sampler = jreplay.Transitions(n=3, stack=STACK), jreplay.Prioritized(alpha=0.5)
            options |= {"streams": ACTORS, "view": view, "sampler": sampler, "seed": args.seed}
            self.memory = jreplay.Memory(args.capacity, **options)

    def resume(self, options):
        progress = json.loads((self.folder / "progress.json").read_text())
        if progress["game"] != self.args.game:
            raise SystemExit(f"{self.folder} is a run of {progress['game']}. Pass another --out.")
        self.steps, self.episodes = progress["steps"], progress["episodes"]
        saved = (self.folder / "learner.msgpack").read_bytes()
        self.learner = jax.device_put(serialization.from_bytes(self.learner, saved))
        self.memory = jreplay.Memory.load(self.folder / "memory", **options)
        print(f"Resumed with {len(self.memory):,} steps in memory")

    def save(self):
        progress = json.dumps(
            {"game": self.args.game, "steps": self.steps, "episodes": self.episodes}
        )
        self.memory.save(self.folder / "memory")
        learner = serialization.to_bytes(self.learner)
        for name, data in (("learner.msgpack", learner), ("progress.json", progress.encode())):
            (self.folder / "partial").write_bytes(data)
            (self.folder / "partial").replace(self.folder / name)

    def act(self, actor):
        """Plays until the memory is closed. Each actor writes a stream of its own."""
        rng = np.random.default_rng([self.args.seed, actor, sum(self.steps)])
        env = gym.wrappers.vector.RecordEpisodeStatistics(self.envs[actor])
        env = gym.wrappers.vector.TransformReward(env, np.sign)
        with contextlib.suppress(jreplay.ClosedError):
            env = self.memory.record(env, stream=actor)
            obs, _ = env.reset(seed=int(rng.integers(2**31)))
            while True:
                explores = rng.random() < np.interp(sum(self.steps), [0, 250_000], [1, 0.01])
                random = rng.integers(self.actions, size=1)
                obs, *_, info = env.step(random if explores else best_action(self.learner, obs))
                self.steps[actor] += 1
                if "episode" in info:
                    self.episodes.append((sum(self.steps), float(info["episode"]["r"][0])))

    def update(self):
        """Learns from one batch, unless the actors take too long to allow one."""
        with contextlib.suppress(TimeoutError):
            self.learner, _ = self.memory.learn(dqn.learn, self.learner, BATCH, timeout=0.5)


def train(run, stop):
    # The memory closes first, which ends the actors, and then the pool waits for them.
    with (
        ThreadPoolExecutor(ACTORS) as pool,
        run.memory,
        tqdm(total=run.args.steps, initial=sum(run.steps), unit="step") as bar,
    ):
        actors = [pool.submit(run.act, actor) for actor in range(ACTORS)]
        while bar.n < bar.total and not stop.is_set():
            for actor in filter(lambda actor: actor.done(), actors):
                actor.result()  # Raises what ended it.
            run.update()
            if run.episodes:
                bar.set_postfix(score=np.mean(run.episodes[-20:], axis=0)[1], refresh=False)
            bar.update(min(sum(run.steps), bar.total) - bar.n)
        if any(run.steps):
            run.save()
        print(run.memory)


def plot(game, episodes):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.reshape(episodes, (-1, 2)).T, ".", alpha=0.5)
    axes.set(title=game, xlabel="environment steps", ylabel="score of an episode while training")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="breakout", help="a ROM of ale-py, such as ms_pacman")
    parser.add_argument("--steps", type=int, default=1_000_000, help="steps of all actors together")
    parser.add_argument("--warm-up", type=int, default=20_000, help="steps before the first update")
    parser.add_argument("--capacity", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/atari"))
    args = parser.parse_args(argv)
    if args.game not in ale_py.roms.get_all_rom_ids():
        parser.error(f"--game must be one of {', '.join(ale_py.roms.get_all_rom_ids())}")
    args.out.mkdir(parents=True, exist_ok=True)

    run, stop = Run(args), threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    train(run, stop)
    result = {
        "steps": sum(run.steps),
        "updates": int(run.learner.updates),
        "episodes": run.episodes,
    }
    (args.out / "result.json").write_text(json.dumps(result) + "\n")
    plot(args.game, run.episodes).savefig(args.out / "curve.png")
    print(f"Wrote a checkpoint, curve.png and result.json to {args.out}")


if __name__ == "__main__":
    main()
