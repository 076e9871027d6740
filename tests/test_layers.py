"""The rules of docs/architecture.md that can be read from the source."""

import ast
import re
from pathlib import Path

import pytest

import jreplay

PACKAGE = Path(jreplay.__file__).parent
FILES = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
# A layer may import the earlier ones. Whatever is not listed comes last.
LAYERS = ["_compat", "_base", "_kernels", "_stores", "_views _samplers", "_core"]


def depth(name):
    return next((i for i, layer in enumerate(LAYERS) if name in layer.split()), len(LAYERS))


def imports(path):
    """Yields the modules of this package that a file imports when it loads."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("jreplay."):
            yield node.module.removeprefix("jreplay.")


def test_imports_point_one_way():
    for name, path in FILES.items():
        own = name.split("/")[0]
        for module in imports(path):
            other = module.split(".")[0]
            assert other == own or depth(other) < depth(own) or depth(own) == len(LAYERS), name
            assert own == "_kernels" or not module.startswith("_kernels."), name


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        (r"\._(shard|config|stacked)\b|\b_(shard|config)=", "_core/"),
        (r"__version_info__|\.__version__", "_base/versions.py"),
        (r"platform_dependent|by_platform|is Layout\.|default_backend\(\) ==", "_kernels/"),
    ],
    ids=["private fields of a buffer", "checks of versions", "platforms"],
)
def test_one_part_alone_knows_of(pattern, owner):
    users = [name for name, path in FILES.items() if re.search(pattern, path.read_text())]
    assert users and all(name.startswith(owner) for name in users), users


def test_nothing_imports_flashbax():
    statement = re.compile(r"^\s*(from|import) flashbax\b", re.MULTILINE)
    assert [name for name, path in FILES.items() if statement.search(path.read_text())] == []
