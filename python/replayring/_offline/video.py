"""Finds the frames of a video by their times, and encodes videos, with PyAV."""

import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from .._data.arrays import Array
from .._errors import InvalidError, MalformedError
from .parquet_files import check_downloaded

_SEEK_SECONDS = 2.0  # over a shorter distance, decoding is as quick as seeking
_DEPTH_CODES = 4095  # LeRobot stores depth in 12 bits


class Decoder:
    """Reads one camera's files. It keeps its place, so that frames which follow each other need no seek."""

    def __init__(self, fps: float, info: Mapping[str, Any]) -> None:
        self.tolerance = 0.25 / fps  # far above rounding, and far below the next frame
        self._depth = info if "video.depth_min" in info else None
        self._path: Path | None = None
        self._opened = ExitStack()
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None

    def close(self) -> None:
        self._opened.close()

    def frame_at(self, path: Path, seconds: float) -> Array:
        """Returns RGB as uint8, or depth as uint16 millimetres, with the channels last."""
        try:
            if path != self._path:
                self._open(path)
            if self._frame is None or not -self.tolerance <= seconds - self._frame.time <= _SEEK_SECONDS:
                # Seek to well before it, since the index has the times of decoding, and not of showing.
                self._container.seek(round(max(0, seconds - 1) * av.time_base))
                self._frames = self._container.decode(video=0)
                self._frame = next(self._frames, None)
            while self._frame is not None and self._frame.time < seconds - self.tolerance:
                self._frame = next(self._frames, None)
        except av.FFmpegError as error:
            raise MalformedError(f"cannot read {path} as MP4: {error.strerror}") from error
        if self._frame is None or self._frame.time > seconds + self.tolerance:
            nearest = "it ends before" if self._frame is None else f"the next is at {self._frame.time:.4f} s"
            raise MalformedError(f"{path} has no frame at {seconds:.4f} s: {nearest}")
        if self._depth is None:
            return np.asarray(self._frame.to_ndarray(format="rgb24"))
        return _millimetres(self._frame.to_ndarray(format="gray12le"), self._depth)[..., np.newaxis]

    def _open(self, path: Path) -> None:
        self.close()
        check_downloaded(path)
        # With the format left open, a playlist could name other files, or URLs.
        file = self._opened.enter_context(path.open("rb"))
        self._container = self._opened.enter_context(av.open(file, "r", format="mp4"))
        self._path, self._frame = path, None


def _millimetres(codes: Array, info: Mapping[str, Any]) -> Array:
    near, far, shift = (info[f"video.{key}"] for key in ("depth_min", "depth_max", "shift"))
    part = codes / _DEPTH_CODES
    if info["video.use_log"]:
        metres = (near + shift) * np.exp(part * math.log((far + shift) / (near + shift))) - shift
    else:
        metres = near + part * (far - near)
    return np.asarray(np.rint(metres * 1000).clip(0, 65535), np.uint16)


class Encoding(NamedTuple):
    encoder: str
    encoder_pixels: str
    options: dict[str, str]
    codec: str  # this and `pixels` are what a decoder reports
    pixels: str
    least_side: int = 1  # SVT-AV1 may crash the process on a smaller picture


ENCODINGS = {
    "h264-rgb": Encoding("libx264rgb", "rgb24", {"qp": "0", "preset": "ultrafast"}, "h264", "gbrp"),
    "av1": Encoding("libsvtav1", "yuv420p", {"crf": "30", "preset": "12"}, "av1", "yuv420p", 64),
}


@contextmanager
def _keeping_priority() -> Iterator[None]:
    """Under root, SVT-AV1 makes its caller and its own threads real-time, which starves the whole machine."""
    if sys.platform != "linux":
        yield
        return
    others = {*os.listdir("/proc/self/task")}
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        for thread in 0, *map(int, {*os.listdir("/proc/self/task")} - others):
            with suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread, policy, priority)


class Encoder:
    """Writes one MP4 file. Every second frame is a key frame, since training reads frames in any order."""

    def __init__(self, path: Path, encoding: Encoding, fps: int, height: int, width: int) -> None:
        if encoding.encoder not in av.codecs_available:
            raise InvalidError(f"this PyAV has no {encoding.encoder}; choose another value of video")
        self._container = av.open(str(path.absolute()), "w", format="mp4")
        stream: Any = self._container.add_stream(encoding.encoder, fps, {"g": "2", **encoding.options})
        stream.height, stream.width, stream.pix_fmt = height, width, encoding.encoder_pixels
        self._stream = stream
        self._tick = Fraction(1, fps)
        with _keeping_priority():
            self._container.start_encoding()
        self.frames = 0

    def add(self, pictures: Array) -> None:
        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
            frame.pts, frame.time_base = self.frames, self._tick
            self._container.mux(self._stream.encode(frame))
            self.frames += 1

    def finish(self) -> None:
        self._container.mux(self._stream.encode())

    def close(self) -> None:
        self._container.close()
