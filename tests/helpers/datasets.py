"""A small dataset with every kind of episode end, kept as lists of rows."""

import jax
import numpy as np

import jreplay

ENDINGS = [
    (5, "terminal"),
    (4, "timeout"),
    (1, "terminal"),
    (1, "timeout"),
    (3, "terminal"),
    (6, None),
]


def episode_rows(number, length, ending):
    return [
        {
            "observations": np.float32([number + 1, t]),
            "next_observations": np.float32([number + 1, t + 1]),
            "actions": 10 * number + t,
            "rewards": number + t / 4,
            "terminals": t == length - 1 and ending == "terminal",
            "timeouts": t == length - 1 and ending == "timeout",
        }
        for t in range(length)
    ]


def episodes():
    return [episode_rows(number, *ending) for number, ending in enumerate(ENDINGS)]


def stacked(rows, without=None):
    return {name: np.array([row[name] for row in rows]) for name in rows[0] if name != without}


def columns(without=None):
    return stacked([row for episode in episodes() for row in episode], without)


def closed():
    data = columns()
    data["timeouts"][-1] = True
    return data


def assert_holds(buffer, data):
    expected = jreplay.Step(
        obs=data["observations"],
        action=data["actions"],
        reward=data["rewards"].astype(np.float32),
        next_obs=data["next_observations"],
        terminated=data["terminals"],
        truncated=data["timeouts"],
        extras=data.get("extras"),
    )
    jax.tree.map(np.testing.assert_array_equal, jreplay.contents(buffer), expected)
