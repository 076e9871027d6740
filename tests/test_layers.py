"""The rules of docs/architecture.md that can be read from the source."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

import jreplay

PACKAGE = Path(jreplay.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
# A folder may import those of earlier layers. "__init__.py" is `jreplay` itself.
LAYERS = [
    "_base",
    "_kernels",
    "_stores",
    "_views _samplers",
    "_core",
    "_saving _datasets _debug _recording",
    "_memory",
    "__init__.py",
    "dqn flashbax",
]
DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer.split()}


def file_of(module, sources):
    path = Path(*module.split(".")[1:])
    candidates = (f"{path.as_posix()}.py", (path / "__init__.py").as_posix())
    return next((name for name in candidates if name in sources), None)


def imports(name, sources):
    """Returns the files of this package that a file imports anywhere, even inside a function."""
    package, modules = ".".join(["jreplay", *name.split("/")[:-1]]), []
    for node in ast.walk(ast.parse(sources[name])):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            children = (f"{parent}.{alias.name}" for alias in node.names)
            modules += [child if file_of(child, sources) else parent for child in children]
    return {file_of(module, sources) for module in modules if module.split(".")[0] == "jreplay"}


def faults(sources):
    graph = {name: imports(name, sources) for name in sources}
    for name, imported in graph.items():
        own = name.split("/")[0]
        for target in sorted(imported):
            other = target.split("/")[0]
            if other != own and DEPTH[other] >= DEPTH[own]:
                yield f"{name} imports {target}, which is not below it"
            elif other == "_kernels" != own and target != "_kernels/__init__.py":
                yield f"{name} imports {target}, which is private to _kernels"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a cycle: {', '.join(error.args[1])}"


def test_imports_point_down_and_make_no_cycle():
    assert list(faults(SOURCES)) == []


@pytest.mark.parametrize(
    ("name", "line", "fault"),
    [
        ("_core/a.py", "from jreplay._saving.b import x", "not below"),
        ("_core/a.py", "def f():\n from jreplay._saving import b", "not below"),
        ("_core/a.py", "class C:\n def f():\n  import jreplay._saving.b", "not below"),
        ("_core/a.py", "if TYPE_CHECKING:\n from .._saving.b import x", "not below"),
        ("_core/a.py", "from jreplay import save", "not below"),
        ("_views/a.py", "from jreplay._samplers import b", "not below"),
        ("dqn/a.py", "from jreplay.flashbax import b", "not below"),
        ("_core/a.py", "from jreplay._kernels.b import x", "private to _kernels"),
        ("_core/a.py", "def f():\n from jreplay._core.b import x", "a cycle"),
        ("_core/a.py", "from . import b", "a cycle"),
    ],
)
def test_a_planted_fault_is_found(name, line, fault):
    sources = {"__init__.py": ""}
    for folder in DEPTH.keys() - {"__init__.py"}:
        sources |= {f"{folder}/__init__.py": "", f"{folder}/a.py": ""}
        sources[f"{folder}/b.py"] = f"from jreplay.{folder}.a import x"
    assert list(faults(sources)) == []
    (found,) = faults(sources | {name: line})
    assert name in found and fault in found


@pytest.mark.parametrize(
    ("pattern", "owner"),
    [
        (r"\._(shard|config|stacked)\b|\b_(shard|config)=", "_core/"),
        (r"__version_info__|\.__version__", "_base/versions.py"),
        (r"platform_dependent|by_platform|is Layout\.|default_backend\(\) ==", "_kernels/"),
        (r"optimization_barrier|\b(materialize|once|in_halves|largest_in_stack)\(", "_kernels/"),
    ],
    ids=["private fields of a buffer", "checks of versions", "platforms", "tricks for a compiler"],
)
def test_one_part_alone_knows_of(pattern, owner):
    users = [name for name, source in SOURCES.items() if re.search(pattern, source)]
    assert users and all(name.startswith(owner) for name in users), users


def test_nothing_imports_flashbax():
    statement = re.compile(r"^\s*(from|import) flashbax\b", re.MULTILINE)
    assert [name for name, source in SOURCES.items() if statement.search(source)] == []
