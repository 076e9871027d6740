"""Runs the Python blocks of each page from top to bottom, as a reader would."""

import re
from pathlib import Path

import jax
import pytest

from tests.helpers.versions import shard_map

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [p for p in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")) if BLOCK.search(p.read_text())]
# These are not installed beside the newest JAX.
OPTIONAL = {"gymnax", "jaxmarl", "flashbax", "minari", "h5py", "gymnasium", "brax"}


def shard_map_decorator(**options):
    return lambda function: shard_map(function, **options)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if not hasattr(jax, "shard_map"):  # An old JAX has it under another name, and not as decorator.
        monkeypatch.setattr(jax, "shard_map", shard_map_decorator, raising=False)
    text, names = page.read_text(), {"__name__": "page"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        if "import nnx" in block[1]:
            nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
            if "nnx.data" in block[1] and not hasattr(nnx, "data"):
                pytest.skip("the rest of the page needs a newer Flax")
        try:
            exec(compile(lines_before + block[1], str(page), "exec"), names)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL:
                raise
            pytest.skip(f"the rest of the page needs {error.name}")
