"""Value decomposition (VDN): three agents learn from one team reward, against a random policy.

The agents walk on a grid with three landmarks, and each step pays the share of landmarks that
somebody stands on. The team's value is the sum of the agents' values, so a batch needs all agents
of a step together: the agent axis goes inside the item, and only the environments are streams.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm

import jreplay
from jreplay import dqn

AGENTS, SIDE, HORIZON = 3, 5, 12
MOVES = np.array([[0, 0], [0, 1], [1, 0], [0, -1], [-1, 0]])
ENVS = 16  # They step together, and each vector step is followed by one update.
OPTIMIZER = optax.adam(2e-3)


class Grid(NamedTuple):
    agents: jax.Array  # [AGENTS, 2]
    landmarks: jax.Array  # [AGENTS, 2]
    time: jax.Array


def reset(key):
    cells = jax.random.choice(key, SIDE * SIDE, (2, AGENTS), replace=False)
    return Grid(*jnp.stack(jnp.divmod(cells, SIDE), axis=-1), jnp.int32(0))


def observe(grid):
    """Returns `[AGENTS, features]`. An agent sees who it is and where the landmarks lie."""
    offsets = (grid.landmarks[None] - grid.agents[:, None]).reshape(AGENTS, -1)
    return jnp.hstack([jnp.eye(AGENTS), jnp.sign(offsets), offsets / SIDE])


def move(grid, action):
    """Returns the grid after actions `[AGENTS]`, and the team's reward."""
    agents = jnp.clip(grid.agents + jnp.asarray(MOVES)[action], 0, SIDE - 1)
    covered = (agents[:, None] == grid.landmarks[None]).all(-1).any(0)
    return Grid(agents, grid.landmarks, grid.time + 1), covered.mean()


@jax.jit
def start(key):
    key, grid_key, network_key = jax.random.split(key, 3)
    grids = jax.vmap(reset)(jax.random.split(grid_key, ENVS))
    obs, rngs = jax.vmap(observe)(grids)[0], nnx.Rngs(network_key)
    network = nnx.Sequential(  # All agents share it.
        nnx.Linear(obs.shape[-1], 64, rngs=rngs),
        nnx.relu,
        nnx.Linear(64, 64, rngs=rngs),
        nnx.relu,
        nnx.Linear(64, len(MOVES), rngs=rngs),
    )
    example = jreplay.Step(
        obs=obs,
        action=jnp.zeros(AGENTS, int),
        reward=0.0,
        next_obs=obs,
        terminated=False,
        truncated=False,
    )
    view = jreplay.Transitions(n=2, gamma=0.8)
    buffer = jreplay.init(example, 50_000, streams=ENVS, view=view, sampler=jreplay.Prioritized())
    return dqn.init(network, OPTIMIZER, loss="squared", tau=0.02, mixer="sum"), buffer, grids, key


@functools.partial(jax.jit, donate_argnums=0)
def train(carry, epsilons):
    """Takes one vector step and one update for each epsilon."""

    def step(carry, epsilon):
        learner, buffer, grids, key = carry
        key, action_key, reset_key, sample_key = jax.random.split(key, 4)
        obs = jax.vmap(observe)(grids)
        action = dqn.epsilon_greedy(action_key, dqn.q_values(learner, obs), epsilon)
        grids, reward = jax.vmap(move)(grids, action)
        experience = jreplay.Step(
            obs=obs,  # [ENVS, AGENTS, features]
            action=action,  # [ENVS, AGENTS]
            reward=reward,  # [ENVS]
            next_obs=jax.vmap(observe)(grids),
            terminated=jnp.zeros(ENVS, bool),
            truncated=grids.time == HORIZON,
        )
        buffer = jreplay.add(buffer, experience)
        fresh = jax.vmap(reset)(jax.random.split(reset_key, ENVS))
        grids = jax.vmap(optax.tree.where)(experience.truncated, fresh, grids)
        learner, buffer, _ = dqn.update(learner, buffer, sample_key, 64)
        return (learner, buffer, grids, key), None

    return jax.lax.scan(step, carry, epsilons)[0]


@jax.jit
def evaluate(learner, key, epsilon):
    """Returns the mean return of 1,000 episodes. An epsilon of 1 is the random policy."""

    def episode(key):
        def step(grid, key):
            q = dqn.q_values(learner, observe(grid)[None])[0]
            return move(grid, dqn.epsilon_greedy(key, q, epsilon))

        keys = jax.random.split(key, HORIZON + 1)
        return jax.lax.scan(step, reset(keys[0]), keys[1:])[1].sum()

    return jax.vmap(episode)(jax.random.split(key, 1000)).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=480_000, help="steps of the whole team")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/vdn"))
    args = parser.parse_args(argv)
    rounds = 20  # Each ends with an evaluation.
    turns = args.steps // (rounds * ENVS)
    if turns < 1:
        parser.error(f"--steps must be at least {rounds * ENVS}")
    args.out.mkdir(parents=True, exist_ok=True)

    epsilons = np.linspace(1, -1, rounds * turns).clip(0.05).reshape(rounds, turns)
    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    carry, curve = start(train_key), []
    for chunk in tqdm(epsilons, unit="step", unit_scale=turns * ENVS):
        carry = train(carry, chunk)
        curve.append(float(evaluate(carry[0], test_key, 0.0)))
    returns = {"vdn": curve[-1], "random": float(evaluate(carry[0], test_key, 1.0))}
    print(f"Team return: {returns['vdn']:.2f} with VDN, {returns['random']:.2f} at random")

    steps = turns * ENVS * np.arange(1, rounds + 1)
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, curve, label="VDN, greedy")
    axes.axhline(returns["random"], color="C1", label="random policy")
    axes.set(xlabel="environment steps", ylabel="team return", ylim=(0, HORIZON))
    axes.set_title("Three agents cover three landmarks")
    axes.legend(loc="center right")
    figure.savefig(args.out / "curve.png")
    result = {"return": returns, "steps": int(steps[-1]), "seed": args.seed}
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
