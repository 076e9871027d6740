"""The files of a LeRobot dataset: its metadata, and the rows of each episode in its tables.

Version 2.1 has a table for each episode, and a video for each episode and camera. Version 3.0 joins
many episodes in each file, and its metadata says which file, and at what time in it.
"""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

_POINTER = b"version https://git-lfs"
_VERSIONS = "v2.1", "v3.0"


class Clip(NamedTuple):
    """The part of a video that shows one episode, in seconds."""

    path: Path
    start: float = 0.0
    stop: float = np.inf


class Episode(NamedTuple):
    """What the metadata says of an episode."""

    number: int
    length: int
    table: Path
    clips: dict[str, Clip]


def check_file(path: Path) -> Path:
    """Accepts a file that is there, and is not a stand-in for one."""
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing. Download the dataset again, or leave out what needs this file "
            "with episodes= or cameras=."
        )
    with path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, and not the file. Run `git lfs pull`.")
    return path


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in the error of whatever fails to make sense of it."""
    check_file(path)
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OSError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} cannot be read ({cause}). Download it again.") from error


class Metadata:
    """The folder `meta`."""

    def __init__(self, root: Path) -> None:
        self.root, path = root, root / "meta/info.json"
        if not path.exists():
            raise FileNotFoundError(
                f"{root} is not a LeRobot dataset: it has no meta/info.json. Pass the folder of "
                "one that you have downloaded."
            )
        with reading(path):
            self._info = info = json.loads(path.read_bytes())
            self.version = info["codebase_version"]
        if self.version not in _VERSIONS:
            raise ValueError(
                f"{path} has codebase_version {self.version!r}, and jreplay reads "
                f"{' and '.join(_VERSIONS)}. Convert the dataset with LeRobot's scripts."
            )
        with reading(path):
            self.features: dict[str, Any] = dict(info["features"].items())
            self.dtypes = {name: str(feature["dtype"]) for name, feature in self.features.items()}
            if not (fps := float(info["fps"])) > 0:
                raise ValueError(f"fps is {fps}")
            self.period = 1 / fps

    def is_depth(self, camera: str) -> bool:
        feature = self.features[camera]
        facts = (feature.get("info") or {}) | (feature.get("video_info") or {})
        return bool(facts.get("is_depth_map") or facts.get("video.is_depth_map"))

    def episodes(self, videos: list[str]) -> dict[int, Episode]:
        """Returns them by their numbers, in order, with the clips of these cameras."""
        found = (
            self._episodes_of_2(videos) if self.version == "v2.1" else self._episodes_of_3(videos)
        )
        episodes = {episode.number: episode for episode in sorted(found, key=lambda x: x.number)}
        if not episodes:
            raise ValueError(f"{self.root / 'meta'} lists no episodes. Was the recording finished?")
        for video in videos:
            _stretch_clips(video, episodes.values())
        return episodes

    def _path(self, template: str, **numbers: Any) -> Path:
        with reading(self.root / "meta/info.json"):
            path = PurePosixPath(self._info[template].format(**numbers))
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"{template} leads out of the dataset")
        return self.root / path

    def _episodes_of_2(self, videos: list[str]) -> Iterator[Episode]:
        with reading(path := self.root / "meta/episodes.jsonl"):
            lines = filter(bytes.strip, path.read_bytes().splitlines())
            rows = [(int(x["episode_index"]), int(x["length"])) for x in map(json.loads, lines)]
        for number, length in rows:
            chunk = number // (self._info.get("chunks_size") or 1000)
            find = functools.partial(self._path, episode_chunk=chunk, episode_index=number)
            clips = {name: Clip(find("video_path", video_key=name)) for name in videos}
            yield Episode(number, length, find("data_path"), clips)

    def _episodes_of_3(self, videos: list[str]) -> Iterator[Episode]:
        import pyarrow.parquet as pq

        places = ("chunk_index", "file_index")
        names = ["episode_index", "length", *(f"data/{name}" for name in places)]
        times = ("from_timestamp", "to_timestamp")
        names += [f"videos/{video}/{name}" for video in videos for name in places + times]

        @functools.cache
        def find(template: str, chunk: int, file: int, video: str = "") -> Path:
            return self._path(template, chunk_index=chunk, file_index=file, video_key=video)

        for path in sorted(self.root.glob("meta/episodes/*/[!.]*.parquet")):
            with reading(path), pq.ParquetFile(path) as file:
                table = file.read(names)
                rows = list(zip(*(table[name].to_pylist() for name in names), strict=True))
            for number, length, chunk, part, *rest in rows:
                clips = {}
                for i, video in enumerate(videos):
                    *place, start, stop = rest[4 * i : 4 * i + 4]
                    clips[video] = Clip(find("video_path", *map(int, place), video), start, stop)
                yield Episode(number, length, find("data_path", int(chunk), int(part)), clips)


def _stretch_clips(camera: str, episodes: Iterable[Episode]) -> None:
    """Lets each clip last until the next in its video. Some writers end it at its last frame."""
    later: dict[Path, float] = {}
    for episode in sorted(episodes, key=lambda x: -x.clips[camera].start):
        path, start, stop = episode.clips[camera]
        episode.clips[camera] = Clip(path, start, max(stop, later.get(path, np.inf)))
        later[path] = start


class Tables:
    """Reads the rows of episodes. It keeps only a few of the files' row groups at a time."""

    def __init__(self, episodes: list[Episode], columns: list[str], groups_kept: int) -> None:
        import pyarrow.parquet as pq

        self._columns, self._first_row, self._group_starts = columns, {}, {}
        self._group = functools.lru_cache(groups_kept)(self._read_group)
        by_table: dict[Path, list[Episode]] = {}
        for episode in episodes:
            by_table.setdefault(episode.table, []).append(episode)
        for path, own in by_table.items():
            with reading(path), pq.ParquetFile(path) as file:
                if missing := {"episode_index", *columns} - set(file.schema_arrow.names):
                    raise KeyError(min(missing))
                number = np.asarray(file.read(["episode_index"])[0].to_pylist()).ravel()
                sizes = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
            self._group_starts[path] = np.cumsum([0, *sizes])
            runs = np.unique(number, return_index=True, return_counts=True)
            values, first, count = (x.tolist() for x in runs)
            found = dict(zip(values, zip(first, count, strict=True), strict=True))
            for episode in own:
                start, rows = found.get(episode.number, (0, 0))
                if rows != episode.length or (number[start : start + rows] != episode.number).any():
                    raise ValueError(
                        f"{path} should have {episode.length} consecutive rows of episode "
                        f"{episode.number}, but has {rows} in all. Download it again, or leave "
                        "that episode out with episodes=."
                    )
                self._first_row[episode.number] = start

    def _read_group(self, path: Path, number: int) -> Any:
        import pyarrow.parquet as pq

        with reading(path), pq.ParquetFile(path) as file:
            return file.read_row_group(number, self._columns)

    def rows(self, episode: Episode, start: int, stop: int) -> Any:
        """Returns an Arrow table of the episode's frames in this range."""
        import pyarrow as pa

        starts, first = self._group_starts[episode.table], self._first_row[episode.number]
        low, high = np.searchsorted(starts, [first + start, first + stop - 1], side="right") - 1
        table = pa.concat_tables(self._group(episode.table, i) for i in range(low, high + 1))
        return table.slice(first + start - starts[low], stop - start)
