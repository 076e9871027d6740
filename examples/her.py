"""Hindsight experience replay (HER) on bit flipping, against plain DQN.

An action flips one of n bits, and the agent has n steps to match a random goal. Every step that
misses the goal pays -1, so plain DQN sees almost nothing else. HER pretends that the goal was a
state that the episode did reach.
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm

import jreplay
from jreplay import dqn

ENVS = 16  # They step together, and each vector step is followed by one update.
BATCH, GAMMA = 128, 0.9
RELABELLED = 0.8  # The share of each batch.
OPTIMIZER = optax.adam(2e-3)


def reset(key, envs, bits):
    """Returns observations, which are also the whole state. No goal equals its start."""
    state, differs = jax.random.bernoulli(key, shape=(2, envs, bits))
    differs |= ~differs.any(-1, keepdims=True)
    return {"state": state, "goal": state ^ differs}


def flip(obs, action):
    return obs | {
        "state": obs["state"] ^ jax.nn.one_hot(action, obs["state"].shape[-1], dtype=bool)
    }


def is_solved(obs):
    return jnp.all(obs["state"] == obs["goal"], axis=-1)


def relabel(data):
    """Gives most rows the goal that `future_obs` reached, with the reward and discount to match."""
    rows = len(data.action)
    chosen = jnp.arange(rows) < RELABELLED * rows  # Any slice of a batch is a fair sample.
    goal = {"goal": jnp.where(chosen[:, None], data.future_obs["state"], data.obs["goal"])}
    solved = is_solved(data.next_obs | goal)
    return data.replace(
        obs=data.obs | goal,
        next_obs=data.next_obs | goal,
        reward=solved - 1.0,
        discount=jnp.where(solved, 0, GAMMA),
    )


class Network(nnx.Module):
    def __init__(self, bits, rngs):
        self.hidden = nnx.Linear(2 * bits, 256, rngs=rngs)
        self.head = nnx.Linear(256, bits, rngs=rngs)

    def __call__(self, obs):
        signs = 2.0 * jnp.hstack([obs["state"], obs["goal"]]) - 1
        return self.head(nnx.relu(self.hidden(signs)))


@functools.partial(jax.jit, static_argnames=("bits", "hindsight"))
def start(key, bits, hindsight):
    key, obs_key, network_key = jax.random.split(key, 3)
    learner = dqn.init(Network(bits, nnx.Rngs(network_key)), OPTIMIZER, tau=0.02)
    obs = reset(obs_key, ENVS, bits)
    one = jax.tree.map(lambda x: x[0], obs)
    example = jreplay.Step(
        obs=one, action=0, reward=0.0, next_obs=one, terminated=False, truncated=False
    )
    view = jreplay.Hindsight(bits, gamma=GAMMA) if hindsight else jreplay.Transitions(gamma=GAMMA)
    buffer = jreplay.init(example, 100_000, streams=ENVS, view=view)
    return learner, buffer, obs, jnp.zeros(ENVS, int), key


@functools.partial(jax.jit, donate_argnums=0, static_argnames="hindsight")
def train(carry, epsilons, hindsight):
    """Takes one vector step and one update for each epsilon."""

    def step(carry, epsilon):
        learner, buffer, obs, time, key = carry
        key, action_key, reset_key, sample_key = jax.random.split(key, 4)
        bits = obs["state"].shape[-1]
        action = dqn.epsilon_greedy(action_key, dqn.q_values(learner, obs), epsilon)
        next_obs, time = flip(obs, action), time + 1
        solved = is_solved(next_obs)
        experience = jreplay.Step(
            obs=obs,
            action=action,
            reward=solved - 1.0,
            next_obs=next_obs,
            terminated=solved,
            truncated=time == bits,
        )
        buffer = jreplay.add(buffer, experience)
        learner, buffer, _ = dqn.update(
            learner, buffer, sample_key, BATCH, transform=relabel if hindsight else None
        )
        done = solved | experience.truncated
        fresh = reset(reset_key, ENVS, bits)
        obs = jax.tree.map(lambda new, old: jnp.where(done[:, None], new, old), fresh, next_obs)
        return (learner, buffer, obs, jnp.where(done, 0, time), key), None

    return jax.lax.scan(step, carry, epsilons)[0]


@functools.partial(jax.jit, static_argnames="bits")
def evaluate(learner, key, bits):
    """Returns the share of 1,000 greedy episodes that reach their goal."""

    def step(obs, _):
        obs = flip(obs, dqn.q_values(learner, obs).argmax(-1))
        return obs, is_solved(obs)

    return jax.lax.scan(step, reset(key, 1000, bits), length=bits)[1].any(0).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--steps", type=int, default=160_000, help="environment steps an agent")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/her"))
    args = parser.parse_args(argv)
    rounds = 20  # Each ends with an evaluation.
    turns = args.steps // (rounds * ENVS)
    if turns < 1 or args.bits < 1:
        parser.error(f"--steps must be at least {rounds * ENVS}, and --bits at least 1")
    args.out.mkdir(parents=True, exist_ok=True)

    epsilons = np.linspace(1, -3, rounds * turns).clip(0.1).reshape(rounds, turns)
    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    steps = turns * ENVS * np.arange(1, rounds + 1)
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes, solved = figure.subplots(), {}
    for name, hindsight in {"with hindsight": True, "plain DQN": False}.items():
        carry, curve = start(train_key, args.bits, hindsight), []
        for chunk in tqdm(epsilons, name, unit="step", unit_scale=turns * ENVS):
            carry = train(carry, chunk, hindsight)
            curve.append(float(evaluate(carry[0], test_key, args.bits)))
        axes.plot(steps, curve, label=name)
        solved[name] = curve[-1]
        print(f"Goals reached, {name}: {curve[-1]:.1%}")
    axes.set(xlabel="environment steps", ylabel="share of goals reached")
    axes.set_title(f"Flipping {args.bits} bits")
    axes.legend()
    figure.savefig(args.out / "curve.png")
    result = {"solved": solved, "bits": args.bits, "steps": int(steps[-1]), "seed": args.seed}
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
