"""Cooperating DQN agents on JaxMARL's simple_spread, with one network for all or one for each."""

import argparse
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm

import jreplay
from jreplay import dqn

ENVS = 32  # They step together, and each vector step is followed by one update of each network.
EPISODES = 512  # Of each evaluation.
CAPACITY = 50_000  # For each agent.
MODES = "shared", "independent"

env = jaxmarl.make("MPE_simple_spread_v3")
AGENTS = env.num_agents
ACTIONS = env.action_space(env.agents[0]).n
FEATURES = env.observation_space(env.agents[0]).shape[0]


def stack(by_agent):
    return jnp.stack([by_agent[name] for name in env.agents])


def reset(key):
    obs, state = env.reset(key)
    return stack(obs), state


def advance(key, obs, state, action):
    """Returns a `Step` with leaves `[AGENTS, ...]`, and the observation and state to go on from."""
    step_key, reset_key = jax.random.split(key)
    # env.step would reset by itself, and lose the final observation.
    actions = dict(zip(env.agents, action, strict=True))
    next_obs, state, reward, done, _ = env.step_env(step_key, state, actions)
    step = jreplay.Step(
        obs=obs,
        action=action,
        reward=stack(reward),
        next_obs=stack(next_obs),
        terminated=jnp.zeros(AGENTS, bool),
        # Only the time limit ends this task. In others, an agent's own flag can mean that it died.
        truncated=jnp.full(AGENTS, done["__all__"]),
    )
    choose = functools.partial(jnp.where, done["__all__"])
    return step, jax.tree.map(choose, reset(reset_key), (step.next_obs, state))


def make_team(mode, turns):
    """Returns `init`, `q_values` and `learn`. Their arrays lead with `[environments, AGENTS]`."""
    optimizer = optax.adam(optax.linear_schedule(5e-3, 0.0, turns))

    def init(key, streams):
        rngs = nnx.Rngs(key)
        layers = [nnx.Linear(FEATURES, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 64, rngs=rngs)]
        network = nnx.Sequential(*layers, nnx.relu, nnx.Linear(64, ACTIONS, rngs=rngs))
        obs = jnp.zeros(FEATURES)
        example = jreplay.Step(
            obs=obs, action=0, reward=0.0, next_obs=obs, terminated=False, truncated=False
        )
        capacity = CAPACITY * np.prod(streams) // ENVS
        view = jreplay.Transitions(gamma=0.85)
        buffer = jreplay.init(example, capacity, streams=streams, view=view)
        return dqn.init(network, optimizer, loss="squared", tau=0.03), buffer

    def learn(learner, buffer, step, key):
        return dqn.update(learner, jreplay.add(buffer, step), key, 128, min_size=1024)[:2]

    if mode == "shared":  # One buffer, in which each agent of each environment is a stream.
        return lambda key: init(key, (ENVS, AGENTS)), jax.vmap(dqn.q_values, (None, 1), 1), learn

    # The same functions, mapped over a stack of learners and a stack of buffers.
    def init_each(key):
        return jax.vmap(lambda key: init(key, ENVS))(jax.random.split(key, AGENTS))

    def learn_each(learners, buffers, step, key):
        return jax.vmap(learn, (0, 0, 1, 0))(learners, buffers, step, jax.random.split(key, AGENTS))

    return init_each, jax.vmap(dqn.q_values, (0, 1), 1), learn_each


def make_run(mode, turns):
    """Returns `start`, `train` and `evaluate`, all compiled."""
    init, q_values, learn = make_team(mode, turns)
    schedule = optax.linear_schedule(1.0, 0.05, max(turns // 4, 1))

    def act(learner, obs, state, key, epsilon):
        action_key, env_key = jax.random.split(key)
        action = dqn.epsilon_greedy(action_key, q_values(learner, obs), epsilon)
        return jax.vmap(advance)(jax.random.split(env_key, len(obs)), obs, state, action)

    @jax.jit
    def start(key):
        key, init_key, reset_key = jax.random.split(key, 3)
        return *init(init_key), jax.vmap(reset)(jax.random.split(reset_key, ENVS)), key

    @functools.partial(jax.jit, donate_argnums=0)  # Donation lets the buffers change in place.
    def train(carry, turns):
        def step(carry, turn):
            learner, buffer, world, key = carry
            key, act_key, learn_key = jax.random.split(key, 3)
            experience, world = act(learner, *world, act_key, schedule(turn))
            return (*learn(learner, buffer, experience, learn_key), world, key), None

        return jax.lax.scan(step, carry, turns)[0]

    @jax.jit
    def evaluate(learner, key, epsilon):
        """`[EPISODES]`: returns, averaged over the agents."""

        def step(carry, key):
            world, alive = carry
            step, world = act(learner, *world, key, epsilon)
            return (world, alive & ~step.truncated), alive * step.reward

        reset_key, key = jax.random.split(key)
        world = jax.vmap(reset)(jax.random.split(reset_key, EPISODES))
        keys = jax.random.split(key, env.max_steps + 1)  # JaxMARL's limit allows one step more.
        _, rewards = jax.lax.scan(step, (world, jnp.ones((EPISODES, AGENTS), bool)), keys)
        return rewards.sum(axis=0).mean(axis=1)

    return start, train, evaluate


def summary(returns):
    return {"mean": returns.mean().item(), "standard_error": returns.std().item() / EPISODES**0.5}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", default="both", choices=(*MODES, "both"))
    parser.add_argument("--steps", type=int, default=384_000, help="environment steps a mode")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/multi_agent"))
    args = parser.parse_args()
    if args.steps < ENVS:
        parser.error(f"--steps must be at least {ENVS}")
    args.out.mkdir(parents=True, exist_ok=True)

    # The scan returns to Python now and then, to evaluate and to move the progress bar.
    turns = args.steps // ENVS
    length = max(turns // 20, 1)
    chunks = np.arange(turns // length * length).reshape(-1, length)
    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes, returns = figure.subplots(), {}
    for mode in MODES if args.mode == "both" else [args.mode]:
        start, train, evaluate = make_run(mode, chunks.size)
        carry, curve = start(train_key), []
        for chunk in tqdm(chunks, desc=mode, unit_scale=length * ENVS, unit="step"):
            carry = train(carry, chunk)
            returns[mode] = summary(evaluate(carry[0], test_key, 0.0))
            curve.append(returns[mode]["mean"])
        axes.plot((chunks[:, -1] + 1) * ENVS, curve, label=mode)
    returns["random"] = summary(evaluate(carry[0], test_key, 1.0))

    axes.axhline(returns["random"]["mean"], color="gray", linestyle="--", label="random")
    axes.set(xlabel="environment steps", ylabel="greedy return", title="MPE simple_spread")
    axes.legend()
    figure.savefig(args.out / "curve.png")
    result = {"returns": returns, "seed": args.seed, "steps": chunks.size * ENVS}
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    for name, value in returns.items():
        print(f"{name}: return {value['mean']:.1f} +- {value['standard_error']:.1f}")
    print(f"Wrote curve.png and result.json to {args.out}")


if __name__ == "__main__":
    main()
