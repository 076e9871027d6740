"""A checkpoint's folder: its manifest, and replacing it in one step.

    jreplay-checkpoint.json      names the last save, and holds the checksums of its indexes
    jreplay-data-5f3a09c1/       an earlier save, of which only the segments still in use are left
    jreplay-data-b27e44d0/       the last save: its indexes, and the segments that it added

No file is ever changed. Renaming a new manifest over the old one is the commit, and only after that
is anything deleted that the old one needs.
"""

import collections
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
from jreplay._saving.index import Index, data_folder, digest_of, index_file
from jreplay._saving.segments import file_of
from jreplay._saving.structure import Json

VERSION = 2
MANIFEST = "jreplay-checkpoint.json"
_FORMAT = "jreplay checkpoint"
_DRAFT = MANIFEST + ".new"
_DATA = re.compile(r"jreplay-data-[0-9a-f]{8}")
# A `Path` keeps one slash of "gs://". A single letter before the colon is a drive of Windows.
_OBJECT_STORES = ("gs", "s3", "az", "hf")
_LOCKS: set[int] = set()


def check_path(path: Any, *, to_write: bool) -> Path:
    """Accepts a path of the file system, and makes it absolute."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a str or a Path, got a {type(path).__name__}. It is the first argument."
        )
    root = checks.local_path("path", path)
    if "\\" in root.as_posix():
        raise ValueError(
            f"path must not contain a backslash, which TensorStore takes for a slash, but it leads "
            f"to {root}. Rename that folder or choose another."
        )
    for store in _OBJECT_STORES if to_write else ():
        if f"{store}:" in root.parts:
            raise ValueError(
                f"path must name a folder on a local or mounted file system, but {root} has the "
                f"remains of {store}:// in it. Mount the bucket, and pass the path of the mount."
            )
    return root


def damaged(root: Path, cause: str) -> ValueError:
    """The error for a checkpoint that is not as it was saved."""
    return ValueError(f"The checkpoint at {root} is damaged: {cause}.")


def read_indexes(root: Path, manifest: Json, only: int | None = None) -> list[Index]:
    """Returns the verified index of every process that took part in the save, or of `only` one."""
    indexes = []
    for process, digest in enumerate(manifest["indexes"]):
        path = index_file(root / manifest["data"], process)
        try:
            indexes += [Index.read(path, digest)] if only in (None, process) else []
        except ValueError as error:
            raise damaged(root, f"{path.name} {error}") from error
    return indexes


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
                _LOCKS.add(handle)
                undo.callback(_LOCKS.discard, handle)
                fcntl.flock(handle, fcntl.LOCK_EX if to_write else fcntl.LOCK_SH)
        yield


def _drop_inherited_locks() -> None:
    """A forked child would keep a lock for as long as it lives, even if its parent was killed."""
    for handle in _LOCKS:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), handle)
    _LOCKS.clear()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextlib.contextmanager
def saving(root: Path) -> Iterator[int]:
    """Yields the token of a new data folder. Afterwards only what is committed is left."""
    if root.exists() and not root.is_dir():
        raise FileExistsError(f"{root} is a file, not a checkpoint. Choose another path.")
    root.mkdir(parents=True, exist_ok=True)
    with locked(root, to_write=True):
        _check_replaceable(root)
        try:
            if (root / _DRAFT).exists():  # A save was killed, and its files take room.
                _sweep(root)
            (root / _DRAFT).touch()
            while data_folder(root, token := secrets.randbits(32)).exists():
                pass
            data_folder(root, token).mkdir()
            yield token
        finally:
            _sweep(root)


def _check_replaceable(root: Path) -> None:
    """Accepts a checkpoint, even a damaged one. Files under other names are never touched."""
    if not (root / MANIFEST).exists():
        return
    if not _data_in(root) and _FORMAT.encode() not in (root / MANIFEST).read_bytes():
        raise FileExistsError(
            f"{root} is not a checkpoint, but has a file {MANIFEST}, which save will not replace. "
            "Choose another folder."
        )
    with contextlib.suppress(ValueError):
        if version := _newer_version(read_json(root / MANIFEST)):
            raise FileExistsError(
                f"{root} has format version {version}, from a newer jreplay, and save will "
                "not replace it. Upgrade jreplay, or choose another path."
            )


def _sweep(root: Path) -> None:
    """Deletes the data that the manifest does not need. In doubt, deletes nothing."""
    with contextlib.suppress(OSError, ValueError):
        manifest = read_manifest(root) if MANIFEST in os.listdir(root) else {"data": None}
        needed: dict[Path, set[str]] = collections.defaultdict(lambda: {".zarray"})
        for index in read_indexes(root, manifest) if "indexes" in manifest else ():
            for blocks, number in index.places(root):
                needed[blocks].add(file_of(blocks, number).name)
        for data in _data_in(root):
            if data.name != manifest["data"]:
                _keep_only(data, needed)
        (root / _DRAFT).unlink(missing_ok=True)


def _keep_only(data: Path, needed: dict[Path, set[str]]) -> None:
    if not any(blocks.parent == data for blocks in needed):
        return shutil.rmtree(data, ignore_errors=True)
    for path in data.iterdir():
        if path in needed:
            for name in set(os.listdir(path)) - needed[path]:
                (path / name).unlink()
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def commit(data: Path, content: Json, processes: int) -> None:
    """Makes this save the checkpoint, once all of it is on the disk. Its segments already are."""
    root, indexes = data.parent, [index_file(data, process) for process in range(processes)]
    manifest = {"format": _FORMAT, "version": VERSION, "data": data.name} | content
    manifest["indexes"] = [digest_of(path.read_bytes()) for path in indexes]
    (root / _DRAFT).write_text(json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1))
    for path in (*data.glob("blocks-*"), data, root / _DRAFT, root):
        sync(path)
    os.replace(root / _DRAFT, root / MANIFEST)
    sync(root)


def sync(path: Path) -> None:
    """Returns once the file, or the names in the folder, are on the disk."""
    # Some systems cannot sync a folder, and Windows syncs only what is open for writing.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
