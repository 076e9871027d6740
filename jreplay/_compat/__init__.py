"""All that depends on the version of JAX, or on an earlier release of this package."""
