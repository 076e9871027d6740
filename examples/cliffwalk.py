"""The Blind Cliffwalk of Schaul et al. (2016): how many updates each sampler needs to learn it."""

import argparse
import functools
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import jreplay

SAMPLERS = {
    "uniform": jreplay.Uniform(),
    "prioritized": jreplay.Prioritized(alpha=1.0),
    "ranked": jreplay.Ranked(alpha=1.0),
}
STEP_SIZE = 0.25
TOLERANCE = 1e-3


def memory_size(n):
    return 2 ** (n + 1) - 2


def transitions(n):
    """Plays all `2**n` action sequences. The right action in state s is `s % 2`."""
    rows = []
    for actions in itertools.product((0, 1), repeat=n):
        for state, action in enumerate(actions):
            right, last = action == state % 2, state == n - 1
            if right and not last:
                rows.append((state, action, 0.0, 1 - 1 / n, state + 1))
            else:
                rows.append((state, action, float(right), 0.0, 0))
                break
    names = "state", "action", "reward", "discount", "next_state"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def true_values(n, width):
    """`[width, 2]`. The rows from n on are padding."""
    state = jnp.arange(width)[:, None]
    return jnp.where(jnp.arange(2) == state % 2, (1 - 1 / n) ** (n - 1 - state), 0)


def make_experiment(sampler, width):
    """Returns `start` and `train`. Arrays are padded to `width` states, so all n compile once."""
    capacity = memory_size(width)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None, None))
    def fill(key, rows, count):
        key, order_key, weight_key, bias_key = jax.random.split(key, 4)
        order = jax.random.permutation(order_key, capacity)
        # Shuffled transitions are not episodes, so they go in the default view, Items.
        buffer = jreplay.init(jax.tree.map(lambda x: x[0], rows), capacity, sampler=sampler)
        buffer = jreplay.extend(buffer, jax.tree.map(lambda x: x[order], rows), mask=order < count)
        weights = 0.1 * jax.random.normal(weight_key, (width, 2))
        return buffer, weights, 0.1 * jax.random.normal(bias_key), key

    def start(keys, n):
        padding = capacity - memory_size(n)
        rows = jax.tree.map(lambda x: np.pad(x, (0, padding)), transitions(n))
        return fill(keys, rows, memory_size(n))

    def learn(buffer, weights, bias, key):
        key, sample_key = jax.random.split(key)
        batch = jreplay.sample(buffer, sample_key, 1)
        row, q = jax.tree.map(lambda x: x[0], batch.data), weights + bias
        taken = row["state"], row["action"]
        error = row["reward"] + row["discount"] * q[row["next_state"]].max() - q[taken]
        buffer = jreplay.update(buffer, batch.id, error[None])
        return buffer, weights.at[taken].add(STEP_SIZE * error), bias + STEP_SIZE * error, key

    @functools.partial(jax.jit, donate_argnums=0)
    def train(agents, n, limit):
        """Also returns the updates that each seed needed, or infinity if `limit` was too few."""
        truth, real = true_values(n, width), jnp.arange(width)[:, None] < n

        def step(carry):
            agents, needed, updates = carry
            _, weights, bias, _ = agents = jax.vmap(learn)(*agents)
            error = jnp.mean((weights + bias[:, None, None] - truth) ** 2, (1, 2), where=real)
            needed = jnp.minimum(needed, jnp.where(error < TOLERANCE, updates + 1, jnp.inf))
            return agents, needed, updates + 1

        # The loop is outside the vmap. Inside, it would copy every buffer at every turn, to hold
        # still the seeds that have finished.
        carry = agents, jnp.full(len(agents[-1]), jnp.inf), 0
        return jax.lax.while_loop(lambda c: jnp.isinf(c[1]).any() & (c[2] < limit), step, carry)[:2]

    return start, train


def plot(sizes, updates, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, needed in updates.items():
        axes.plot(sizes, np.median(needed, axis=1), marker="o", markersize=3, label=name)
        axes.fill_between(sizes, np.min(needed, axis=1), np.max(needed, axis=1), alpha=0.15)
    axes.plot(sizes, sizes, color="gray", linestyle=":", label="one pass over the memory")
    axes.set(
        xscale="log", xlabel="transitions in the memory", yscale="log", ylabel="updates needed"
    )
    axes.set_title("Blind Cliffwalk: median and range over seeds")
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, default=12, help="the largest n; the first is 2")
    parser.add_argument("--steps", type=int, default=10**7, help="give up after so many updates")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=10, help="seeds to train under one vmap")
    parser.add_argument("--out", type=Path, default=Path("runs/cliffwalk"))
    args = parser.parse_args()
    if not 2 <= args.states <= 20 or not 1 <= args.steps < 2**31 or args.seeds < 1:
        parser.error("--states must be 2 to 20, --steps 1 to 2**31 - 1, and --seeds at least 1")
    args.out.mkdir(parents=True, exist_ok=True)

    states, seeds = range(2, args.states + 1), range(args.seed, args.seed + args.seeds)
    keys = jnp.stack([jax.random.key(seed) for seed in seeds])
    updates = {name: [] for name in SAMPLERS}
    for name, sampler in SAMPLERS.items():
        start, train = make_experiment(sampler, args.states)
        for n in tqdm(states, desc=name):
            updates[name].append(train(start(keys, n), n, args.steps)[1].tolist())

    sizes = [memory_size(n) for n in states]
    plot(sizes, updates, args.out / "curve.png")
    medians = {name: np.median(needed, axis=1).tolist() for name, needed in updates.items()}
    result = {"states": list(states), "memory_size": sizes, "seeds": list(seeds)}
    for field, values in (("median_updates", medians), ("updates", updates)):
        result[field] = jax.tree.map(
            lambda x: x if x < np.inf else None, values
        )  # JSON has no inf.
    (args.out / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    for name, median in medians.items():
        count = f"{median[-1]:,.0f}" if median[-1] < np.inf else "too many"
        print(f"{name}: {count} updates at n={args.states}")
    print(f"Wrote curve.png and result.json to {args.out}")


if __name__ == "__main__":
    main()
