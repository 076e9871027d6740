"""The paths by which Orbax and Flax find arrays do not depend on the names of private fields."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax

import jreplay
from jreplay._base.paths import PATHS
from jreplay._base.pytree import Node, Setting, children_of
from jreplay._stores.ring import Ring
from tests.data.release_3a78382 import recipes
from tests.helpers.setups import LAYOUTS, SETUPS, constant_steps

ROOT = Path(__file__).parents[2]


def node_types(tree):
    for node in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Node)):
        if isinstance(node, Node):
            yield type(node)
            yield from node_types(children_of(node))


def every_state():
    step, size = constant_steps(1.0), 2**20  # Only a large rank order has logs.
    buffers = [jreplay.init(step, size, layout=x, **s) for s in SETUPS.values() for x in LAYOUTS]
    drop_ins = [functions.init(0) for functions in recipes.drop_ins().values()]
    return buffers, drop_ins


def test_the_table_has_every_private_array_of_a_train_state():
    states = jax.eval_shape(every_state), [recipes.learner(name) for name in recipes.LEARNERS]
    used = set()
    for kind in {kind for kind in node_types(states) if not issubclass(kind, Setting)}:
        names = [field.name for field in kind._array_fields.values()]
        listed = next((base.__name__ for base in kind.__mro__ if base.__name__ in PATHS), None)
        paths = PATHS.get(listed, ())
        assert len(paths) == len(names), f"{kind.__name__} has the fields {names}"
        moved = [name for name, path in zip(names, paths, strict=True) if path != name in paths]
        assert not moved, f"{kind.__name__} has changed the order of its fields"
        used.add(listed)
    assert used - {None} == set(PATHS)


def test_a_renamed_field_restores_what_a_release_saved(tmp_path):
    """Renames a field of the ring in a copy of the package, which then opens all three forms."""
    package = shutil.copytree(Path(jreplay.__file__).parent, tmp_path / "jreplay")
    name = Ring._array_fields["tail"].name
    for path in set(package.rglob("*.py")) - {package / "_base" / "paths.py"}:
        path.write_text(re.sub(rf"\b{name}\b", "renamed", path.read_text()))
    program = """
import sys, jreplay, pytest
assert jreplay._stores.ring.Ring._array_fields["tail"].name == "renamed"
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[1]]))
"""
    test = f"{ROOT}/tests/compat/test_release_0_1.py::test_a_column_of_packed_integers"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    command = [sys.executable, "-c", program, test]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
