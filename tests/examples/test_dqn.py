"""examples/dqn.py at a tiny size, and once at its full size."""

import json

import jax
import numpy as np
import pytest

import jreplay

pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("gymnax")
pytest.importorskip("matplotlib")

from examples import dqn as example

KEY = jax.random.key(0)


def run(monkeypatch, *args):
    monkeypatch.setattr("sys.argv", ["dqn.py", *map(str, args)])
    example.main()


@pytest.mark.long
def test_a_short_run_learns_and_writes_its_results(monkeypatch, tmp_path, capsys):
    run(monkeypatch, "--steps", 16_000, "--seed", 3, "--seeds", 2, "--out", tmp_path / "run")
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert (result["seeds"], result["steps"]) == ([3, 4], 16_000)
    # An untrained network keeps the pole up for about 10 steps, and a random policy for 22.
    assert len(result["greedy_return"]) == 2 and min(result["greedy_return"]) > 60
    assert (tmp_path / "run" / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert "Greedy return" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize("layout", ["gpu"], indirect=True)
@pytest.mark.usefixtures("optimized_code")
def test_the_accelerator_layout_solves_cartpole_on_nine_seeds_of_ten(layout, monkeypatch, tmp_path):
    run(monkeypatch, "--seeds", 10, "--out", tmp_path)
    returns = json.loads((tmp_path / "result.json").read_text())["greedy_return"]
    assert sum(value >= 475 for value in returns) >= 9, returns


@pytest.mark.parametrize("args", [("--steps", 3), ("--seeds", 0), ("--env", "Pong")])
def test_bad_options_are_named(monkeypatch, capsys, args):
    with pytest.raises(SystemExit):
        run(monkeypatch, *args)
    assert args[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("name", example.SETTINGS)
def test_every_environment_fits_the_agent(name):
    start, step, evaluate = example.make_agent(name, jreplay.Uniform(), example.SETTINGS[name])
    carry = jax.eval_shape(start, KEY)
    (learner, *_), _ = jax.eval_shape(lambda c: jax.lax.scan(step, c, np.arange(2)), carry)
    assert jax.eval_shape(evaluate, learner, KEY).shape == ()


def test_training_changes_the_buffer_in_place():
    name = "CartPole-v1"
    start, step, _ = example.make_agent(name, jreplay.Prioritized(), example.SETTINGS[name])
    carry = jax.eval_shape(jax.vmap(start), jax.random.split(KEY, 1))
    jreplay.assert_in_place(example.make_trainer(step), carry, np.arange(2))
