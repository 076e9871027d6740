"""Samplers as a user writes them."""

import jax.numpy as jnp

import jreplay


class Clipped(jreplay.Sampler):
    """Draws in proportion to `max(priority, floor)`."""

    floor: float = 1.0
    beta: float = 0.5
    stratified: bool = True

    def init(self, size):
        return jreplay.SumTree.empty(size)

    def refresh(self, state, position, entries):
        mass = jnp.maximum(entries.priority, self.floor)
        return state.set(position, jnp.where(entries.valid, mass, 0))

    def draw(self, state, key, count):
        return state.draw(key, count, stratified=self.stratified)
