"""RGB frames from videos and from encoded images, through PyAV."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

Size = tuple[int, int] | None

_MOST_SKIPPED_SECONDS = 2.0
"""To get further ahead than this, a seek is quicker than decoding."""


@contextlib.contextmanager
def _decoding(name: Any) -> Iterator[None]:
    import av

    try:
        yield
    except (av.FFmpegError, IndexError, StopIteration) as error:
        raise ValueError(f"{name} cannot be decoded ({error}). Download it again.") from error


def _pixels(frame: Any, size: Size) -> np.ndarray:
    if size is None or size == (frame.height, frame.width):
        return frame.to_ndarray(format="rgb24")
    return frame.to_ndarray(format="rgb24", height=size[0], width=size[1], interpolation="AREA")


def decode_image(name: str, data: bytes, size: Size) -> np.ndarray:
    """Returns `uint8[height, width, 3]`."""
    import av

    with _decoding(name), av.open(io.BytesIO(data), "r") as container:
        return _pixels(next(container.decode(video=0)), size)


class Video:
    """An open file, read by time. It is quick at times that rise a little from call to call."""

    def __init__(self, path: Path, size: Size, tolerance: float) -> None:
        import av

        self._path, self._size, self._tolerance = path, size, tolerance
        self._file = path.open("rb")  # FFmpeg would read a colon in the path as a protocol.
        try:
            with _decoding(path):
                self._container = av.open(self._file, "r")
                self._stream = self._container.streams.video[0]
        except BaseException:
            self._file.close()
            raise
        self._frames: Iterator[Any] = iter(())
        self._nearest: Any = None
        self._next: Any = None

    def close(self) -> None:
        self._container.close()
        self._file.close()

    def at(self, time: float) -> np.ndarray:
        """Returns the nearest frame as `uint8[height, width, 3]`, if it is within the tolerance."""
        with _decoding(self._path):
            ahead = np.inf if self._nearest is None else time - self._nearest.time
            if not -self._tolerance < ahead < _MOST_SKIPPED_SECONDS:
                self._seek(time)
            while self._next and abs(self._next.time - time) <= abs(self._nearest.time - time):
                self._nearest, self._next = self._next, next(self._frames, None)
            if self._nearest and abs(self._nearest.time - time) < self._tolerance:
                return _pixels(self._nearest, self._size)
        nearest = (
            f"its nearest is at {self._nearest.time:.3f} s" if self._nearest else "it is short"
        )
        raise ValueError(
            f"{self._path} has no frame at {time:.3f} s: {nearest}. Download it again, or leave "
            "out that episode or camera."
        )

    def _seek(self, time: float) -> None:
        """A key frame may be decoded before frames that are shown earlier, and so lie too late."""
        assert self._stream.time_base is not None
        margin = self._tolerance
        while True:
            target = int(max(time - margin, 0) / self._stream.time_base)
            self._container.seek(target, stream=self._stream)
            self._frames = (x for x in self._container.decode(self._stream) if x.pts is not None)
            self._nearest, self._next = next(self._frames, None), next(self._frames, None)
            if not target or (self._nearest and self._nearest.time < time + self._tolerance):
                return
            margin *= 4
