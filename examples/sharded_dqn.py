"""The CartPole DQN of dqn.py, data-parallel on whatever devices there are.

Each device steps its own environments, keeps their experience and takes the gradient of its own
draws. The training step is that of dqn.py: only where the state lives differs.
To simulate four devices, run with JAX_NUM_CPU_DEVICES=4.
"""

import argparse
import functools
import json
import math
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from matplotlib.figure import Figure
from tqdm import tqdm

import jreplay

if __package__:
    from .dqn import ENVS, Settings, make_agent
else:
    from dqn import ENVS, Settings, make_agent

TURNS = 80  # The vector steps between two moves of the progress bar.


def make_mesh():
    """As many devices as can share the environments equally."""
    count = max(n for n in range(1, jax.device_count() + 1) if ENVS % n == 0)
    return Mesh(np.array(jax.devices()[:count]), ("data",))


def make_sharded_agent(mesh, settings):
    """Returns `start`, `train` and `evaluate`, all jitted."""
    sampler = jreplay.Prioritized()
    start_alone, step, evaluate = make_agent("CartPole-v1", sampler, settings)
    split, everywhere = (
        NamedSharding(mesh, PartitionSpec("data")),
        NamedSharding(mesh, PartitionSpec()),
    )
    # The learner, the buffer, the observations, the environments, their scores, and the key.
    places = everywhere, split, split, split, split, everywhere

    @functools.partial(jax.jit, out_shardings=places)
    def start(key):
        learner, _, obs, *rest = start_alone(key)  # Under jit, the unused buffer is never built.
        example = jreplay.Step(
            obs=obs[0], action=0, reward=0.0, next_obs=obs[0], terminated=False, truncated=False
        )
        view = jreplay.Transitions(n=settings.n, gamma=settings.gamma)
        buffer = jreplay.init(
            example, 100_000, streams=ENVS, view=view, sampler=sampler, sharding=split
        )
        return learner, buffer, obs, *rest

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(places, everywhere))
    def train(carry, turns):
        return jax.lax.scan(step, carry, turns)

    return start, train, jax.jit(evaluate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=Settings.steps, help="environment steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/sharded_dqn"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    args.out.mkdir(parents=True, exist_ok=True)

    chunks = np.arange(math.ceil(args.steps / (ENVS * TURNS)) * TURNS).reshape(-1, TURNS)
    mesh, steps, curve = make_mesh(), chunks.size * ENVS, []
    start, train, evaluate = make_sharded_agent(mesh, Settings(steps=steps))
    carry = start(jax.random.key(args.seed))
    for chunk in tqdm(chunks, unit_scale=TURNS * ENVS, unit="step"):
        carry, totals = train(carry, chunk)
        scores, episodes = np.sum(jax.device_get(totals), axis=1)
        if episodes:
            curve.append(((chunk[-1] + 1) * ENVS, scores / episodes))
    greedy = float(evaluate(carry[0], carry[-1]))

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.transpose(curve), linewidth=1)
    axes.set(xlabel="environment steps", ylabel="return while exploring")
    axes.set_title(f"CartPole-v1, one buffer in {mesh.size} shards")
    figure.savefig(args.out / "curve.png")
    result = {"greedy_return": greedy, "seed": args.seed, "steps": steps, "devices": mesh.size}
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    print(f"Greedy return: {greedy:.1f}, on {mesh.size} of {jax.device_count()} devices.")
    print(f"Wrote curve.png and result.json to {args.out}")


if __name__ == "__main__":
    main()
