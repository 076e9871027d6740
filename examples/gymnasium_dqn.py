"""A prioritized double DQN on Gymnasium's CartPole, from a Python loop with `Memory`."""

import argparse
import json
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from gymnasium.vector import AutoresetMode
from matplotlib.figure import Figure
from tqdm import tqdm

import jreplay
from jreplay import dqn

ENVS = 16  # They step together, and each vector step is followed by one update.
WARM_UP = 1024
MODES = {"next-step": AutoresetMode.NEXT_STEP, "same-step": AutoresetMode.SAME_STEP}


def make_envs(count, mode):
    options = {"autoreset_mode": mode}
    return gym.make_vec("CartPole-v1", count, vectorization_mode="sync", vector_kwargs=options)


def make_agent(turns, seed):
    """Returns the first state, `act` and `learn`."""
    rngs = nnx.Rngs(seed)
    layers = [nnx.Linear(4, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 64, rngs=rngs), nnx.relu]
    graph, params = nnx.split(nnx.Sequential(*layers, nnx.Linear(64, 2, rngs=rngs)))
    params, key = nnx.to_pure_dict(params), rngs.explore()
    optimizer = optax.chain(
        optax.clip_by_global_norm(10.0), optax.adam(optax.linear_schedule(1e-2, 0.0, turns))
    )

    def values(params, obs):
        return nnx.merge(graph, params)(obs)

    @jax.jit
    def act(state, obs, turn, epsilon):
        return dqn.epsilon_greedy(jax.random.fold_in(key, turn), values(state[0], obs), epsilon)

    def learn(state, batch, key):
        (params, target, opt_state), data = state, batch.data
        next_q, next_q_online = values(target, data.next_obs), values(params, data.next_obs)

        def loss(params):
            q = values(params, data.obs)
            errors = dqn.q_targets(q, data, next_q, next_q_online=next_q_online) - q
            losses = optax.l2_loss(errors).sum(axis=1)  # Errors are 0 but for the action taken.
            return jnp.mean(batch.weight * losses), errors.sum(axis=1)

        grads, errors = jax.grad(loss, has_aux=True)(params)
        changes, opt_state = optimizer.update(grads, opt_state)
        params = optax.apply_updates(params, changes)
        return (params, optax.incremental_update(params, target, 0.05), opt_state), errors, None

    return (params, params, optimizer.init(params)), act, learn


def train(envs, turns, seed):
    """Returns the greedy policy, the memory, and the end time and return of each episode."""
    view = jreplay.Transitions(n=10, gamma=0.997)
    memory = jreplay.Memory(100_000, view=view, sampler=jreplay.Prioritized(), seed=seed)
    envs = memory.record(envs)
    state, act, learn = make_agent(turns, seed)
    obs, _ = envs.reset(seed=seed * envs.num_envs)
    episodes, score = [], np.zeros(envs.num_envs)
    for turn in tqdm(range(turns), unit_scale=envs.num_envs, unit="step"):
        action = act(state, obs, turn, np.interp(turn / turns, [0, 0.6], [1, 0.02]))
        obs, reward, terminated, truncated, _ = envs.step(action)
        if len(memory) >= WARM_UP:
            state, _ = memory.learn(learn, state, 64, beta=0.4 + 0.6 * turn / turns)
        score += reward
        done = terminated | truncated
        episodes += [((turn + 1) * envs.num_envs, value) for value in score[done]]
        score[done] = 0
    return lambda obs: act(state, obs, 0, 0.0), memory, episodes


def evaluate(envs, policy, seed):
    """The mean return of the first episode in each environment."""
    obs, _ = envs.reset(seed=seed)
    score, alive = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    while alive.any():
        obs, reward, terminated, truncated, _ = envs.step(np.asarray(policy(obs)))
        score += alive * reward
        alive &= ~(terminated | truncated)
    return score.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--autoreset", default="next-step", choices=MODES)
    parser.add_argument("--steps", type=int, default=96_000, help="environment steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/gymnasium_dqn"))
    args = parser.parse_args()
    if args.steps < ENVS or not 0 <= args.seed < 2**32:
        parser.error(f"--steps must be at least {ENVS}, and --seed 0 to 2**32 - 1")
    args.out.mkdir(parents=True, exist_ok=True)

    mode, turns = MODES[args.autoreset], args.steps // ENVS
    with closing(make_envs(ENVS, mode)) as envs:
        policy, memory, episodes = train(envs, turns, args.seed)
    with closing(make_envs(100, mode)) as envs:
        greedy = evaluate(envs, policy, (args.seed + 1) * ENVS)  # Seeds not trained on.

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.reshape(episodes, (-1, 2)).T, ".", markersize=3)
    axes.set(xlabel="environment steps", ylabel="return while exploring")
    axes.set_title(f"CartPole-v1, {args.autoreset} reset, one dot an episode")
    figure.savefig(args.out / "curve.png")
    result = {"greedy_return": greedy, "autoreset": args.autoreset, "seed": args.seed}
    result |= {"steps": turns * ENVS, "episodes": len(episodes), "memory_size": len(memory)}
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    print(f"Greedy return over 100 episodes: {greedy:.1f}. From 475 on, CartPole counts as solved.")
    print(f"Wrote curve.png and result.json to {args.out}")


if __name__ == "__main__":
    main()
