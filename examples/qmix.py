"""QMIX and VDN on JaxMARL's SMAX 3m: three marines fight three scripted ones, for one reward."""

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
from jaxmarl.environments.smax import map_name_to_scenario
from matplotlib.figure import Figure
from tqdm import tqdm

import jreplay
from jreplay import dqn

MIXERS = "qmix", "vdn"
ENVS, BATCH = 16, 64  # The environments step together, and one update follows.
EPISODES = 128  # Of each evaluation.
ROUNDS = 10  # Each ends with an evaluation.
REWARD_SCALE = 10.0  # A battle pays at most 2, in steps too small beside a new network's values.

env = jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario("3m"))
AGENTS = env.num_agents


def stack(by_agent):
    return jnp.stack([by_agent[name] for name in env.agents])


def observe(obs, state):
    """One item holds the whole team. Only the mixer reads "world", and only to learn."""
    legal = stack(env.get_avail_actions(state)).astype(bool)
    return {"agents": stack(obs), "legal": legal, "world": obs["world_state"]}, state


def reset(key):
    obs, state = observe(*env.reset(key))
    # Weak types would not survive a step, and training would compile twice.
    return obs, jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)


def advance(key, obs, state, action):
    """Returns the team's `Step`, whether it won, and the observation and state to go on from."""
    step_key, reset_key = jax.random.split(key)
    # env.step would reset by itself, and lose the final observation.
    actions = dict(zip(env.agents, action, strict=True))
    next_obs, state, reward, done, _ = env.step_env(step_key, state, actions)
    next_obs, state = observe(next_obs, state)
    allies, enemies = state.state.unit_alive.reshape(2, AGENTS).any(axis=1)
    step = jreplay.Step(
        obs=obs,
        action=action,
        reward=reward[env.agents[0]],  # Every agent gets the team's.
        next_obs=next_obs,
        terminated=~(allies & enemies),
        truncated=done["__all__"] & allies & enemies,
    )
    choose = functools.partial(jnp.where, done["__all__"])
    return step, allies & ~enemies, jax.tree.map(choose, reset(reset_key), (next_obs, state))


def perceptron(inputs, width, outputs, rngs):
    layers = nnx.Linear(inputs, width, rngs=rngs), nnx.relu, nnx.Linear(width, outputs, rngs=rngs)
    return nnx.Sequential(*layers)


class Agents(nnx.Module):
    """One network for all agents. Each sees only its own observation and its number."""

    def __init__(self, features, actions, rngs):
        self.first = nnx.Linear(features, 64, rngs=rngs)
        self.identity = nnx.Param(jnp.zeros((AGENTS, 64)))
        self.rest = perceptron(64, 64, actions, rngs)

    def __call__(self, obs):
        q = self.rest(nnx.relu(self.first(obs["agents"]) + self.identity[...]))
        return jnp.where(obs["legal"], q, -jnp.inf)


class Mixer(nnx.Module):
    """QMIX (Rashid et al., 2018): two layers whose weights are functions of the world's state.

    No weight is negative, so the team's best joint action is each agent's own best.
    """

    def __init__(self, features, rngs, width=32):
        self.norm = nnx.LayerNorm(features, rngs=rngs)
        self.weights = perceptron(features, 64, (AGENTS + 1) * width, rngs)
        self.biases = perceptron(features, 32, width + 1, rngs)

    def __call__(self, q, obs):
        world = self.norm(obs["world"])
        weights = jnp.abs(self.weights(world)).reshape(len(q), AGENTS + 1, -1)
        biases = self.biases(world)
        hidden = nnx.elu(jnp.einsum("ba,bah->bh", q, weights[:, 1:]) + biases[:, 1:])
        return jnp.mean(hidden * weights[:, 0], axis=1) + biases[:, 0]


def scaled(data):
    return data.replace(reward=REWARD_SCALE * data.reward)


def act(learner, world, key, epsilon):
    action_key, env_key = jax.random.split(key)
    action = dqn.epsilon_greedy(action_key, dqn.q_values(learner, world[0]), epsilon)
    return jax.vmap(advance)(jax.random.split(env_key, len(action)), *world, action)


