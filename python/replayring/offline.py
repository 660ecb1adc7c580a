"""Moves tables to and from files: safetensors, .npz, Parquet, and the datasets of other libraries.

Each function runs the `replayring` command, which moves a few megabytes at a time. `progress` draws bars on
standard error, by default if that is a terminal.
"""

import inspect
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from ._client import Client
from ._errors import Error, InvalidError, NotFoundError
from ._offline.command import run, server_of, shows_progress
from ._offline.convert import convert, lacking_packages
from ._offline.rows import ragged_axes
from ._table import Table

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "export_lerobot",
    "export_parquet",
    "export_table",
    "import_d3rlpy",
    "import_d4rl",
    "import_file",
    "import_lerobot",
    "import_minari",
    "import_parquet",
    "import_robomimic",
]

_Path = str | os.PathLike[str]
_Fields = str | Sequence[str] | None


class _ImportFlags(TypedDict, total=False):
    """The keywords of `import_file`, which the import of every format takes."""

    fields: _Fields
    capacity: int | None
    overwrite: bool
    one_stream: bool
    timeout: float
    progress: bool | None


def export_table(
    client: Client, name: str, path: _Path, *, overwrite: bool = False, progress: bool | None = None
) -> int:
    """Writes a table to a .safetensors, .npz or .parquet file, and returns the number of rows."""
    return int(run(client, "export", name, path, progress, overwrite=overwrite)["rows"])


def export_parquet(
    client: Client, name: str, path: _Path, *, overwrite: bool = False, progress: bool | None = None
) -> int:
    """As `export_table`, for a file whose name ends in .parquet."""
    if Path(path).suffix.lower() != ".parquet":
        raise InvalidError(f"the file is {os.fspath(path)!r}, want a name that ends in .parquet")
    return export_table(client, name, path, overwrite=overwrite, progress=progress)


