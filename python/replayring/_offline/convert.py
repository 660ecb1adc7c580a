"""Rewrites a dataset as a safetensors file that `replayring import` takes.

The command runs this module for the formats that only Python reads.
"""

import argparse
import errno
import importlib
import inspect
import json
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from .._errors import Error, InvalidError, MalformedError, OutOfSpaceError
from .rows import write

# What to install for each format. A format is a module of this package, whose
# `read(source, fields, **options)` is a context manager that gives `Rows`.
FORMATS = {
    "minari": "'minari[hdf5]' pillow tqdm",
    "hdf5": "h5py tqdm",
    "imitation": "tqdm",
    "parquet": "pyarrow pillow tqdm",
    "lerobot": "av pyarrow pillow tqdm",
}


def convert(
    kind: str,
    source: Any,
    target: str,
    fields: Sequence[str] | None,
    progress: bool,
    axes: Mapping[str, str] | None,
    **options: Any,
) -> None:
    """`axes` has the axis of each ragged field of the table that gets the rows, or is None if it is new."""
    with _reading(getattr(source, "id", source), kind):
        read = importlib.import_module(f".{kind}", __package__).read
        given = {name: value for name, value in options.items() if value is not None}
        takes = inspect.signature(read).parameters.keys()
        if "axes" in takes:
            given["axes"] = axes
        if unknown := sorted(given.keys() - takes):
            raise InvalidError(f"its format, {kind}, takes no --{unknown[0].replace('_', '-')}")
        with read(source, fields, **given) as rows:
            write(target, rows, progress)


def format_of(source: str) -> str:
    """Tells the format of a path, or of what may be a Minari id."""
    path = Path(source)
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4)
        return "parquet" if start == b"PAR1" else "imitation" if start.startswith(b"PK") else "hdf5"
    if (path / "meta/info.json").exists():
        return "lerobot"
    # Minari may keep its episodes as Parquet too.
    is_minari = any((path / folder / "metadata.json").exists() for folder in (".", "data"))
    return "parquet" if not is_minari and any(path.rglob("*.parquet")) else "minari"


def lacking_packages(kind: str, cause: ImportError) -> Error:
    return Error(
        f"this format needs more packages ({cause}): run {sys.executable} -m pip install {FORMATS[kind]}"
    )


@contextmanager
def _reading(source: object, kind: str) -> Iterator[None]:
    """Names the source in an error. h5py, Pillow and Minari report damage by exceptions of any class."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{source}: {error}") from error
    except ImportError as error:
        raise Error(f"{source}: {lacking_packages(kind, error)}") from error
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise OutOfSpaceError(
                f"{source}: no room for a scratch copy; set TMPDIR to a larger disk"
            ) from error
        raise MalformedError(f"{source}: cannot read it: {type(error).__name__}: {error}") from error


def main() -> None:
    """Prints the warnings, and any refusal, as JSON."""
    parser = argparse.ArgumentParser()
    parser.add_argument("source")
    parser.add_argument("target")
    parser.add_argument("options", type=json.loads, help="the keywords of convert")
    given, refusal = parser.parse_args(), ""
    with warnings.catch_warnings(record=True) as said, redirect_stdout(sys.stderr):
        try:
            convert(format_of(given.source), given.source, given.target, **given.options)
        except Error as error:
            refusal = str(error).removeprefix(f"{given.source}: ")
        except KeyboardInterrupt:
            sys.exit(1)
    print(json.dumps({"refusal": refusal, "notes": [str(each.message) for each in said]}))


if __name__ == "__main__":
    main()
