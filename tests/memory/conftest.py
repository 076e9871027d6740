import itertools

import pytest


@pytest.fixture(params=["directory", "compress"])
def storage(request, tmp_path):
    """Returns a function that gives the options of one more memory with this kind of storage."""
    folders = (tmp_path / f"work-{i}" for i in itertools.count())
    if request.param == "compress":
        return lambda: {"compress": True}
    return lambda: {"directory": next(folders)}
