"""DQN on an Atari game, in the manner of Ape-X (Horgan et al., 2018).

Actor processes explore at rates of their own, and fill a compressed memory from which the learner
draws. An actor that is killed is replaced. On SIGTERM or Ctrl-C it writes a checkpoint, from which
the same command goes on.
"""

import argparse
import contextlib
import json
import multiprocessing
import signal
import threading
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
WEIGHTS_PERIOD = 400  # The steps for which an actor keeps its copy of the network.
SPAWN = multiprocessing.get_context("spawn")  # A forked child could not run JAX.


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


def new_env(game):
    options = {"stack_num": STACK, "repeat_action_probability": 0.25, "reward_clipping": False}
    return ale_py.AtariVectorEnv(game, 1, **options)


def new_learner(env, seed):
    network = Network(int(env.single_action_space.n), nnx.Rngs(seed))
    return dqn.init(network, OPTIMIZER, target_period=2000)


def write(path, data):
    """Whoever reads the file gets the old content or the new."""
    path.with_suffix(".partial").write_bytes(data)
    path.with_suffix(".partial").replace(path)


def act(args, actor, writer, steps, scores):
    """Plays until the memory is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the learner.
    jax.config.update("jax_platforms", "cpu")  # And so is the accelerator.
    env = gym.wrappers.vector.RecordEpisodeStatistics(new_env(args.game))
    learner, rng = new_learner(env, args.seed), np.random.default_rng([args.seed, actor, *steps])
    epsilon = 0.4 ** (1 + 7 * actor / (ACTORS - 1))
    with contextlib.suppress(jreplay.ClosedError, BrokenPipeError), writer:
        env = writer.record(gym.wrappers.vector.TransformReward(env, np.sign))
        obs, _ = env.reset(seed=int(rng.integers(2**31)))
        while True:
            weights = serialization.from_bytes(learner.params, (args.out / "weights").read_bytes())
            learner = learner.replace(params=jax.device_put(weights))
            for _ in range(WEIGHTS_PERIOD):
                explores = sum(steps) < args.warm_up or rng.random() < epsilon
                random = rng.integers(env.single_action_space.n, size=1)
                obs, *_, info = env.step(random if explores else best_action(learner, obs))
                steps[actor] += 1
                if "episode" in info:
                    scores.send((sum(steps), float(info["episode"]["r"][0])))


class Run:
    """The learner's side. It shares no lock with the actors, since one could die holding it."""

    def __init__(self, args):
        self.args, self.folder = args, args.out / "checkpoint"
        self.learner = new_learner(new_env(args.game), args.seed)
        self.steps, self.episodes, self.actors = SPAWN.RawArray("q", ACTORS), [], {}
        self.scores, self.reports = SPAWN.Pipe(duplex=False)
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
        self.steps[:], self.episodes = progress["steps"], progress["episodes"]
        saved = (self.folder / "learner.msgpack").read_bytes()
        self.learner = jax.device_put(serialization.from_bytes(self.learner, saved))
        self.memory = jreplay.Memory.load(self.folder / "memory", **options)
        print(f"Resumed with {len(self.memory):,} steps in memory")

    def save(self):
        progress = {"game": self.args.game, "steps": self.steps[:], "episodes": self.episodes}
        self.memory.save(self.folder / "memory")
        write(self.folder / "learner.msgpack", serialization.to_bytes(self.learner))
        write(self.folder / "progress.json", json.dumps(progress).encode())

    def publish(self):
        write(self.args.out / "weights", serialization.to_bytes(self.learner.params))
        self.published = sum(self.steps)

    def start(self, actor):
        """Each actor writes a stream of its own, so the learner gets its steps at once."""
        args = self.args, actor, self.memory.writer(stream=actor), self.steps, self.reports
        self.actors[actor] = SPAWN.Process(target=act, args=args, daemon=True)
        self.actors[actor].start()
        tqdm.write(f"Actor {actor} is process {self.actors[actor].pid}")

    def tend(self):
        """Replaces the actors that were killed, gives them new weights, and takes their scores."""
        for actor, process in self.actors.items():
            if (process.exitcode or 0) > 0:
                raise SystemExit(f"Actor {actor} failed.")
            if process.exitcode:
                self.start(actor)
        if sum(self.steps) >= self.published + WEIGHTS_PERIOD:
            self.publish()
        while self.scores.poll():
            self.episodes.append(self.scores.recv())

    def update(self):
        """Learns from one batch, unless the actors take too long to allow one."""
        with contextlib.suppress(TimeoutError):
            self.learner, _ = self.memory.learn(dqn.learn, self.learner, BATCH, timeout=0.5)


def train(run, stop):
    run.publish()
    for actor in range(ACTORS):
        run.start(actor)
    with run.memory, tqdm(total=run.args.steps, initial=sum(run.steps), unit="step") as bar:
        while bar.n < bar.total and not stop.is_set():
            run.tend()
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
