"""The public names and signatures, which released programs depend on."""

import ast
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
        elif value is jreplay.ClosedError:
            yield f"{name}: {value.__base__.__name__}"
        else:
            yield name + signature(value)
    for name, _ in inspect.getmembers(jreplay.Buffer, lambda x: isinstance(x, property)):
        if not name.startswith("_"):
            yield f"jreplay.Buffer.{name}"
    for module in DROP_IN_MODULES:
        yield from (f"{module.__name__}.{name}" for name in module.__all__)
    for name, method in inspect.getmembers(jreplay.Memory, inspect.isroutine):
        if not name.startswith("_"):
            yield f"jreplay.Memory.{name}{signature(method)}"


def parameters(line):
    """Returns a line's name, its positional parameters, and its keyword-only ones."""
    name, _, text = line.partition("(")
    arguments = ast.parse(f"def f({text}: pass").body[0].args
    positional = [x.arg for x in arguments.posonlyargs + arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    keywords = zip([x.arg for x in arguments.kwonlyargs], arguments.kw_defaults, strict=True)
    shown = [
        [(x, d and ast.unparse(d)) for x, d in part]
        for part in (zip(positional, defaults, strict=True), keywords)
    ]
    return name, shown[0], set(shown[1])


def extends(new, old):
    """Whether the new signature is the old one with more keywords, all of which have defaults."""
    if "(" not in new or "(" not in old:
        return False
    (*head, keywords), (*old_head, old_keywords) = parameters(new), parameters(old)
    has_defaults = all(default for _, default in keywords - old_keywords)
    return head == old_head and keywords >= old_keywords and has_defaults


def test_the_api_is_as_pinned():
    """A signature that gains a keyword gets a second line, and the first stays."""
    pinned, current = (ROOT / "tests/api.txt").read_text().splitlines(), list(surface())
    assert [line for line in current if line not in pinned] == []
    for old in set(pinned) - set(current):
        assert any(extends(new, old) for new in current), old


@pytest.mark.parametrize("new", ["f(a, *, b=2)", "f(a, c=1, *, b=1)", "f(a, *, b=1, c)", "f(a)"])
def test_a_change_that_breaks_callers_is_noticed(new):
    assert extends("f(a, *, c=0, b=1)", "f(a, *, b=1)") and not extends(new, "f(a, *, b=1)")


def test_nothing_else_looks_public():
    for module in (jreplay, dqn, flashbax, *DROP_IN_MODULES):
        names = {name for name in vars(module) if not name.startswith("_")}
        assert names - {"dqn", "flashbax"} == set(module.__all__)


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
