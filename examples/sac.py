"""SAC on Pendulum, with half of every minibatch from a fixed dataset, as in RLPD."""

import argparse
import functools
import json
from pathlib import Path

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import jreplay

ENV, ENV_PARAMS = gymnax.make("Pendulum-v1")
EPISODE, TORQUE = ENV_PARAMS.max_steps_in_episode, ENV_PARAMS.max_torque
DATASET_EPISODES, TEST_EPISODES = 50, 200
UPDATES, BATCH = 4, 64  # Each environment step is followed by so many updates of this size.
GAMMA, TAU, TARGET_ENTROPY = 0.99, 0.005, -1.0
OPTIMIZER = optax.adam(1e-3)


class MLP(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(64)(x)))
        return nn.Dense(self.outputs)(x)


ACTOR, CRITIC = MLP(2), MLP(1)


def policy(actor, obs, noise):
    """Returns actions in (-1, 1) and their log densities, for standard normal noise."""
    mean, log_std = jnp.moveaxis(ACTOR.apply(actor, obs), -1, 0)
    log_std = jnp.clip(log_std, -5, 2)
    raw = mean + jnp.exp(log_std) * noise
    log_slope_of_tanh = 2 * (jnp.log(2) - jnp.logaddexp(raw, -raw))
    return jnp.tanh(raw), jax.scipy.stats.norm.logpdf(noise) - log_std - log_slope_of_tanh


def q_values(critics, obs, action):
    """Returns the values of both critics, `[2, B]`."""
    inputs = jnp.column_stack([obs, action])
    return jax.vmap(CRITIC.apply, (0, None))(critics, inputs)[..., 0]


def act(key, obs, state, action):
    """Steps the environment. Returns the next observation and state, and the step to store."""
    new_obs, state, reward, terminated, truncated, info = ENV.step(
        key, state, TORQUE * action[None], ENV_PARAMS
    )
    step = jreplay.Step(
        obs=obs,
        action=action,
        reward=reward,
        next_obs=info["final_observation"],  # After an episode's end, new_obs is a reset.
        terminated=terminated,
        truncated=truncated,
    )
    return (new_obs, state), step


def play(choose, key, episodes):
    """Returns whole episodes of the policy `choose(key, obs)`, as steps `[T, episodes]`."""

    def turn(carry, key):
        choice_key, env_key = jax.random.split(key)
        return act(env_key, *carry, choose(choice_key, carry[0]))

    def episode(key):
        keys = jax.random.split(key, EPISODE + 1)
        return jax.lax.scan(turn, ENV.reset(keys[0], ENV_PARAMS), keys[1:])[1]

    return jax.vmap(episode, out_axes=1)(jax.random.split(key, episodes))


def clumsy(key, obs):
    """The dataset's policy swings the pendulum up and tries to hold it, with a shaky hand."""
    cos, sin, speed = obs
    energy = speed**2 / 30 + cos - 1  # It is 0 at rest on top.
    action = jnp.where(cos > 0.9, -5 * sin - speed, -jnp.sign(energy * speed))
    return jnp.clip(jnp.clip(action, -1, 1) + 1.5 * jax.random.normal(key), -1, 1)


@jax.jit
def start(key):
    """Returns the state of training, and the mean return in the dataset."""
    key, data_key, reset_key, actor_key, critic_key = jax.random.split(key, 5)
    dataset = play(clumsy, data_key, DATASET_EPISODES)
    example = jax.tree.map(lambda x: x[0, 0], dataset)
    options = {"view": jreplay.Transitions(gamma=GAMMA), "sampler": jreplay.Prioritized()}
    capacity = DATASET_EPISODES * (EPISODE + 1)  # An episode's final observation takes a slot.
    offline = jreplay.init(example, capacity, streams=DATASET_EPISODES, **options)
    buffers = jreplay.extend(offline, dataset), jreplay.init(example, 100_000, **options)

    critics = jax.vmap(CRITIC.init, (0, None))(jax.random.split(critic_key), jnp.zeros(4))
    params = {"actor": ACTOR.init(actor_key, example.obs), "critics": critics}
    params["log_temperature"] = jnp.zeros(())
    agent = params, critics, OPTIMIZER.init(params)
    return (agent, buffers, ENV.reset(reset_key, ENV_PARAMS), key), dataset.reward.sum(0).mean()


