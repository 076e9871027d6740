"""Paths that look remote. These are only checked as strings: nothing is opened or written."""

from pathlib import Path, PureWindowsPath

import pytest

from jreplay._saving.folder import check_path


@pytest.mark.parametrize("to_write", [False, True])
@pytest.mark.parametrize("kind", [str, Path, PureWindowsPath])
@pytest.mark.parametrize("url", ["gs://bucket/run", "S3://bucket", "hdfs://host/run", "gs://"])
def test_a_url_is_refused_in_any_type(url, kind, to_write):
    with pytest.raises(ValueError, match="local or mounted"):
        check_path(kind(url), to_write=to_write)


def test_a_url_made_absolute_is_not_written_to():
    path = Path("gs://bucket/run").absolute()
    with pytest.raises(ValueError, match="remains of gs://"):
        check_path(path, to_write=True)
    assert check_path(path, to_write=False).parts[-3:] == ("gs:", "bucket", "run")


@pytest.mark.parametrize("path", ["/nowhere/s3/run", "/s3/run", "/nowhere/12:30/run", "/no/a:/b"])
def test_similar_local_paths_pass(path):
    assert check_path(path, to_write=True) == Path(path)
