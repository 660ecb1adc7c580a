"""Reads the fields of Parquet files that have the same columns, a few megabytes at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._data.keys import column_name, field_name
from .._errors import InvalidError, MalformedError
from .._fields import APPEND_EXTRAS, HAS
from .arrow import Leaf, find_leaves
from .rows import CHUNK_BYTES

_RESERVED = (*APPEND_EXTRAS, "_id", "_group", "_version", "_probability", "_weight", "_lease")
_READ_BYTES = 1 << 20  # without such a buffer, pyarrow reads a whole row group's column at once


class Files:
    """`leaves` has every field that the first file offers. Call `choose`, and then `chunks`."""

    def __init__(self, paths: Sequence[Path], name_files: bool) -> None:
        self._paths, self._name_files = paths, name_files
        with self._open(paths[0]) as file:
            self.schema = file.schema_arrow
        self.leaves = _leaves_of(self.schema)
        self.rows = 0

    def choose(self, names: Collection[str], ragged: Collection[str] | None) -> None:
        """Checks these fields in every file, and finds their shapes. A table may say which are `ragged`."""
        self.leaves = {name: self.leaves[name] for name in names}
        if unfit := [f"the column {x.path!r} {why}" for x in self.leaves.values() if (why := x.unfit())]:
            raise InvalidError(
                f"{'; '.join(unfit)}: a table cannot hold that, so pick the others with fields"
            )
        unsized = [leaf for leaf in self.leaves.values() if leaf.needs_survey]
        for path in self._paths:
            with self._open(path) as file:
                self.rows += file.metadata.num_rows
                self._compare(_leaves_of(file.schema_arrow))
                for first_row, batch in _batches(file, unsized) if unsized else ():
                    for leaf in unsized:
                        leaf.survey(batch, first_row)
        for name, leaf in self.leaves.items():
            leaf.settle(None if ragged is None else name in ragged)

    def chunks(self, path: Path) -> Iterator[dict[str, Any]]:
        with self._open(path) as file:
            for first_row, batch in _batches(file, self.leaves.values()):
                # Pictures grow as they are decoded, so measure a row again.
                row = [leaf.read(batch.slice(0, 1), first_row) for leaf in self.leaves.values()]
                step = max(1, CHUNK_BYTES // max(1, sum(getattr(value, "nbytes", 0) for value in row)))
                if any(leaf.picture is not None for leaf in self.leaves.values()):
                    step = 1  # one row's number of pictures does not tell another's
                for start in range(0, len(batch), step):
                    part = batch.slice(start, step)
                    yield {name: leaf.read(part, first_row + start) for name, leaf in self.leaves.items()}

    def no_rows(self) -> dict[str, Any]:
        """Returns a chunk that shows only the fields' dtypes and shapes."""
        batch = pa.RecordBatch.from_pylist([], self.schema)
        return {name: leaf.read(batch, 0) for name, leaf in self.leaves.items()}

    def _compare(self, others: Mapping[str, Leaf]) -> None:
        """Checks a file's types against the first's, and widens a dtype where its numbers need that."""
        for name, leaf in self.leaves.items():
            if (other := others.get(name)) is None:
                raise leaf.refusal(f"is in {self._paths[0].name}, and not in this file")
            sized = [(a, b) for a, b in zip(leaf.lengths, other.lengths, strict=False) if a and b]
            if leaf.dtype is not None and other.dtype is not None and leaf.dtype.kind == other.dtype.kind:
                leaf.dtype = np.result_type(leaf.dtype, other.dtype)
            elif leaf.item != other.item and not (leaf.is_text and other.is_text):
                raise leaf.refusal(f"holds {other.item}, and in {self._paths[0].name} {leaf.item}")
            if len(leaf.lengths) != len(other.lengths) or any(not b <= a for a, b in sized):
                raise leaf.refusal(f"has another shape than in {self._paths[0].name}")

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        where = f"{path}: " if self._name_files else ""
        check_downloaded(path)  # its errors name the file already
        try:
            with open_file(path) as file:
                yield file
        except InvalidError as error:
            raise InvalidError(f"{where}{error}") from error
        except (pa.ArrowException, OSError) as error:
            raise MalformedError(f"{where}cannot read it as Parquet: {error}") from error


@contextmanager
def open_file(path: Path) -> Iterator[Any]:
    """Opens a local file. Given a name, pyarrow would also follow a URL."""
    check_downloaded(path)
    with pa.OSFile(str(path)) as source:
        yield pq.ParquetFile(
            source, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
        )


def check_downloaded(path: Path) -> None:
    if not path.is_file():
        raise InvalidError(f"there is no file {path}")
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise InvalidError(f"{path} is only a Git LFS pointer: fetch the file with `git lfs pull`")


def _leaves_of(schema: Any) -> dict[str, Leaf]:
    leaves: dict[str, Leaf] = {}
    for column in schema:
        for leaf in find_leaves((column.name,), column.type):
            name = leaf.path
            is_ours = (
                leaf.dtype is not None and not leaf.lengths and (name in _RESERVED or name.startswith(HAS))
            )
            name = column_name(name) if is_ours or name[:1] != "_" else field_name(name)
            leaf.is_twin, leaves[name] = name in leaves, leaf
    return leaves


def _batches(file: Any, leaves: Collection[Leaf]) -> Iterator[tuple[int, Any]]:
    """Gives batches of the columns that hold these leaves, each with the number of its first row."""
    columns, first_row = list({leaf.keys[0]: None for leaf in leaves}), 0
    # Repeated text is stored once, so the file does not tell its size.
    most = 8192 if all(leaf.dtype is not None for leaf in leaves) else 512
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        parts = [group.column(i) for i in range(group.num_columns)]
        parts = [part for part in parts if part.path_in_schema.startswith(tuple(columns))]
        size = sum(max(part.total_uncompressed_size, 8 * part.num_values) for part in parts)
        rows = min(max(1, CHUNK_BYTES * group.num_rows // max(size, 1)), most)
        for batch in file.iter_batches(rows, [index], columns, use_threads=False):
            yield first_row, batch
            first_row += len(batch)
