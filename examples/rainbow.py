"""DQN and Rainbow on MinAtar. Environments, buffers and learners of all seeds run in one scan."""

import argparse
import functools
import json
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

GAMES = "Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"
AGENTS = "dqn", "rainbow"
ENVS, BATCH = 32, 128  # The environments step together, and one update follows.
CAPACITY, WARM_UP, TARGET_PERIOD = 100_000, 5000, 1000  # In environment steps.
EXPLORATION = 100_000  # The steps over which DQN's epsilon falls.
STICKINESS = 0.1
HEAD = dqn.Categorical(51, 0, 25)  # A discounted return rarely passes 20 in these games.
OPTIMIZER = optax.adam(1e-3, eps=3.125e-4)


class MinAtar:
    """gymnax's game under the original's rules: six actions, sticky, and no limit on steps."""

    def __init__(self, game):
        self.env, self.params = gymnax.make(f"{game}-MinAtar", use_minimal_action_set=False)
        if game != "Freeway":  # Its 2,500 steps are a rule of the game.
            self.params = self.params.replace(max_steps_in_episode=2**31 - 1)

    def reset(self, key):
        obs, state = self.env.reset(key, self.params)
        # Weak types would not survive a step, and training would compile twice.
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
        return obs.astype(bool), state, jnp.int32(0)

    def step(self, key, world, action):
        """Returns the `Step`, and the observation, state and last action to go on from."""
        obs, state, last = world
        sticky_key, key = jax.random.split(key)
        taken = jnp.where(jax.random.bernoulli(sticky_key, STICKINESS), last, action)
        new_obs, state, reward, terminated, truncated, info = self.env.step(
            key, state, taken, self.params
        )
        step = jreplay.Step(
            obs=obs,
            action=action,  # The agent does not know when its action was replaced.
            reward=reward,
            next_obs=info["final_observation"].astype(bool),
            terminated=terminated,
            truncated=truncated,
        )
        return step, (new_obs.astype(bool), state, taken)


class Torso(nnx.Module):
    """16 filters of 3x3. On a CPU, one matrix product trains faster than `nnx.Conv`."""

    def __init__(self, channels, rngs):
        self.filters = nnx.Linear(9 * channels, 16, rngs=rngs)

    def __call__(self, obs):
        patches = [obs[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)]
        patches = jnp.concatenate(patches, axis=-1).reshape(len(obs) * 64, -1)
        return nnx.relu(self.filters(patches.astype(jnp.float32))).reshape(len(obs), 1024)


class NoisyLinear(nnx.Module):
    """A layer with factorized Gaussian noise (Fortunato et al., 2018), shared by a batch's rows."""

    def __init__(self, inputs, outputs, rngs):
        bound = inputs**-0.5
        uniform = functools.partial(jax.random.uniform, minval=-bound, maxval=bound)
        self.kernel = nnx.Param(uniform(rngs.params(), (inputs, outputs)))
        self.bias = nnx.Param(uniform(rngs.params(), (outputs,)))
        self.kernel_scale = nnx.Param(jnp.full((inputs, outputs), 0.5 * bound))
        self.bias_scale = nnx.Param(jnp.full(outputs, 0.5 * bound))
        self.rngs = nnx.Rngs(noise=rngs.noise())
        self.deterministic = False  # The learner sets it where it has no key.

    def __call__(self, x):
        kernel, bias = self.kernel[...], self.bias[...]
        if not self.deterministic:
            noise = jax.random.normal(self.rngs.noise(), (sum(kernel.shape),))
            rows, columns = jnp.split(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)), [len(kernel)])
            kernel += self.kernel_scale[...] * jnp.outer(rows, columns)
            bias += self.bias_scale[...] * columns
        return x @ kernel + bias


class RainbowNetwork(nnx.Module):
    """Noisy and dueling. It gives logits `[B, actions, atoms]`."""

    def __init__(self, channels, actions, rngs):
        self.torso = Torso(channels, rngs)
        self.hidden = NoisyLinear(1024, 128, rngs)
        self.last = NoisyLinear(128, (1 + actions) * HEAD.atoms, rngs)

    def __call__(self, obs):
        x = self.last(nnx.relu(self.hidden(self.torso(obs)))).reshape(len(obs), -1, HEAD.atoms)
        value, advantage = x[:, :1], x[:, 1:]
        return value + advantage - advantage.mean(axis=1, keepdims=True)


def make_learner(agent, channels, actions, rngs):
    period = TARGET_PERIOD // ENVS
    if agent == "rainbow":
        network = RainbowNetwork(channels, actions, rngs)
        return dqn.init(network, OPTIMIZER, target_period=period, head=HEAD)
    layers = Torso(channels, rngs), nnx.Linear(1024, 128, rngs=rngs), nnx.relu
    network = nnx.Sequential(*layers, nnx.Linear(128, actions, rngs=rngs))
    return dqn.init(network, OPTIMIZER, target_period=period, double=False)


