"""Counts what JAX compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an element whenever JAX lowers a program."""
    seen, is_open = [], True

    def listen(event, seconds, **_):
        if is_open and event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    is_open = False