def export_lerobot(
    client: Client,
    name: str,
    path: _Path,
    *,
    fps: int,
    task: str | None = None,
    fields: _Fields = None,
    rename: Mapping[str, str] | None = None,
    video: str | None = None,
    names: Mapping[str, Sequence[str]] | None = None,
    robot_type: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> int:
    """Writes a table with episodes as a LeRobot dataset in the folder `path`. Returns the number of rows.

    `task` is the text of every row's task, in place of a string field "task". `rename` gives fields their
    features' names, and `names` labels the values of vectors. Cameras are stored as PNG pictures, unless
    `video` is "av1" or "h264-rgb".
    """
    try:
        from ._offline.lerobot_export import Options, write
        from ._offline.lerobot_features import choose_features
        from ._offline.lerobot_folder import staged
    except ImportError as error:
        raise lacking_packages("lerobot", error) from error
    server_of(client)
    table = client.table(name)
    if not (roles := table._spec.episode_roles):
        raise InvalidError(f"table {name!r} has no episodes, which a LeRobot dataset is made of")
    features = choose_features(table.fields, roles, _listed(fields), rename or {})
    options = Options(fps, features, task, video, robot_type, names or {})
    options.check(table.fields)
    with staged(Path(path).expanduser().resolve(), overwrite) as folder:
        scratch = str(folder.with_name("rows.safetensors"))
        rows = export_table(client, name, scratch, progress=progress)
        write(scratch, folder, options, shows_progress(progress))
    return rows


def import_file(
    client: Client,
    name: str,
    path: _Path,
    *,
    fields: _Fields = None,
    capacity: int | None = None,
    overwrite: bool = False,
    one_stream: bool = False,
    timeout: float = 0,
    progress: bool | None = None,
) -> Table:
    """Appends a safetensors or .npz file to a table, which it makes if there is none.

    `fields` picks the arrays to import. `overwrite` lets the oldest rows go to make room. `one_stream` says
    that the rows of a file without `_stream` follow each other in time. `timeout` is the seconds that an
    append may wait for the table's consumers, which get every imported row.
    """
    flags: dict[str, Any] = {"capacity": capacity, "overwrite": overwrite, "one_stream": one_stream}
    flags |= {"fields": _flag_of(_listed(fields)), "timeout": f"{timeout:f}s"}
    done = run(client, "import", name, path, progress, **flags)
    for unused in done["ignored"]:
        warnings.warn(f"left out {unused}, which table {name!r} does not keep", stacklevel=2)
    for note in done.get("notes", ()):
        warnings.warn(f"table {name!r}: {note}", stacklevel=2)
    return client.table(name)


def import_minari(client: Client, name: str, dataset: Any, **flags: "Unpack[_ImportFlags]") -> Table:
    """Appends a `MinariDataset`, or the one with this folder or local id. Otherwise like `import_file`."""
    return _import_converted(client, name, "minari", dataset, flags)


def import_d4rl(
    client: Client,
    name: str,
    path: _Path,
    *,
    episode_steps: int | None = None,
    **flags: "Unpack[_ImportFlags]",
) -> Table:
    """Appends an HDF5 file in D4RL's layout. Otherwise like `import_file`.

    `episode_steps` is the environment's time limit, for a file that does not mark its truncations.
    """
    return _import_converted(client, name, "hdf5", path, flags, episode_steps=episode_steps)


def import_d3rlpy(client: Client, name: str, path: _Path, **flags: "Unpack[_ImportFlags]") -> Table:
    """Appends an HDF5 file that any release of d3rlpy has dumped. Otherwise like `import_file`."""
    return _import_converted(client, name, "hdf5", path, flags)


def import_robomimic(
    client: Client, name: str, path: _Path, *, filter_key: str | None = None, **flags: "Unpack[_ImportFlags]"
) -> Table:
    """Appends an HDF5 file in robomimic's layout. Otherwise like `import_file`.

    `filter_key` names a list of demonstrations in the file's `mask`, such as "train".
    """
    return _import_converted(client, name, "hdf5", path, flags, filter_key=filter_key)


def import_parquet(
    client: Client,
    name: str,
    path: _Path | Sequence[_Path],
    *,
    stream: str | None = None,
    **flags: "Unpack[_ImportFlags]",
) -> Table:
    """Appends a Parquet file, a folder of them, or a list of either. Otherwise like `import_file`.

    `stream` names a column whose value tells the episodes apart.
    """
    return _import_converted(client, name, "parquet", path, flags, stream=stream)


def import_lerobot(
    client: Client,
    name: str,
    path: _Path,
    *,
    episodes: Iterable[int] | None = None,
    **flags: "Unpack[_ImportFlags]",
) -> Table:
    """Appends a LeRobot dataset, or its `episodes` with these numbers. Otherwise like `import_file`."""
    return _import_converted(client, name, "lerobot", path, flags, episodes=episodes)


def _import_converted(
    client: Client, name: str, kind: str, source: Any, flags: _ImportFlags, **options: Any
) -> Table:
    """Converts a dataset to a scratch file and imports that. Errors name the dataset, not the file.

    `kind` is one of `convert.FORMATS`, whose reader gets the `options`. `import_file` gets the `flags`.
    """
    server_of(client)
    inspect.signature(import_file).bind(client, name, source, **flags)  # refuses a misspelt keyword early
    fields = flags["fields"] = _listed(flags.get("fields"))
    axes = None
    with suppress(NotFoundError):
        axes = ragged_axes(client.table(name).fields)
    with tempfile.TemporaryDirectory(prefix="replayring-") as folder:
        scratch = os.path.join(folder, "rows.safetensors")
        convert(kind, source, scratch, fields, shows_progress(flags.get("progress")), axes, **options)
        try:
            return import_file(client, name, scratch, **flags)
        except Error as error:
            raise type(error)(str(error).replace(scratch, str(getattr(source, "id", source)))) from None


def _listed(fields: _Fields) -> list[str] | None:
    if fields is None:
        return None
    names = [fields] if isinstance(fields, str) else list(fields) if isinstance(fields, Iterable) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise InvalidError(f"fields is {fields!r:.80}, want one or more names")
    return names


def _flag_of(fields: list[str] | None) -> list[str] | None:
    """Escapes commas, at which the command splits a list."""
    return fields and [name.replace(",", "\\,") for name in fields]