def make_run(game, agent, turns):
    """Returns `start(keys)` and `train(carry, turns)`, both for a stack of seeds."""
    env, is_rainbow = MinAtar(game), agent == "rainbow"
    view = jreplay.Transitions(n=3 if is_rainbow else 1, gamma=0.99)
    sampler = jreplay.Prioritized(alpha=0.5) if is_rainbow else jreplay.Uniform()
    beta = optax.linear_schedule(0.4, 1.0, turns)
    epsilon = optax.linear_schedule(1.0, 0.01, EXPLORATION // ENVS, WARM_UP // ENVS)

    def start(key):
        key, reset_key, network_key = jax.random.split(key, 3)
        world = jax.vmap(env.reset)(jax.random.split(reset_key, ENVS))
        obs = world[0][0]
        learner = make_learner(agent, obs.shape[-1], env.env.num_actions, nnx.Rngs(network_key))
        example = jreplay.Step(
            obs=obs, action=0, reward=0.0, next_obs=obs, terminated=False, truncated=False
        )
        buffer = jreplay.init(example, CAPACITY, streams=ENVS, view=view, sampler=sampler)
        return learner, buffer, world, jnp.zeros(ENVS), key

    def step(carry, turn):
        learner, buffer, world, score, key = carry
        key, noise_key, action_key, env_key, update_key = jax.random.split(key, 5)
        # Once it learns, Rainbow explores through its noise alone.
        chance = jnp.where(learner.updates == 0, 1.0, 0.0) if is_rainbow else epsilon(turn)
        q = dqn.q_values(learner, world[0], key=noise_key)
        action = dqn.epsilon_greedy(action_key, q, chance)
        experience, world = jax.vmap(env.step)(jax.random.split(env_key, ENVS), world, action)
        buffer = jreplay.add(buffer, experience)
        learner, buffer, _ = dqn.update(
            learner, buffer, update_key, BATCH, beta=beta(turn), min_size=WARM_UP
        )
        score, done = score + experience.reward, experience.terminated | experience.truncated
        carry = learner, buffer, world, jnp.where(done, 0, score), key
        return carry, (jnp.sum(score, where=done), jnp.sum(done))

    @functools.partial(jax.jit, donate_argnums=0)  # Donation lets the buffers change in place.
    def train(carry, turns):
        """Also returns each seed's total return, and its number of finished episodes."""
        carry, counts = jax.vmap(lambda carry: jax.lax.scan(step, carry, turns))(carry)
        return carry, jnp.stack([count.sum(axis=1) for count in counts])

    return jax.jit(jax.vmap(start)), train


def run(game, agent, seeds, steps):
    """Trains, and returns the mean return of the episodes that ended in each part of the run."""
    turns = steps // ENVS
    length = max(turns // 25, 1)
    chunks = np.arange(-(-turns // length) * length).reshape(-1, length)
    start, train = make_run(game, agent, chunks.size)
    carry, counts = start(jnp.stack([jax.random.key(seed) for seed in seeds])), []
    with tqdm(chunks, f"{game}, {agent}", unit="step", unit_scale=length * ENVS) as bar:
        for chunk in bar:
            carry, count = train(carry, chunk)
            counts.append(np.asarray(count))
            bar.set_postfix_str(f"return {mean_return(counts[-1:]).round(1)}", refresh=False)
    return {
        "steps": ((chunks[:, -1] + 1) * ENVS).tolist(),
        "curves": np.transpose([mean_return([count]) for count in counts]).tolist(),
        "final_return": mean_return(counts[-max(len(counts) // 5, 1) :]).tolist(),
    }


def mean_return(counts):
    """Returns `[seeds]`, with NaN where no episode ended."""
    total, episodes = np.sum(counts, axis=0, dtype=float)
    return total / np.where(episodes, episodes, np.nan)


def plot(results):
    """Draws the mean of the seeds, in a band from the lowest to the highest."""
    figure = Figure(figsize=(4.5 * len(results), 3.5), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (game, agents) in zip(panels, results.items(), strict=True):
        for agent, result in agents.items():
            curves = np.array(result["curves"], float)
            seen = ~np.isnan(curves).any(axis=0)
            steps, curves = np.array(result["steps"])[seen], curves[:, seen]
            axes.plot(steps, curves.mean(axis=0), label=agent)
            axes.fill_between(steps, curves.min(axis=0), curves.max(axis=0), alpha=0.25)
        axes.set(title=game, xlabel="environment steps", ylabel="return while training")
        axes.ticklabel_format(axis="x", scilimits=(0, 0))
        axes.legend()
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", nargs="+", default=["Breakout"], choices=GAMES)
    parser.add_argument("--agent", nargs="+", default=AGENTS, choices=AGENTS)
    parser.add_argument("--steps", type=int, default=500_000, help="environment steps per seed")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="seeds to train under one vmap")
    parser.add_argument("--out", type=Path, default=Path("runs/rainbow"))
    args = parser.parse_args(argv)
    if args.steps < ENVS or args.seeds < 1:
        parser.error(f"--steps must be at least {ENVS}, and --seeds at least 1")
    args.out.mkdir(parents=True, exist_ok=True)

    seeds, results = list(range(args.seed, args.seed + args.seeds)), {}
    for game in args.game:
        for agent in args.agent:
            result = results.setdefault(game, {})[agent] = run(game, agent, seeds, args.steps)
            finals = ", ".join(f"{value:.1f}" for value in result["final_return"])
            print(f"{game}, {agent}: return {finals} in the last fifth of the run")
            plot(results).savefig(args.out / "curve.png")
            text = json.dumps({"seeds": seeds, "results": results}, indent=2)
            (args.out / "result.json").write_text(text.replace("NaN", "null") + "\n")
    print(f"Wrote curve.png and result.json to {args.out}")


if __name__ == "__main__":
    main()
