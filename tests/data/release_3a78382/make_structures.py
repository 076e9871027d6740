"""Wrote `flattened.pickle.gz`. Run it only with the released commit, as `make.py` says."""

import pickle

import jax

from tests.data.release_3a78382 import make, recipes

drop_ins = recipes.drop_ins()
state = {
    "buffers": {name: make.filled(name) for name in (*recipes.BUFFERS, "reservoir")},
    "drop_ins": {name: make.drop_in_state(name, drop_ins[name]) for name in drop_ins},
    "learners": {name: recipes.learn(recipes.learner(name), name) for name in recipes.LEARNERS},
}
make.write("flattened.pickle", pickle.dumps(jax.tree.flatten(jax.device_get(state))))