def make_run(mixer, turns):
    """Returns `start(keys)` and `train(carry, turns)`, both for a stack of seeds."""
    epsilon = optax.linear_schedule(1.0, 0.05, max(turns // 5, 1))
    optimizer = optax.adam(optax.linear_schedule(2e-3, 0.0, turns))

    def start(key):
        key, reset_key, network_key = jax.random.split(key, 3)
        world, rngs = jax.vmap(reset)(jax.random.split(reset_key, ENVS)), nnx.Rngs(network_key)
        obs = jax.tree.map(lambda x: x[0], world[0])
        network = Agents(obs["agents"].shape[1], obs["legal"].shape[1], rngs)
        module = Mixer(len(obs["world"]), rngs) if mixer == "qmix" else "sum"
        action = jnp.zeros(AGENTS, int)
        example = jreplay.Step(
            obs=obs, action=action, reward=0.0, next_obs=obs, terminated=False, truncated=False
        )
        view = jreplay.Transitions(n=3, gamma=0.95)
        buffer = jreplay.init(example, 32_000, streams=ENVS, view=view)
        return dqn.init(network, optimizer, tau=0.02, mixer=module), buffer, world, key

    def step(carry, turn):
        learner, buffer, world, key = carry
        key, act_key, update_key = jax.random.split(key, 3)
        experience, _, world = act(learner, world, act_key, epsilon(turn))
        buffer = jreplay.add(buffer, experience)
        learner, buffer, _ = dqn.update(
            learner, buffer, update_key, BATCH, min_size=1000, transform=scaled
        )
        return (learner, buffer, world, key), None

    @functools.partial(jax.jit, donate_argnums=0)  # Donation lets the buffers change in place.
    def train(carry, turns):
        return jax.vmap(lambda carry: jax.lax.scan(step, carry, turns)[0])(carry)

    return jax.jit(jax.vmap(start)), train


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, None))
def evaluate(learner, key, epsilon):
    """Returns each seed's mean return and share of battles won. An epsilon of 1 is random."""

    def step(carry):
        world, key, playing, total = carry
        key, act_key = jax.random.split(key)
        step, won, world = act(learner, world, act_key, epsilon)
        total += jnp.mean(playing * jnp.stack([step.reward, won]), axis=1)
        return world, key, playing & ~(step.terminated | step.truncated), total

    key, reset_key = jax.random.split(key)
    world = jax.vmap(reset)(jax.random.split(reset_key, EPISODES))
    carry = world, key, jnp.ones(EPISODES, bool), jnp.zeros(2)
    return jax.lax.while_loop(lambda carry: carry[2].any(), step, carry)[3]


def plot(steps, curves, random):
    """Draws the mean of the seeds, in a band from the lowest to the highest."""
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for i, axes in enumerate(figure.subplots(1, 2)):
        for mixer, curve in curves.items():
            values = curve[..., i]
            axes.plot(steps, values.mean(axis=1), label=mixer)
            axes.fill_between(steps, values.min(axis=1), values.max(axis=1), alpha=0.25)
        axes.axhline(random[:, i].mean(), color="gray", linestyle="--", label="random")
        axes.set(xlabel="environment steps", ylabel=("greedy return", "share of battles won")[i])
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        axes.legend()
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixer", nargs="+", default=MIXERS, choices=MIXERS)
    parser.add_argument("--steps", type=int, default=160_000, help="steps of the whole team")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="seeds to train under one vmap")
    parser.add_argument("--out", type=Path, default=Path("runs/qmix"))
    args = parser.parse_args(argv)
    if args.steps < ROUNDS * ENVS or args.seeds < 1:
        parser.error(f"--steps must be at least {ROUNDS * ENVS}, and --seeds at least 1")
    args.out.mkdir(parents=True, exist_ok=True)

    chunks = np.arange(args.steps // (ROUNDS * ENVS) * ROUNDS).reshape(ROUNDS, -1)
    seeds = list(range(args.seed, args.seed + args.seeds))
    train_keys, test_keys = jnp.stack([jax.random.split(jax.random.key(s)) for s in seeds], axis=1)
    curves = {}
    for mixer in args.mixer:
        start, train = make_run(mixer, chunks.size)
        carry, curve = start(train_keys), []
        for chunk in tqdm(chunks, mixer, unit="step", unit_scale=chunks.shape[1] * ENVS):
            carry = train(carry, chunk)
            curve.append(np.asarray(evaluate(carry[0], test_keys, 0.0)))
        curves[mixer] = np.array(curve)  # [rounds, seeds, 2]
    random = np.asarray(evaluate(carry[0], test_keys, 1.0))

    result = {"seeds": seeds, "steps": chunks.size * ENVS, "return": {}, "won": {}}
    finals = {mixer: curve[-1] for mixer, curve in curves.items()} | {"random": random}
    for name, final in finals.items():
        result["return"][name], result["won"][name] = final.T.tolist()
        print(f"{name}: " + ", ".join(f"return {r:.2f} and {won:.0%} won" for r, won in final))
    plot((chunks[:, -1] + 1) * ENVS, curves, random).savefig(args.out / "curve.png")
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    print(f"Wrote curve.png and result.json to {args.out}")


if __name__ == "__main__":
    main()
