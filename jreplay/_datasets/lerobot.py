"""Steps from the frames of a LeRobot dataset."""

import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jreplay._base import checks
from jreplay._base.records import Step
from jreplay._base.schema import FLAG, Field, field_of
from jreplay._core.buffer import Buffer
from jreplay._datasets.arrow import from_arrow
from jreplay._datasets.columns import as_column, by_part
from jreplay._datasets.finite import NonFinite, check_rewards
from jreplay._datasets.lerobot_files import Episode, Metadata, Tables, check_file
from jreplay._datasets.loader import Into, Recording, Target
from jreplay._datasets.video import Size, Video, decode_image

_OBSERVATION = re.compile(r"observations?([./].*)?|state")
_ACTION = re.compile(r"actions?([./].*)?")
_REWARDS = "next.reward", "reward", "rewards"
_NUMBER = re.compile(r"bool|u?int\d+|float\d+")


def from_lerobot(
    path: str | os.PathLike[str],
    *,
    episodes: Iterable[int] | None = None,
    cameras: str | Iterable[str] | None = None,
    image_size: int | tuple[int, int] | None = None,
    exclude: str | Iterable[str] = (),
    into: Into | None = None,
    **init_options: Any,
) -> Buffer | Into:
    """Returns a buffer with a `Step` for every frame of a LeRobot dataset of version 2.1 or 3.0.

    `obs` is a dict of the cameras, as `uint8[height, width, 3]`, and of the other observations,
    under LeRobot's names. `extras` has the remaining numbers, such as `task_index`. LeRobot stores
    no final observation, so an episode's last step has its own `obs` as `next_obs`. That step is
    terminated if the dataset has rewards and `next.done` says so, and is otherwise truncated.
    It needs the extra `lerobot`.

    Args:
        path: The folder that holds `meta/info.json`.
        episodes: The numbers of those to load, in this order. All by default.
        cameras: Those to load, as `"observation.images.top"` or as `"top"`. All by default.
        image_size: Scales every image to this `(height, width)`, or to a square.
        exclude: Other features to leave out, by their full names.
        into: As in `from_arrays`.
        **init_options: As in `from_arrays`.

    Examples:
        >>> view = jreplay.Chunks(16, history=2)
        >>> buffer = jreplay.from_lerobot("data/pusht", image_size=96, view=view)  # doctest: +SKIP
    """
    if not all(map(importlib.util.find_spec, ("av", "pyarrow"))):
        raise ImportError('from_lerobot needs PyAV and PyArrow: pip install "jreplay[lerobot]".')
    target, size = Target(init_options, into), _check_size(image_size)
    metadata = Metadata(checks.local_path("path", path))
    excluded = _check_names("exclude", exclude, list(metadata.features))
    cameras = _check_cameras(cameras, excluded, metadata)
    listed = metadata.episodes([name for name in cameras if metadata.dtypes[name] == "video"])
    numbers = [
        x for x, dtype in metadata.dtypes.items() if _NUMBER.fullmatch(dtype) and x not in excluded
    ]
    chosen = _check_episodes(episodes, listed)
    frames = _Frames(metadata, chosen, numbers, cameras, size, math.prod(target.streams))
    with contextlib.closing(frames):
        return target.load(frames.recording())


def _check_size(size: Any) -> Size:
    if size is None:
        return None
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"image_size must be (height, width) or one number, got {size!r}.")
    height, width = (checks.whole_number("image_size", side, most=2**14) for side in sides)
    return height, width


def _check_names(option: str, given: Any, known: list[str]) -> list[str]:
    """Accepts features by their full names, or by last words that no other has."""
    checks.instance(option, given, Iterable, "a name or a list of names")
    names: list[str] = []
    for name in [given] if isinstance(given, str) else given:
        found = [name] if name in known else [x for x in known if x.endswith(f".{name}")]
        if len(found) != 1:
            raise ValueError(f"{option} names {name!r}, which is not one of the dataset's {known}.")
        names += found
    return list(dict.fromkeys(names))


def _check_cameras(cameras: Any, excluded: list[str], metadata: Metadata) -> list[str]:
    known = [name for name, dtype in metadata.dtypes.items() if dtype in ("video", "image")]
    cameras = known if cameras is None else _check_names("cameras", cameras, known)
    cameras = [name for name in cameras if name not in excluded]
    if depth := next(filter(metadata.is_depth, cameras), None):
        colour = [name for name in cameras if not metadata.is_depth(name)]
        raise ValueError(
            f"{depth} is a depth map, which jreplay cannot read. Pass cameras={colour}."
        )
    return cameras


def _check_episodes(numbers: Any, listed: dict[int, Episode]) -> list[Episode]:
    checks.instance("episodes", numbers, Iterable | None, "a list of numbers, such as range(10)")
    chosen = {}
    for number in listed if numbers is None else numbers:
        number = checks.whole_number("Each of episodes", number, least=0)
        if number not in listed or number in chosen:
            raise ValueError(
                f"episodes names {number}, which is not in the dataset or comes twice. The dataset "
                f"has {len(listed)}, from {min(listed)} to {max(listed)}."
            )
        chosen[number] = listed[number]
    if not (episodes := [episode for episode in chosen.values() if episode.length]):
        raise ValueError("episodes names no episode that has a frame.")
    return episodes


