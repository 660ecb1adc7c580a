"""Rewrites a dataset of transitions as a safetensors file that `replayring import` takes.

The command runs this module for the formats that only Python reads.
"""

import argparse
import errno
import importlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._data.arrays import Columns
from .._data.safetensors import write_header
from .._errors import Error, InvalidError, MalformedError, OutOfSpaceError


def convert_minari(dataset: Any, target: str, progress: bool) -> None:
    _require("minari", "tqdm")
    from .minari import read

    with _reading(getattr(dataset, "id", dataset)):
        _write(target, *read(dataset), progress)


def convert_d4rl(path: Any, target: str, progress: bool, episode_steps: int | None) -> None:
    _require("h5py", "tqdm")
    from .d4rl import open_file, read

    with _reading(path), open_file(path) as file:
        _write(target, *read(file, episode_steps), progress)


def _require(*packages: str) -> None:
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise Error(
                f"this format needs more packages ({error}): "
                f"run {sys.executable} -m pip install 'minari[hdf5]' pillow tqdm"
            ) from error


@contextmanager
def _reading(source: object) -> Iterator[None]:
    """Names the source in an error. h5py, Pillow and Minari report damage by exceptions of any class."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{source}: {error}") from error
    except ImportError as error:  # Minari's message says what to install
        raise Error(f"{source}: {error}") from error
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise OutOfSpaceError(
                f"{source}: no room for a scratch copy; set TMPDIR to a larger disk"
            ) from error
        raise MalformedError(f"{source}: cannot read it: {type(error).__name__}: {error}") from error


def _write(target: str, total: int, chunks: Iterable[Columns], progress: bool) -> None:
    """Writes `total` rows as safetensors. No chunk is empty, and all have the same fields."""
    from tqdm import tqdm

    done = 0
    bar = tqdm(desc="reading", total=total, unit=" rows", disable=not progress)
    with bar, open(target, "wb") as file:
        for chunk in chunks:
            if not done:
                entries = tuple((name, a.dtype, (total, *a.shape[1:])) for name, a in chunk.items())
                header, layout = write_header(entries)
                file.write(header)
            for name, dtype, offset in layout:
                values = np.ascontiguousarray(chunk[name], dtype)
                file.seek(len(header) + offset + done * values[0].nbytes)
                file.write(values.data)
            rows = len(chunk["_stream"])
            done += rows
            bar.update(rows)
    if done != total:
        raise MalformedError(f"it has {done} steps, and its metadata says {total}")
    if not done:
        raise InvalidError("it holds no transitions")


def main() -> None:
    """Prints warnings on standard error, and a refusal on standard output."""
    parser = argparse.ArgumentParser()
    parser.add_argument("format", choices=["minari", "d4rl"])
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("--episode-steps", type=int)
    parser.add_argument("--progress", action="store_true")
    given = parser.parse_args()
    warnings.formatwarning = lambda message, *_, **__: f"replayring: warning: {message}\n"
    try:
        if given.format == "minari":
            convert_minari(given.source, given.target, given.progress)
        else:
            convert_d4rl(given.source, given.target, given.progress, given.episode_steps)
    except Error as error:
        print(str(error).removeprefix(f"{given.source}: "))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(1)


if __name__ == "__main__":
    main()
