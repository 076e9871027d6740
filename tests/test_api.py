"""The public names and signatures, which released programs depend on."""

import dataclasses
import importlib.metadata
import inspect
import re
from pathlib import Path

import pytest

import jreplay
from jreplay import dqn

ROOT = Path(__file__).parent.parent
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jreplay, dqn)
    for name in module.__all__
}
# Users get these from functions and never build them, so only their public fields are pinned.
MADE_FOR_USERS = (jreplay.Buffer, dqn.Learner)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def surface():
    for name, value in PUBLIC.items():
        if value in MADE_FOR_USERS:
            fields = (f.name for f in dataclasses.fields(value) if not f.name.startswith("_"))
            yield f"{name}: {', '.join(fields) or 'opaque'}"
        else:
            yield name + signature(value)
    for name, _ in inspect.getmembers(jreplay.Buffer, lambda x: isinstance(x, property)):
        if not name.startswith("_"):
            yield f"jreplay.Buffer.{name}"
    for name, method in inspect.getmembers(jreplay.Memory, inspect.isroutine):
        if not name.startswith("_"):
            yield f"jreplay.Memory.{name}{signature(method)}"


def test_the_api_is_as_pinned():
    assert list(surface()) == (ROOT / "tests/api.txt").read_text().splitlines()


def test_nothing_else_looks_public():
    for module in (jreplay, dqn):
        names = {name for name in vars(module) if not name.startswith("_")}
        assert names - {"dqn"} == set(module.__all__)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example(name):
    assert ">>> " in PUBLIC[name].__doc__


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(PUBLIC)


def test_the_package_knows_its_version_and_ships_its_types():
    assert (Path(jreplay.__file__).parent / "py.typed").exists()
    try:
        installed = importlib.metadata.version("jreplay")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("jreplay is not installed")
    assert installed == jreplay.__version__