class _Frames:
    """The frames of the chosen episodes, end to end."""

    def __init__(
        self,
        metadata: Metadata,
        episodes: list[Episode],
        numbers: list[str],
        cameras: list[str],
        size: Size,
        streams: int,
    ) -> None:
        self._metadata, self._episodes, self._size = metadata, episodes, size
        self._numbers, self._cameras = numbers, cameras
        self._obs = [*cameras, *filter(_OBSERVATION.fullmatch, numbers)]
        self._actions = list(filter(_ACTION.fullmatch, numbers))
        self._reward = next((name for name in _REWARDS if name in numbers), None)
        if not self._obs or not self._actions:
            raise ValueError(
                f"The dataset needs a feature named action, and a camera or one named observation. "
                f"It has {[*cameras, *numbers]}."
            )
        images = [name for name in cameras if metadata.dtypes[name] == "image"]
        columns = dict.fromkeys([*numbers, *images, *["timestamp"] * (images != cameras)])
        self._tables = Tables(episodes, list(columns), groups_kept=streams + 1)
        for path in dict.fromkeys(clip.path for x in episodes for clip in x.clips.values()):
            check_file(path)
        self._starts = np.cumsum([0, *(episode.length for episode in episodes)])
        self._videos: dict[tuple[int, str], Video] = {}
        self._non_finite, self._fields = NonFinite(), dict[str, Field]()

    def close(self, episode: Episode | None = None) -> None:
        """Closes the videos of one episode, or of all."""
        for key in [key for key in self._videos if episode is None or key[0] == episode.number]:
            self._videos.pop(key).close()

    def recording(self) -> Recording:
        first = self._features(self._episodes[0], np.zeros(1, int))
        self._fields = {name: field_of(name, values[0]) for name, values in first.items()}
        steps = self._read(np.zeros(1, int))
        fields = jax.tree.map(lambda leaf: field_of("step", leaf[0]), steps)
        ends = np.zeros(self._starts[-1], bool)
        ends[self._starts[1:] - 1] = True
        fields = fields.replace(terminated=FLAG, truncated=FLAG)
        return Recording(fields, len(ends), self._read, self._non_finite, ends)

    def _read(self, rows: np.ndarray) -> Step:
        parts = [(self._episodes[i], frames) for i, frames in by_part(self._starts, rows)]
        pieces = [self._steps(episode, frames) for episode, frames in parts]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)

    def _steps(self, episode: Episode, frames: np.ndarray) -> Step:
        is_last = frames == episode.length - 1
        needed, place = np.unique([frames, frames + ~is_last], return_inverse=True)
        own, following = place.reshape(2, -1)
        features = self._features(episode, needed)
        now = {name: values[own] for name, values in features.items()}
        next_obs = {name: features[name][following] for name in self._obs}
        if is_last[-1]:
            self.close(episode)

        def where(i: int) -> str:
            return f"frame {frames[i]} of episode {episode.number}"

        for name in (*self._obs, *self._actions):
            self._non_finite.check(name, now[name], where)
        reward, terminated = np.zeros(len(frames), np.float32), np.zeros_like(is_last)
        if self._reward:
            check_rewards(self._reward, reward := now.pop(self._reward).astype(np.float32), where)
            terminated = (
                is_last & (now.get("next.done", 0) != 0) & (now.get("next.truncated", 0) == 0)
            )
        obs, actions = ({x: now.pop(x) for x in names} for names in (self._obs, self._actions))
        return Step(
            obs=obs,
            action=actions if len(actions) > 1 else actions[self._actions[0]],
            reward=reward,
            next_obs=next_obs,
            terminated=terminated,
            truncated=is_last & ~terminated,
            extras=now,
        )

    def _features(self, episode: Episode, frames: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the features of these rising frames, as they will be stored."""
        table, rows = self._tables.rows(episode, frames[0], frames[-1] + 1), frames - frames[0]

        def numbers(name: str) -> np.ndarray:
            label = f"{name} in {episode.table}"
            values = as_column(label, from_arrow(label, table[name])).take(rows)
            is_vector = name in self._obs or name in self._actions
            # LeRobot writes a feature of shape [1] now as a number, and now as a list.
            if values.size == len(rows):
                values = values.reshape((-1, 1) if is_vector and values.dtype.kind == "f" else -1)
            return values

        features = {name: numbers(name) for name in self._numbers}
        for camera in self._cameras:
            if camera in episode.clips:
                images = self._video_frames(episode, camera, numbers("timestamp").astype(float))
            else:
                images = [
                    self._image(episode, camera, table[camera][i].as_py()) for i in rows.tolist()
                ]
            features[camera] = np.stack(images)
        return {name: self._stored(episode, name, values) for name, values in features.items()}

    def _stored(self, episode: Episode, name: str, values: np.ndarray) -> np.ndarray:
        if (field := self._fields.get(name)) is None:
            return values
        source = episode.clips[name].path if name in episode.clips else episode.table
        if values.shape[1:] != field.shape:
            raise ValueError(
                f"{name} has shape {values.shape[1:]} in {source}, but {field.shape} in the first "
                "episode. Pass image_size, or leave it out with exclude=."
            )
        return field.check(f"{name} in {source}", values)

    def _video_frames(self, episode: Episode, camera: str, times: np.ndarray) -> list[np.ndarray]:
        clip, tolerance = episode.clips[camera], self._metadata.period / 2
        if not (clip.start + times < clip.stop - tolerance).all():
            raise ValueError(
                f"{clip.path} has only {clip.stop - clip.start:.3f} s of episode {episode.number}, "
                f"which has a frame at {times.max():.3f} s. Leave out that episode or camera."
            )
        if (key := (episode.number, camera)) not in self._videos:
            self._videos[key] = Video(clip.path, self._size, tolerance)
        return [self._videos[key].at(clip.start + time) for time in times.tolist()]

    def _image(self, episode: Episode, camera: str, image: Any) -> np.ndarray:
        name = f"{camera} in {episode.table}"
        if not isinstance(image, dict) or not image.get("bytes"):
            raise ValueError(f"{name} has no encoded image. Leave that camera out with cameras=.")
        return decode_image(name, image["bytes"], self._size)
