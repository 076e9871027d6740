"""Unbiased numbers from random words, so that a draw needs only one call of the generator."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

_DIGIT_BITS = 10


def words(key: jax.Array, *shape: int) -> jax.Array:
    """Returns random uint32 words."""
    return jax.random.bits(key, shape, jnp.uint32)


def rows_of_words(key: jax.Array, rows: int, size: int) -> list[jax.Array]:
    """Returns so many arrays of random words, `uint32[size]`."""
    if jax.random.key_impl(key) != "threefry2x32":
        return list(words(key, rows, size))
    # A round of Threefry makes two words. `bits` folds them into one; a new key keeps both.
    pairs = jax.random.key_data(jax.random.split(key, (-(-rows // 2), size)))
    return [pairs[row // 2, :, row % 2] for row in range(rows)]


def fraction(word: jax.Array) -> jax.Array:
    """Maps a word to a float32 in [0, 1)."""
    return (word >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def below(pair: Sequence[jax.Array] | jax.Array, bound: jax.Array | int) -> jax.Array:
    """Maps two words, `[2, ...]`, to an int32 in [0, bound), or to 0 if the bound is 0.

    This is `floor(r * bound / 2**64)` for the 64-bit number r, so the bias is below 2**-33.
    `jax.random.randint` is off by 2.4% at a bound of 1e8.
    """
    limit = jnp.asarray(bound).astype(jnp.uint32)
    low = pair[0] * limit
    carry = low + _high_product(pair[1], limit) < low
    return (_high_product(pair[0], limit) + carry.astype(jnp.uint32)).astype(jnp.int32)


def geometric(key: jax.Array, rate: jax.Array, bound: jax.Array, most: int) -> jax.Array:
    """Draws int32 numbers k in [0, bound) with chances in proportion to `exp(-rate * k)`.

    `bound[B]` is at most `most`. One float32 could not tell neighbours apart among millions, so
    each digit in base 1,024 gets a word of its own. That is exact because the law has no memory:
    within any span, it is the same law again.
    """
    digits = max(-(-(most - 1).bit_length() // _DIGIT_BITS), 1)
    drawn = jnp.zeros_like(bound)
    for digit, word in enumerate(rows_of_words(key, digits, len(bound))):
        width = 1 << _DIGIT_BITS * (digits - 1 - digit)
        within = jnp.expm1(-rate * bound.astype(jnp.float32))
        spans = (-jnp.log1p(fraction(word) * within) / rate / width).astype(jnp.int32)
        start = width * jnp.clip(spans, 0, jnp.maximum(bound - 1, 0) // width)
        drawn, bound = drawn + start, jnp.minimum(bound - start, width)
    return drawn


def decay_rate(rate: jax.Array) -> jax.Array:
    """Keeps a rate for `geometric` off 0 and infinity, by too little to show in a draw."""
    return jnp.clip(lax.stop_gradient(rate).astype(jnp.float32), 2.0**-60, 80.0)


def _high_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """The upper word of a 64-bit product, from 16-bit halves since x64 may be off."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    left = a_high * b_low + (a_low * b_low >> 16)
    right = a_low * b_high + (left & 0xFFFF)
    return a_high * b_high + (left >> 16) + (right >> 16)
