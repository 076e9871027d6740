"""A prioritized double DQN on gymnax. Environment, buffer and learner run in one `lax.scan`."""

import argparse
import dataclasses
import functools
import json
import time
from pathlib import Path

import gymnax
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
SAMPLERS = {
    "uniform": jreplay.Uniform(),
    "prioritized": jreplay.Prioritized(),
    "ranked": jreplay.Ranked(),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: int = 64_000
    n: int = 10
    gamma: float = 0.997
    learning_rate: float = 2e-2
    tau: float = 0.05
    exploration: float = 0.6  # The share of the run over which epsilon falls.
    warm_up: int = 1024


MINATAR = Settings(1_000_000, 3, 0.99, learning_rate=1e-3, tau=0.01, exploration=0.2, warm_up=5000)
SETTINGS = {
    "CartPole-v1": Settings(),
    "Acrobot-v1": Settings(200_000, 5, 0.99, learning_rate=3e-3, exploration=0.3),
    **{f"{game}-MinAtar": MINATAR for game in ("Asterix", "Breakout", "Freeway", "SpaceInvaders")},
    "Seaquest-MinAtar": MINATAR,
}


def make_network(shape, actions, rngs):
    if len(shape) == 1:
        layers = [nnx.Linear(shape[0], 64, rngs=rngs), nnx.relu, nnx.Linear(64, 64, rngs=rngs)]
        return nnx.Sequential(*layers, nnx.relu, nnx.Linear(64, actions, rngs=rngs))
    return nnx.Sequential(
        nnx.Conv(shape[-1], 16, (3, 3), padding="VALID", rngs=rngs),
        lambda x: nnx.relu(x).reshape(len(x), -1),
        nnx.Linear((shape[0] - 2) * (shape[1] - 2) * 16, 128, rngs=rngs),
        nnx.relu,
        nnx.Linear(128, actions, rngs=rngs),
    )


def make_agent(name, sampler, settings):
    """Returns `start`, `step` and `evaluate` for one seed, all pure."""
    env, env_params = gymnax.make(name)
    turns = max(settings.steps // ENVS, 1)
    epsilon = optax.linear_schedule(1.0, 0.02, max(int(settings.exploration * turns), 1))
    beta = optax.linear_schedule(0.4, 1.0, turns)
    optimizer = optax.chain(
        optax.clip_by_global_norm(10.0),
        optax.adam(optax.linear_schedule(settings.learning_rate, 0.0, turns)),
    )

    def reset(key):
        return jax.vmap(env.reset, (0, None))(jax.random.split(key, ENVS), env_params)

    def act(key, state, action):
        return jax.vmap(env.step, (0, 0, 0, None))(
            jax.random.split(key, ENVS), state, action, env_params
        )

    def start(key):
        key, reset_key, network_key = jax.random.split(key, 3)
        obs, state = reset(reset_key)
        network = make_network(obs.shape[1:], env.num_actions, nnx.Rngs(network_key))
        learner = dqn.init(network, optimizer, loss="squared", tau=settings.tau)
        example = jreplay.Step(
            obs=obs[0], action=0, reward=0.0, next_obs=obs[0], terminated=False, truncated=False
        )
        view = jreplay.Transitions(n=settings.n, gamma=settings.gamma)
        buffer = jreplay.init(example, 100_000, streams=ENVS, view=view, sampler=sampler)
        return learner, buffer, obs, state, jnp.zeros(ENVS), key

    def step(carry, turn):
        learner, buffer, obs, state, score, key = carry
        key, action_key, env_key, sample_key = jax.random.split(key, 4)
        action = dqn.epsilon_greedy(action_key, dqn.q_values(learner, obs), epsilon(turn))
        new_obs, state, reward, terminated, truncated, info = act(env_key, state, action)
        experience = jreplay.Step(
            obs=obs,
            action=action,
            reward=reward,
            next_obs=info["final_observation"],  # After an episode's end, new_obs is a reset.
            terminated=terminated,
            truncated=truncated,
        )
        buffer = jreplay.add(buffer, experience)
        learner, buffer, _ = dqn.update(
            learner, buffer, sample_key, 64, beta=beta(turn), min_size=settings.warm_up
        )
        score, done = score + reward, terminated | truncated
        carry = learner, buffer, new_obs, state, jnp.where(done, 0, score), key
        return carry, (jnp.sum(score, where=done), jnp.sum(done))

    def evaluate(learner, key):
        """The mean return of one greedy episode in each environment."""

        def play(carry, key):
            obs, state, alive = carry
            action = dqn.q_values(learner, obs).argmax(axis=-1)
            obs, state, reward, terminated, truncated, _ = act(key, state, action)
            return (obs, state, alive & ~(terminated | truncated)), jnp.where(alive, reward, 0)

        keys = jax.random.split(key, env_params.max_steps_in_episode + 1)
        _, rewards = jax.lax.scan(play, (*reset(keys[0]), jnp.ones(ENVS, bool)), keys[1:])
        return rewards.sum(axis=0).mean()

    return start, step, evaluate


def make_trainer(step):
    """Many steps of all seeds in one call. Donating the carry lets the buffers change in place."""

    @functools.partial(jax.jit, donate_argnums=0)
    def train(carry, turns):
        return jax.vmap(lambda carry: jax.lax.scan(step, carry, turns))(carry)

    return train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="CartPole-v1", choices=SETTINGS)
    parser.add_argument("--sampler", default="prioritized", choices=SAMPLERS)
    parser.add_argument("--steps", type=int, help="environment steps for each seed")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="seeds to train under one vmap")
    parser.add_argument("--out", type=Path, default=Path("runs/dqn"))
    args = parser.parse_args()
    settings = SETTINGS[args.env]
    if args.steps is not None:
        settings = dataclasses.replace(settings, steps=args.steps)
    if settings.steps < ENVS or args.seeds < 1:
        parser.error(f"--steps must be at least {ENVS}, and --seeds at least 1")
    args.out.mkdir(parents=True, exist_ok=True)

    start, step, evaluate = make_agent(args.env, SAMPLERS[args.sampler], settings)
    seeds = range(args.seed, args.seed + args.seeds)
    carry = jax.jit(jax.vmap(start))(jnp.stack([jax.random.key(seed) for seed in seeds]))
    # The scan returns to Python now and then, only to move the progress bar.
    turns = settings.steps // ENVS
    length = max(turns // 50, 1)
    chunks = np.arange(-(-turns // length) * length).reshape(-1, length)
    train = make_trainer(step).lower(carry, chunks[0]).compile()
    curve, began = [], time.perf_counter()
    for chunk in tqdm(chunks, unit_scale=length * ENVS, unit="step"):
        carry, (scores, episodes) = train(carry, chunk)
        episodes = np.sum(np.asarray(episodes), axis=1)
        curve.append(np.asarray(scores).sum(axis=1) / np.where(episodes, episodes, np.nan))
    speed = chunks.size * ENVS * args.seeds / (time.perf_counter() - began)
    greedy = jax.jit(jax.vmap(evaluate))(carry[0], carry[-1]).tolist()

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for returns in np.transpose(curve):
        seen = ~np.isnan(returns)
        axes.plot((chunks[seen, -1] + 1) * ENVS, returns[seen], linewidth=1)
    axes.set(xlabel="environment steps", ylabel="return while exploring")
    axes.set_title(f"{args.env}, {args.sampler} replay, one line a seed")
    figure.savefig(args.out / "curve.png")
    result = {"greedy_return": greedy, "seeds": list(seeds), "steps_per_second": speed}
    result |= {"env": args.env, "sampler": args.sampler, "steps": chunks.size * ENVS}
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    print("Greedy return:", ", ".join(f"{value:.1f}" for value in greedy))
    print(f"{speed:,.0f} steps per second. Wrote curve.png and result.json to {args.out}")


if __name__ == "__main__":
    main()
