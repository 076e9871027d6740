"""A checkpoint's folder: its manifest, and replacing it in one step.

    jreplay-checkpoint.json      names the data folder, and holds every checksum
    jreplay-data-5f3a09c1/       complete, and never changed again
    jreplay-data-b27e44d0/       being written, or left by a save that was killed

Renaming a new manifest over the old one is the commit. Until then the old data is not touched.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jreplay._base import checks
from jreplay._base.stored import read_json
from jreplay._saving.structure import Json

VERSION = 1
MANIFEST = "jreplay-checkpoint.json"
_FORMAT = "jreplay checkpoint"
_DRAFT = MANIFEST + ".new"
_DATA = re.compile(r"jreplay-data-[0-9a-f]{8}")
_FROM_THE_SYSTEM = ("lost+found", ".DS_Store")
# A `Path` keeps one slash of "gs://". A single letter before the colon is a drive of Windows.
_OBJECT_STORES = ("gs", "s3", "az", "hf")


def check_path(path: Any, *, to_write: bool) -> Path:
    """Accepts a path of the file system, and makes it absolute as Orbax needs it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a str or a Path, got a {type(path).__name__}. It is the first argument."
        )
    root = checks.local_path("path", path)
    _check_local(root, to_write)
    # Orbax turns a backslash into a slash, and finds what it wrote with an unescaped glob.
    for character in "\\[" if to_write else "\\":
        if character in root.as_posix():
            raise ValueError(
                f'path must not contain "{character}", which Orbax misreads, but it leads to '
                f"{root}. Rename that folder or choose another."
            )
    return root


def _check_local(root: Path, to_write: bool) -> None:
    for store in _OBJECT_STORES:
        if root.parts[:2] == ("/", store):
            raise ValueError(
                f"path must not be under /{store}/, which Orbax takes for {store}://, but it leads "
                f"to {root}. Choose another folder, or mount this one elsewhere."
            )
        if to_write and f"{store}:" in root.parts:
            raise ValueError(
                f"path must name a folder on a local or mounted file system, but {root} has the "
                f"remains of {store}:// in it. Mount the bucket, and pass the path of the mount."
            )


def damaged(root: Path, cause: str) -> ValueError:
    """The error for a checkpoint that is not as it was saved."""
    return ValueError(f"The checkpoint at {root} is damaged: {cause}.")


def data_folder(root: Path, token: int) -> Path:
    """The folder of one save's parts."""
    return root / f"jreplay-data-{token:08x}"


def read_manifest(root: Path) -> Json:
    """Returns the verified manifest, or says why there is none."""
    if not root.exists():
        raise FileNotFoundError(f"There is no checkpoint at {root}: the folder does not exist.")
    if not root.is_dir():
        raise NotADirectoryError(f"{root} is a file, not a jreplay checkpoint, which is a folder.")
    if not (root / MANIFEST).exists():
        cause = " Its first save did not finish, or the file was lost." if _data_in(root) else ""
        raise FileNotFoundError(f"{root} is not a jreplay checkpoint: it has no {MANIFEST}.{cause}")
    try:
        manifest = read_json(root / MANIFEST)
    except ValueError as error:
        raise damaged(root, f"{MANIFEST} {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise ValueError(f"{root} is damaged, or is not a jreplay checkpoint: see its {MANIFEST}.")
    if version := _newer_version(manifest):
        raise ValueError(
            f"The checkpoint at {root} has format version {version}, which is newer than this "
            f"jreplay's {VERSION}. Upgrade jreplay."
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        raise damaged(root, f"{MANIFEST} does not match its checksum")
    if not _DATA.fullmatch(str(manifest.get("data"))):
        raise damaged(root, f"{MANIFEST} names no data folder")
    return manifest


def _newer_version(manifest: Any) -> int | None:
    version = manifest.get("version") if isinstance(manifest, dict) else None
    return version if isinstance(version, int) and version > VERSION else None


def _digest(manifest: Json) -> str:
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _data_in(root: Path) -> list[Path]:
    return [path for path in root.iterdir() if _DATA.fullmatch(path.name)]


@contextlib.contextmanager
def locked(root: Path, *, to_write: bool) -> Iterator[None]:
    """Makes a save wait for other saves and loads, whose data it would delete.

    The system frees the lock of a killed process. Not every file system has locks.
    """
    with contextlib.ExitStack() as undo:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                handle = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
                undo.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
                undo.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # A fork would keep it.
        yield


@contextlib.contextmanager
def saving(root: Path) -> Iterator[int]:
    """Yields the token of a new data folder. Afterwards only the committed one is left."""
    if root.exists() and not root.is_dir():
        raise FileExistsError(f"{root} is a file, not a checkpoint. Choose another path.")
    root.mkdir(parents=True, exist_ok=True)
    with locked(root, to_write=True):
        _check_ours(root)
        _sweep(root)
        try:
            while data_folder(root, token := secrets.randbits(32)).exists():
                pass
            data_folder(root, token).mkdir()
            yield token
        finally:
            _sweep(root)


def _check_ours(root: Path) -> None:
    """Accepts a checkpoint, even a damaged one, and a folder with nothing else in it."""
    harmless = {_DRAFT, *_FROM_THE_SYSTEM, *(path.name for path in _data_in(root))}
    others = sorted(set(os.listdir(root)) - harmless)
    if MANIFEST in others and (
        _data_in(root) or _FORMAT.encode() in (root / MANIFEST).read_bytes()
    ):
        with contextlib.suppress(ValueError):
            if version := _newer_version(read_json(root / MANIFEST)):
                raise FileExistsError(
                    f"{root} has format version {version}, from a newer jreplay, and save will "
                    "not replace it. Upgrade jreplay, or choose another path."
                )
        return
    if others:
        raise FileExistsError(
            f"{root} is not a checkpoint, and save will not replace it: it holds {others[0]}. "
            "Choose a new or empty folder."
        )


def _sweep(root: Path) -> None:
    """Deletes the data that the manifest does not name. In doubt, deletes nothing."""
    with contextlib.suppress(OSError, ValueError):
        current = read_manifest(root)["data"] if MANIFEST in os.listdir(root) else None
        for path in _data_in(root):
            if path.name != current:
                shutil.rmtree(path, ignore_errors=True)
        (root / _DRAFT).unlink(missing_ok=True)


def commit(data: Path, content: Json) -> None:
    """Makes this data the checkpoint, once all of it is on the disk."""
    root = data.parent
    manifest = {"format": _FORMAT, "version": VERSION, "data": data.name} | content
    (root / _DRAFT).write_text(json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1))
    for path in (*data.rglob("*"), data, root / _DRAFT, root):
        _sync(path)
    os.replace(root / _DRAFT, root / MANIFEST)
    _sync(root)


def _sync(path: Path) -> None:
    # Some systems cannot sync a folder, and Windows syncs only what is open for writing.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
