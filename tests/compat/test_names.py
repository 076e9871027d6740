"""A pickle may hold any public function or class, under the module that a release had it in.

Each line of public_names.txt has such a module, and the names that d90e89f or 3a78382 took from it.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import jreplay
from jreplay import dqn, flashbax

LINES = Path(__file__).with_name("public_names.txt").read_text().splitlines()
DROP_IN = [flashbax, *(x for x in vars(flashbax.buffers).values() if hasattr(x, "__all__"))]
PUBLIC = {"_learning": [dqn], "_dropin": DROP_IN}


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_a_public_name_is_found_where_a_release_had_it(line):
    module, *names = line.split()
    homes = PUBLIC.get(module.split(".")[0], [jreplay])
    for name in names:
        (wanted,) = {getattr(home, name) for home in homes if name in home.__all__}
        assert pickle.loads(f"cjreplay.{module}\n{name}\n.".encode()) is wanted


def test_a_pickle_may_be_the_first_to_import_jreplay():
    program = r"import pickle; print(pickle.loads(b'cjreplay._io.checkpoint.verbs\nsave\n.'))"
    root = Path(jreplay.__file__).parents[1]
    assert b"function save" in subprocess.check_output([sys.executable, "-c", program], cwd=root)
