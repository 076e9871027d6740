import collections
import functools
import json

import jax
import numpy as np
import pytest

import jreplay

pytest.importorskip("matplotlib")
pytest.importorskip("tqdm")

from examples import cliffwalk

WIDTH, KEYS = 7, jax.random.split(jax.random.key(0), 5)
make_experiment = functools.cache(cliffwalk.make_experiment)  # The tests share compilations.


def count_rows(columns):
    names = "state", "action", "reward", "next_state"
    return collections.Counter(zip(*(columns[name].tolist() for name in names), strict=True))


def solve(n):
    """Value iteration on the example's transitions."""
    rows, q = cliffwalk.transitions(n), np.zeros((n, 2))
    for _ in range(n):
        future = rows["discount"] * q[rows["next_state"]].max(axis=1)
        q[rows["state"], rows["action"]] = rows["reward"] + future
    return q


def test_the_memory_holds_the_steps_of_all_action_sequences_and_no_padding():
    start, _ = make_experiment(cliffwalk.SAMPLERS["uniform"], WIDTH)
    buffer = jax.tree.map(lambda x: x[0], start(KEYS, 3)[0])
    right = {(0, 0, 0, 1): 4, (1, 1, 0, 2): 2, (2, 0, 1, 0): 1}
    wrong = {(0, 1, 0, 0): 4, (1, 0, 0, 0): 2, (2, 1, 0, 0): 1}
    assert count_rows(jreplay.contents(buffer)) == right | wrong


@pytest.mark.parametrize("n", [2, 3, 8])
def test_the_true_values_solve_the_task(n):
    assert len(cliffwalk.transitions(n)["state"]) == cliffwalk.memory_size(n)
    np.testing.assert_allclose(cliffwalk.true_values(n, 8)[:n], solve(n), rtol=1e-6)
    assert solve(n)[0].tolist() == pytest.approx([(1 - 1 / n) ** (n - 1), 0])


@pytest.mark.parametrize("name", cliffwalk.SAMPLERS)
def test_a_seed_counts_as_done_at_its_first_update_within_the_tolerance(name):
    start, train = make_experiment(cliffwalk.SAMPLERS[name], WIDTH)
    jreplay.assert_in_place(train, start(KEYS, 4), 4, 10_000)
    first = int(train(start(KEYS, 4), 4, 10_000)[1].min())
    for limit in (first - 1, first):
        (_, weights, bias, _), needed = train(start(KEYS, 4), 4, limit)
        errors = np.mean((weights[:, :4] + bias[:, None, None] - solve(4)) ** 2, axis=(1, 2))
        np.testing.assert_array_equal(needed, np.where(errors < 1e-3, first, np.inf))
        assert (errors < 1e-3).any() == (limit == first)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*flags):
        flags = "--states", str(WIDTH), "--seeds", str(len(KEYS)), "--out", str(tmp_path), *flags
        monkeypatch.setattr("sys.argv", ["cliffwalk.py", *flags])
        monkeypatch.setattr(cliffwalk, "make_experiment", make_experiment)
        cliffwalk.main()
        assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
        return json.loads((tmp_path / "result.json").read_text())

    return run


@pytest.mark.long
def test_both_prioritized_samplers_beat_uniform(run):
    result = run()
    assert result["memory_size"] == [6, 14, 30, 62, 126, 254]
    last = {name: medians[-1] for name, medians in result["median_updates"].items()}
    assert last["uniform"] > 2 * max(last["prioritized"], last["ranked"])


@pytest.mark.parametrize("steps", [1, 200])
def test_a_run_that_gives_up_reports_no_count(run, steps):
    medians = run("--steps", str(steps))["median_updates"]
    assert [medians[name][-1] for name in cliffwalk.SAMPLERS] == [None, None, None]
