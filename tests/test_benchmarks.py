"""The benchmark must keep running, and must compare like with like."""

import json

import jax
import numpy as np
import pytest

import jreplay

pytest.importorskip("matplotlib")

from benchmarks import actors, contenders, report, suites
from benchmarks.__main__ import main
from benchmarks.workload import N_STEP, STACK, Case, random_steps


@pytest.mark.filterwarnings("ignore:::flashbax")
def test_a_tiny_run_writes_its_tables(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(suites, "CASES", [suites.ITEMS[1]])
    monkeypatch.setattr(suites, "LARGE_CASES", [])
    main(["--tiny", "--only", "cycle", "bookkeeping", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "result.json").read_text())
    (row,) = results["cycle"]
    assert row["jreplay µs"] > 0 and row["case"] in capsys.readouterr().out
    assert [row["uniform"] for row in results["bookkeeping"]] == pytest.approx([0, 5], abs=0.2)
    report.plot_scaling([results | {"scaling": [row | {"capacity": 64}]}], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 1000


@pytest.mark.long
def test_the_python_loops_run(tmp_path):
    pytest.importorskip("gymnasium")
    main(["--tiny", "--only", "step", "record", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "result.json").read_text())
    assert all(row["learn µs"] > 0 and row["apart µs"] > 0 for row in results["step"])
    assert len(results["step"]) == 2 and results["record"][0]["recorded µs"] > 0


@pytest.mark.filterwarnings("ignore:::flashbax")
def test_flashbax_gets_its_gpu_code_without_a_gpu():
    pytest.importorskip("flashbax")
    case = Case("items", "prioritized", 64, 2, 2)

    def program(device):
        def one_cycle(step):
            state, cycle = contenders.with_flashbax(case, device)
            return cycle(state, step, jax.random.key(0))

        return str(jax.make_jaxpr(one_cycle)(random_steps(case, np.random.default_rng(0))))

    assert program("cpu") == program("cpu") != program("gpu")


def test_flashbax_is_made_to_give_the_same_stacked_transitions():
    case = Case("frames", "uniform", 64, 1, 1)
    steps = random_steps(case, np.random.default_rng(0), STACK + N_STEP)
    steps["done"][:] = False
    steps["done"][0] = True
    buffer = jreplay.extend(contenders.empty_buffer(case), contenders.as_item(case, steps))
    drawn = jreplay.sample(buffer, jax.random.key(0), 64).data
    row = np.flatnonzero((drawn.obs[:, -1] == steps["obs"][STACK - 1]).all(axis=(1, 2)))[0]
    theirs = contenders.stacked_transition(jax.tree.map(lambda x: x.swapaxes(0, 1), steps))
    for name, value in theirs.items():
        np.testing.assert_allclose(getattr(drawn, name)[row], value[0], rtol=1e-5, err_msg=name)


@pytest.mark.long
def test_the_loops_run():
    rows = list(suites.loops(suites.Effort(rounds=1, shrink=256)))
    assert [row["loop"] for row in rows if row["times as long"] > 0] == list(suites.PAIRS)


@pytest.mark.long
def test_the_actors_run(capsys):
    options = "--actors 1 --contenders Items --rounds 1 --seconds 0.01 --capacity 1024 --kinds"
    actors.main([*options.split(), "16 features"])
    output = capsys.readouterr().out
    assert all(case in output for case in ("1 actor(s), Items", "one stream of 64", "idle writers"))
