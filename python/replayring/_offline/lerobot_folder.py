"""Makes a LeRobot dataset's folder appear whole or not at all."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._errors import ConflictError, InvalidError, OutOfSpaceError
from .lerobot_meta import INFO

_PARTS = {"meta", "data", "videos", "images"}


def _check_vacant(path: Path, overwrite: bool) -> None:
    """Allows no folder, an empty one, or with `overwrite` one that holds a dataset and nothing else."""
    if path.exists() and not path.is_dir():
        raise InvalidError(f"{path} exists, and is not a folder")
    held = {entry.name for entry in path.iterdir()} if path.exists() else set()
    if held and not overwrite:
        raise ConflictError(f"{path} exists; choose another name, or allow overwrite")
    if others := held - _PARTS:
        raise ConflictError(f"{path} holds {', '.join(sorted(others)[:5])}, which overwrite would delete")
    if held and not (path / INFO).exists():
        raise ConflictError(f"{path} holds no dataset, so overwrite does not replace it")


@contextmanager
def staged(path: Path, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder, which then takes the place of `path`. Files beside it are scratch."""
    _check_vacant(path, overwrite)
    with _writing(path), tempfile.TemporaryDirectory(".part", ".replayring-", path.parent) as scratch:
        # The old dataset waits outside the scratch folder, so that no failure can delete it.
        new, old = Path(scratch, "new"), Path(f"{scratch}.old")
        new.mkdir(0o700)
        yield new
        for each in (*new.rglob("*"), new):
            _sync(each)
        _check_vacant(path, overwrite)
        try:
            if path.exists():
                path.rename(old)
            new.rename(path)
        finally:
            if old.exists() and new.exists():
                old.rename(path)
        _sync(path.parent)
        if old.exists():
            old.rename(new)  # to be deleted with the scratch


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = OutOfSpaceError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InvalidError
        raise kind(f"cannot write {path}: {error.strerror or error}") from error


def _sync(path: Path) -> None:
    with suppress(*([OSError] if path.is_dir() else [])):  # not every system can sync a folder
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