def learn(agent, minibatch):
    """One gradient step of the critics, the actor and the temperature. Returns the TD errors."""
    (fixed, target_critics, optimizer_state), (batch, noise) = agent, minibatch
    data, temperature = batch.data, jnp.exp(fixed["log_temperature"])
    action, log_density = policy(fixed["actor"], data.next_obs, noise[0])
    value = q_values(target_critics, data.next_obs, action).min(0) - temperature * log_density
    target = data.reward + data.discount * value

    def loss(params):
        error = q_values(params["critics"], data.obs, data.action) - target
        action, log_density = policy(params["actor"], data.obs, noise[1])
        actor = temperature * log_density - q_values(fixed["critics"], data.obs, action).min(0)
        excess_entropy = jax.lax.stop_gradient(-log_density - TARGET_ENTROPY)
        rows = batch.weight * jnp.sum(error**2, 0) + actor
        return jnp.mean(rows + params["log_temperature"] * excess_entropy), jnp.abs(error).mean(0)

    gradient, error = jax.grad(loss, has_aux=True)(fixed)
    change, optimizer_state = OPTIMIZER.update(gradient, optimizer_state)
    params = optax.apply_updates(fixed, change)
    target_critics = optax.incremental_update(params["critics"], target_critics, TAU)
    return (params, target_critics, optimizer_state), error


def draw(buffers, key):
    """Returns minibatches `[UPDATES, BATCH]`. Half of each is offline, and half online."""
    return jreplay.sample_mixed(buffers, key, (BATCH // 2, BATCH // 2), batches=UPDATES)


@functools.partial(jax.jit, static_argnums=1, donate_argnums=0)
def train(carry, steps):
    def turn(carry, _):
        agent, (offline, online), (obs, state), key = carry
        key, action_key, env_key, sample_key, noise_key = jax.random.split(key, 5)
        action, _ = policy(agent[0]["actor"], obs, jax.random.normal(action_key))
        world, step = act(env_key, obs, state, action)
        buffers = offline, jreplay.add(online, step)
        minibatches = draw(buffers, sample_key)
        noise = jax.random.normal(noise_key, (UPDATES, 2, BATCH))
        agent, errors = jax.lax.scan(learn, agent, (minibatches, noise))
        return (agent, jreplay.update_mixed(buffers, minibatches.id, errors), world, key), None

    return jax.lax.scan(turn, carry, length=steps)[0]


@jax.jit
def evaluate(actor, key):
    """Returns the mean return of the policy without its noise."""
    return play(lambda _, obs: policy(actor, obs, 0.0)[0], key, TEST_EPISODES).reward.sum(0).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000, help="environment steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/sac"))
    args = parser.parse_args(argv)
    rounds = 20  # Each ends with an evaluation.
    steps = args.steps // rounds
    if steps < 1:
        parser.error(f"--steps must be at least {rounds}")
    args.out.mkdir(parents=True, exist_ok=True)

    train_key, test_key = jax.random.split(jax.random.key(args.seed))
    (carry, dataset_return), curve = start(train_key), []
    for _ in (bar := tqdm(range(rounds), unit="step", unit_scale=steps)):
        carry = train(carry, steps)
        curve.append(float(evaluate(carry[0][0]["actor"], test_key)))
        bar.set_postfix_str(f"return {curve[-1]:.0f}")

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps * np.arange(1, rounds + 1), curve, label="SAC")
    axes.axhline(float(dataset_return), color="grey", linestyle="--", label="the dataset's policy")
    axes.set(xlabel="environment steps", ylabel="return", title="Pendulum")
    axes.legend()
    figure.savefig(args.out / "curve.png")
    result = {"return": curve[-1], "dataset_return": float(dataset_return)}
    result |= {"steps": steps * rounds, "seed": args.seed}
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    print(f"Return: {curve[-1]:.1f}, against {dataset_return:.1f} in the dataset.")
    print(f"Wrote curve.png and result.json to {args.out}")


if __name__ == "__main__":
    main()
