"""A recurrent DQN on prioritized sequences, after R2D2, against the same agent without memory.

The game is catch in the dark: a falling ball shows in the top row only. A catch scores 1 and drops
the next ball. A miss ends the episode, and so does the tenth catch.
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

COLUMNS, ROWS, BALLS = 7, 7, 10
ENVS = 16  # They step together, and each vector step is followed by one update.
HIDDEN = 64
BURN_IN, LENGTH = 4, 12
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))


class Game(NamedTuple):
    paddle: jax.Array
    ball: jax.Array
    time: jax.Array


def reset(key, envs):
    return Game(*jax.random.randint(key, (2, envs), 0, COLUMNS), jnp.zeros(envs, int))


def observe(game):
    row = game.time % ROWS
    ball = jax.nn.one_hot(game.ball, COLUMNS) * (row == 0)[:, None]
    return jnp.hstack([jax.nn.one_hot(game.paddle, COLUMNS), ball, jax.nn.one_hot(row, ROWS)])


def move(key, game, action):
    """Returns the game after left (0), stay (1) or right (2), the reward, and the two flags."""
    paddle, time = jnp.clip(game.paddle + action - 1, 0, COLUMNS - 1), game.time + 1
    lands = time % ROWS == 0
    caught = lands & (paddle == game.ball)
    ball = jnp.where(lands, jax.random.randint(key, lands.shape, 0, COLUMNS), game.ball)
    return Game(paddle, ball, time), caught.astype(float), lands & ~caught, time == ROWS * BALLS


class Network(nnx.Module):
    def __init__(self, remembers, rngs):
        self.remembers = nnx.Variable(jnp.float32(remembers))
        self.cell = nnx.GRUCell(2 * COLUMNS + ROWS, HIDDEN, rngs=rngs)
        self.hidden = nnx.Linear(HIDDEN, HIDDEN, rngs=rngs)
        self.head = nnx.Linear(HIDDEN, 3, rngs=rngs)

    def __call__(self, state, obs):
        """Returns the new state and the action values."""
        state, output = self.cell(state * self.remembers[...], obs)
        return state, self.head(nnx.relu(self.hidden(output)))


@jax.jit
def start(key, remembers):
    key, game_key, network_key = jax.random.split(key, 3)
    network, game = Network(remembers, nnx.Rngs(network_key)), reset(game_key, ENVS)
    obs, state = observe(game)[0], jnp.zeros((ENVS, HIDDEN))
    options = {"loss": "squared", "tau": 0.05, "n": 3, "gamma": 0.9, "rescale": True}
    learner = dqn.init(network, OPTIMIZER, carry=state[0], **options)
    example = jreplay.Step(
        obs=obs,
        action=0,
        reward=0.0,
        next_obs=obs,
        terminated=False,
        truncated=False,
        extras={"carry": state[0]},
    )
    view = jreplay.Sequences(LENGTH, burn_in=BURN_IN, stride=LENGTH // 2, time_major=True)
    sampler = jreplay.Prioritized(alpha=0.9, beta=0.6)
    buffer = jreplay.init(example, 50_000, streams=ENVS, view=view, sampler=sampler)
    return learner, buffer, game, state, key


@functools.partial(jax.jit, donate_argnums=0)
def train(carry, epsilons):
    """Takes one vector step and one update for each epsilon."""

    def step(carry, epsilon):
        learner, buffer, game, state, key = carry
        key, action_key, move_key, reset_key, sample_key = jax.random.split(key, 5)
        obs = observe(game)
        new_state, q = dqn.q_values(learner, obs, carry=state)
        action = dqn.epsilon_greedy(action_key, q, epsilon)
        game, reward, terminated, truncated = move(move_key, game, action)
        experience = jreplay.Step(
            obs=obs,
            action=action,
            reward=reward,
            next_obs=observe(game),
            terminated=terminated,
            truncated=truncated,
            extras={"carry": state},  # The state before `obs`, from which a window can start.
        )
        buffer = jreplay.add(buffer, experience)
        choose = functools.partial(jnp.where, terminated | truncated)
        game = jax.tree.map(choose, reset(reset_key, ENVS), game)
        state = jnp.where((game.time == 0)[:, None], 0, new_state)
        learner, buffer, _ = dqn.update(learner, buffer, sample_key, 32)
        return (learner, buffer, game, state, key), None

    return jax.lax.scan(step, carry, epsilons)[0]


@jax.jit
def evaluate(learner, key):
    """Returns the mean number of catches in 256 greedy episodes."""

    def step(carry, key):
        game, state, alive = carry
        state, q = dqn.q_values(learner, observe(game), carry=state)
        game, reward, terminated, _ = move(key, game, q.argmax(-1))
        return (game, state, alive & ~terminated), reward * alive

    keys = jax.random.split(key, ROWS * BALLS + 1)
    carry = reset(keys[0], 256), jnp.zeros((256, HIDDEN)), jnp.ones(256, bool)
    return jax.lax.scan(step, carry, keys[1:])[1].sum(0).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=64_000, help="environment steps an agent")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/r2d2"))
    args = parser.parse_args(argv)
    rounds = 20  # Each ends with an evaluation.
    turns = args.steps // (rounds * ENVS)
    if turns < 1:
        parser.error(f"--steps must be at least {rounds * ENVS}")
    args.out.mkdir(parents=True, exist_ok=True)

    epsilons = np.linspace(1, -1, rounds * turns).clip(0.05).reshape(rounds, turns)
    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    steps = turns * ENVS * np.arange(1, rounds + 1)
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes, catches = figure.subplots(), {}
    for name, remembers in {"with memory": True, "without memory": False}.items():
        carry, curve = start(train_key, remembers), []
        for chunk in tqdm(epsilons, name, unit="step", unit_scale=turns * ENVS):
            carry = train(carry, chunk)
            curve.append(float(evaluate(carry[0], test_key)))
        axes.plot(steps, curve, label=name)
        catches[name] = curve[-1]
        print(f"Catches {name}: {curve[-1]:.2f} of {BALLS}")
    axes.set(xlabel="environment steps", ylabel="catches in a greedy episode")
    axes.set_title("Catch in the dark")
    axes.legend()
    figure.savefig(args.out / "curve.png")
    result = {"catches": catches, "steps": int(steps[-1]), "seed": args.seed}
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
