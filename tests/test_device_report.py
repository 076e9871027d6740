"""`make device-report` must notice a wrong result, and go on with the other parts."""

import pytest

from benchmarks import device_report, suites

# Python runs this at its start, so the fault reaches the process that the tests run in.
FAULT = """
from jreplay._stores.columns import Columns
write = Columns.write
Columns.write = lambda self, *writes: write(self, *((row ^ 1, x) for row, x in writes))
"""


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:::flashbax")
@pytest.mark.parametrize("has_fault", [False, True])
def test_a_planted_fault_fails_the_report(has_fault, tmp_path, monkeypatch, capsys):
    if has_fault:
        (tmp_path / "sitecustomize.py").write_text(FAULT)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    tests = device_report.checks("cpu")["Random programs, items"][0], "items and uniform"
    monkeypatch.setattr(device_report, "checks", lambda _: {"items, 2**20": tests})
    monkeypatch.setattr(suites, "contenders_on", without_flashbax(suites.contenders_on))
    out = tmp_path / "report.md"
    assert device_report.main(["--tiny", "--only", "2**20", "--out", str(out)]) == has_fault
    header, _, checked, timed = out.read_text(encoding="utf-8").splitlines()
    assert "JAX" in header and "µs; floor" in timed
    assert ("**FAILED**: 1 failed" if has_fault else "| 1 passed |") in checked
    assert checked in capsys.readouterr().out


def without_flashbax(contenders_on):
    return lambda: {name: x for name, x in contenders_on().items() if name != "flashbax"}
