"""The programs of docs/environments.md."""

import jax
import jax.numpy as jnp

import jreplay
from tests.test_docs import BLOCK, ROOT


def recipe_with(words):
    """Returns the one block of the page that has these words."""
    blocks = BLOCK.findall((ROOT / "docs/environments.md").read_text())
    (recipe,) = [block for block in blocks if words in block]
    return recipe


def run(recipe):
    """Returns the names that it defines."""
    page = {"jax": jax, "jnp": jnp, "jreplay": jreplay}
    exec(recipe, page)
    return page
