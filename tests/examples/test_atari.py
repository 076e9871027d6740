import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jreplay

pytest.importorskip("flax.nnx", exc_type=ImportError)
pytest.importorskip("ale_py")

WARM_UP = 100


def start(out, steps):
    options = ["--steps", str(steps), "--warm-up", str(WARM_UP), "--capacity", "6000", "--out", out]
    return subprocess.Popen(
        [sys.executable, "-u", "-m", "examples.atari", *options],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, out):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "Warning" not in output, output
    frames = jreplay.Memory.load(out / "checkpoint/memory").contents().obs
    return json.loads((out / "result.json").read_text()), [x.tobytes() for x in frames]


def find(pattern, process, above=0):
    """Reads the output until it shows such a number."""
    matches = (re.search(pattern, line) for line in process.stdout)
    return next(int(match[1]) for match in matches if match and int(match[1]) > above)


@pytest.mark.long
def test_a_run_survives_an_actor_and_goes_on_after_it_is_stopped(tmp_path):
    with start(tmp_path, 10**6) as process:
        actor = find(r"Actor 1 is process (\d+)", process)
        find(r"(\d+)/1000000", process, above=300)
        os.kill(actor, signal.SIGKILL)
        assert find(r"Actor 1 is process (\d+)", process) != actor
        process.send_signal(signal.SIGTERM)
        first, old = finish(process, tmp_path)
    # The tolerance is 8 batches, and the actors may hold grants of twice as much.
    assert first["updates"] == pytest.approx((first["steps"] - WARM_UP) / 4, abs=3 * 8 + 2)

    with start(tmp_path, first["steps"] + 200) as process:
        second, new = finish(process, tmp_path)
    assert second["updates"] > first["updates"] and len(new) >= len(old) + 120 > 380
    rest = iter(new)
    assert all(frame in rest for frame in old), "The old frames must all be there, in order."
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
