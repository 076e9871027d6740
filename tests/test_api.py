"""The public names and signatures, which released programs depend on."""

import dataclasses
import importlib.metadata
import inspect
import re
from pathlib import Path

import pytest

import jreplay
from jreplay import dqn, flashbax

ROOT = Path(__file__).parent.parent
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jreplay, dqn, flashbax)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
DROP_IN_MODULES = [x for x in vars(flashbax.buffers).values() if inspect.ismodule(x)]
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
        elif value in (jreplay.Writer, jreplay.Server, jreplay.SumTree):
            yield f"{name}: opaque"
        elif value is jreplay.ClosedError:
            yield f"{name}: {value.__base__.__name__}"
        else:
            yield name + signature(value)
    for kind in (jreplay.Buffer, jreplay.Memory, jreplay.SumTree):
        for name, _ in inspect.getmembers(kind, lambda x: isinstance(x, property)):
            if not name.startswith("_"):
                yield f"jreplay.{kind.__name__}.{name}"
    for module in DROP_IN_MODULES:
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    for kind in (jreplay.Memory, jreplay.Writer, jreplay.Server, jreplay.Sampler, jreplay.SumTree):
        for name, method in inspect.getmembers(kind, inspect.isroutine):
            if not name.startswith("_"):
                yield f"jreplay.{kind.__name__}.{name}{signature(method)}"


def test_the_api_is_as_pinned():
    assert sorted(surface()) == sorted((ROOT / "tests/api.txt").read_text().splitlines())


def test_nothing_else_looks_public():
    for module in (jreplay, dqn, flashbax, flashbax.buffers):
        names = {name for name in vars(module) if not name.startswith("_")}
        assert names - {"dqn", "flashbax"} == set(module.__all__)
    for module in DROP_IN_MODULES:  # These hold code, so they also show what they import.
        homes = {name: getattr(x, "__module__", None) for name, x in vars(module).items()}
        defined = {name for name in homes if homes[name] == module.__name__ and name[0] != "_"}
        assert defined and defined <= set(module.__all__) <= set(homes)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example(name):
    assert ">>> " in PUBLIC[name].__doc__


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    state = "jreplay.flashbax.buffers.trajectory_buffer.TrajectoryBufferState"
    assert sorted(listed) == sorted([*PUBLIC, state])


def test_the_package_knows_its_version_and_ships_its_types():
    assert (Path(jreplay.__file__).parent / "py.typed").exists()
    try:
        installed = importlib.metadata.version("jreplay")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("jreplay is not installed")
    assert installed == jreplay.__version__
