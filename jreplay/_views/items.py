"""The view of independent items."""

import jax

from jreplay._base.pytree import PyTree
from jreplay._stores.base import Store
from jreplay._stores.eviction import Rule
from jreplay._stores.table import Table
from jreplay._views.base import View


class Items(View):
    """Stores any pytree and gives it back as it was, with leaves `[B, ...]`. The default view.

    Examples:
        >>> buffer = jreplay.init({"x": jnp.zeros(3)}, 100, view=jreplay.Items())
        >>> buffer = jreplay.add(buffer, {"x": jnp.ones(3)})
        >>> jreplay.sample(buffer, key, 8).data["x"].shape
        (8, 3)
    """

    def _store(self, fields: PyTree, streams: int, slots: int, rule: Rule) -> Table:
        return Table.empty(fields, streams, slots, rule)

    def _read(self, store: Store, position: jax.Array, key: jax.Array) -> PyTree:
        assert isinstance(store, Table)
        return store.columns.read(position)

    def _rows(self, store: Store, position: jax.Array) -> jax.Array:
        return position
