import contextlib

import pytest

import jreplay
from tests.memory.conftest import storage  # noqa: F401


@pytest.fixture
def new_memory():
    """Returns a function like `Memory`, with `Transitions` by default. All are closed after."""
    with contextlib.ExitStack() as stack:

        def make(capacity=20_000, **options):
            options = {"view": jreplay.Transitions()} | options
            return stack.enter_context(jreplay.Memory(capacity, **options))

        yield make
