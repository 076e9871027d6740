"""The notebooks run from top to bottom, and are committed with clean outputs."""

import json
import os
import re
from pathlib import Path

import pytest

import jreplay

EXAMPLES = Path(__file__).parents[2] / "examples"
ABSOLUTE_PATH = re.compile(r"(?<![\w.:/)\]])~?/[\w.-]+/|\b[A-Za-z]:\\|file://")

each_notebook = pytest.mark.parametrize(
    "path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda p: p.stem
)


def code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell["outputs"]]


def plots(notebook):
    """How many plots each cell shows."""
    cells = code_cells(notebook)
    return [sum("image/png" in out.get("data", {}) for out in cell["outputs"]) for cell in cells]


def strings(node):
    """All the text in a notebook, less its images."""
    if isinstance(node, dict):
        node = [value for name, value in node.items() if name != "image/png"]
    if isinstance(node, list):
        for child in node:
            yield from strings(child)
    elif isinstance(node, str):
        yield node


@each_notebook
def test_it_is_committed_with_the_outputs_of_one_clean_run(path):
    notebook = json.loads(path.read_bytes())
    counts = [cell["execution_count"] for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))
    assert plots(notebook) == [
        "".join(cell["source"]).count("plt.show()") for cell in code_cells(notebook)
    ]
    assert any(plots(notebook))
    for output in outputs(notebook):
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"


@each_notebook
def test_it_is_small_and_says_nothing_of_the_machine(path):
    notebook = json.loads(path.read_bytes())
    assert path.stat().st_size < 150_000
    assert [text for text in strings(notebook) if ABSOLUTE_PATH.search(text)] == []
    assert "widgets" not in notebook["metadata"]
    assert not any("execution" in cell["metadata"] for cell in notebook["cells"])


@each_notebook
def test_its_links_lead_to_files(path):
    cells = json.loads(path.read_bytes())["cells"]
    prose = "".join(strings([cell["source"] for cell in cells if cell["cell_type"] == "markdown"]))
    for target in re.findall(r"\]\(([^:)]+)\)", prose):
        assert (EXAMPLES / target).is_file()


@each_notebook
@pytest.mark.long
def test_it_runs(path, tmp_path):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    pytest.importorskip("matplotlib")
    notebook = nbformat.read(path, as_version=4)
    if any("import gymnax" in cell.source for cell in code_cells(notebook)):
        pytest.importorskip("gymnax")
    if any("import nnx" in cell.source for cell in code_cells(notebook)):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    committed = plots(notebook)
    for cell in code_cells(notebook):  # Every line runs, with a twentieth of the training.
        cell.source = re.sub(r"(TURNS = .*)4000", r"\g<1>200", cell.source)

    env = {k: v for k, v in os.environ.items() if k != "MPLBACKEND"}  # That would hide the plots.
    # The kernel must find the jreplay under test, whether or not it is installed.
    roots = [str(Path(jreplay.__file__).parents[1]), env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, roots))
    env["IPYTHONDIR"] = str(tmp_path)
    client = nbclient.NotebookClient(notebook, timeout=1800, startup_timeout=600)
    # With no registered kernels to choose from, "python3" is the running interpreter.
    client.create_kernel_manager().kernel_spec_manager.kernel_dirs = []
    client.execute(cwd=str(tmp_path), env=env)

    assert plots(notebook) == committed
    assert [out.text for out in outputs(notebook) if "Warning:" in out.get("text", "")] == []
