"""Finds the fields in Arrow's nested columns, and turns their values into arrays."""

import io
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from .._data.arrays import Array
from .._errors import InvalidError
from .._ragged import Ragged

_PICTURE_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF")
_TEXT = ("string", "large_string", "string_view")
_BINARY = ("binary", "large_binary", "binary_view")


@dataclass
class Leaf:
    """A column, or one member of a column of structs, which becomes a field."""

    keys: tuple[str, ...]  # the column's name, and then the members that lead to the values
    item: Any  # the type inside all the lists
    lengths: list[set[int] | None]  # of the lists at each depth. None until `survey`, if the type has none
    ragged: bool = False
    is_twin: bool = False  # another leaf has the same field name
    picture: Array | None = None  # the first, if the column has lists of them, which may be empty
    dtype: np.dtype[Any] | None = field(init=False)  # of numbers

    def __post_init__(self) -> None:
        is_number = types.is_boolean(self.item) or types.is_integer(self.item) or types.is_floating(self.item)
        self.dtype = np.dtype(self.item.to_pandas_dtype()) if is_number else None

    @property
    def path(self) -> str:
        return ".".join(self.keys)

    @property
    def is_text(self) -> bool:
        """Reports whether the field is a string. Lists of text become one too, as JSON."""
        return _holds_only_text(self.item)

    @property
    def needs_survey(self) -> bool:
        return None in self.lengths and not self.is_text

    def refusal(self, reason: str) -> InvalidError:
        return InvalidError(f"the column {self.path!r} {reason}; leave it out with fields")

    def unfit(self) -> str | None:
        """Says why no field can hold this type."""
        is_bytes = str(self.item) in _BINARY or types.is_fixed_size_binary(self.item)
        if self.lengths and is_bytes:
            return f"holds lists of {self.item}"
        if self.dtype is None and not (self.is_text or is_bytes or _is_picture(self.item)):
            return f"has the type {self.item}"
        return "shares its name with another" if self.is_twin else None

    def survey(self, batch: Any, first_row: int) -> None:
        """Notes the lengths of a batch's lists. Two are enough to show that they vary."""
        values, lengths, _ = self._descend(batch, first_row)
        if self.picture is None and len(values) and _is_picture(self.item):
            self.picture = self._decode(values[:1])
        for depth, found in enumerate(lengths):
            extremes = {int(found.min()), int(found.max())} if len(found) else set()
            seen = extremes | (self.lengths[depth] or set())
            self.lengths[depth] = {min(seen), max(seen)} if seen else set()

    def settle(self, ragged: bool | None) -> None:
        """Follows the survey. The field is `ragged` if its table says so, or else if its rows differ."""
        if self.is_text:
            return
        outer = self.lengths[0] if self.lengths else None
        varies = outer is not None and (len(outer) > 1 or outer == {0})
        self.ragged = bool(self.lengths) and (varies if ragged is None else ragged)
        for depth, seen in list(enumerate(self.lengths))[self.ragged :]:
            if seen and len(seen) > 1:
                why = "only the outermost may vary" if depth else "its field is not ragged"
                raise self.refusal(f"holds lists of {min(seen)} to {max(seen)} values, and {why}")
            if not seen or seen == {0}:
                raise self.refusal("holds only empty lists")

    def read(self, batch: Any, first_row: int) -> Array | Ragged | list[str]:
        values, lengths, tensor = self._descend(batch, first_row)
        if self.is_text:
            return _as_json(values.to_pylist(), lengths) if lengths else list(values.to_pylist())
        if str(self.item) in _BINARY:
            rows = values.to_pylist()
            return Ragged(np.frombuffer(b"".join(rows), np.uint8), np.array([*map(len, rows)], np.int64))
        if types.is_fixed_size_binary(self.item):
            array = np.frombuffer(b"".join(values.to_pylist()), np.uint8).reshape(-1, self.item.byte_width)
        elif _is_picture(self.item):
            array = self._decode(values)
        else:
            array = values.to_numpy(zero_copy_only=False).astype(self.dtype, copy=False)
        shape = [max(seen or ()) for seen in self.lengths[self.ragged :]]
        array = array.reshape(-1, *shape, *array.shape[1:])
        if tensor is not None:  # its one list is the last axis
            lead = array.ndim - 1
            order = [lead + axis for axis in tensor.permutation or range(len(tensor.shape))]
            array = array.reshape(*array.shape[:lead], *tensor.shape).transpose(*range(lead), *order)
        return Ragged(array, lengths[0]) if self.ragged else array

    def _descend(self, batch: Any, first_row: int) -> tuple[Any, list[Array], Any]:
        """Returns the innermost values, the lengths of the lists around them, and any tensor's type."""
        values, members, tensor = batch.column(self.keys[0]), list(self.keys[1:]), None
        lengths: list[Array] = []
        while True:
            if types.is_floating(values.type):
                return values, lengths, tensor  # to_numpy makes NaN of a null, which is how pandas saves NaN
            if values.null_count:
                place = pc.index(values.is_null(), True).as_py()
                for outer in reversed(lengths):
                    place = np.searchsorted(outer.cumsum(), place, side="right")
                raise self.refusal(f"has a null in row {first_row + place}, and only floats may be missing")
            if isinstance(values.type, pa.BaseExtensionType):
                tensor = values.type if isinstance(values.type, pa.FixedShapeTensorType) else tensor
                values = values.storage
            elif types.is_dictionary(values.type):
                values = values.dictionary_decode()
            elif _is_list(values.type):
                lengths.append(pc.list_value_length(values).to_numpy().astype(np.int64))
                values = values.flatten()
            elif members:
                values = values.field(members.pop(0))
            else:
                return values, lengths, tensor

    def _decode(self, values: Any) -> Array:
        from PIL import Image, ImageOps

        if not len(values):
            if self.picture is None:
                raise self.refusal("holds no picture")
            return self.picture[:0]
        pictures = []
        for data in values.field("bytes").to_pylist():
            if data is None:
                raise self.refusal("holds the paths of files, want the pictures themselves")
            try:
                picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS))
                pictures.append(np.asarray(picture.convert("RGB") if picture.mode == "P" else picture))
            except OSError as error:
                raise self.refusal("holds a file that is damaged, or is no picture") from error
        if len(shapes := {picture.shape for picture in pictures}) > 1:
            raise self.refusal(f"holds pictures of the shapes {sorted(shapes)[:2]}, want one")
        return np.stack(pictures)


def find_leaves(keys: tuple[str, ...], kind: Any, lengths: tuple[int | None, ...] = ()) -> Iterator[Leaf]:
    """Gives the leaves of a column of this type."""
    if isinstance(kind, pa.BaseExtensionType):
        yield from find_leaves(keys, kind.storage_type, lengths)
    elif types.is_dictionary(kind):
        yield from find_leaves(keys, kind.value_type, lengths)
    elif _is_list(kind):
        yield from find_leaves(keys, kind.value_type, (*lengths, getattr(kind, "list_size", None)))
    elif types.is_struct(kind) and not _is_picture(kind) and not (lengths and _holds_only_text(kind)):
        for member in kind:
            yield from find_leaves((*keys, member.name), member.type, lengths)
    else:
        yield Leaf(keys, kind, [None if length is None else {length} for length in lengths])


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _holds_only_text(kind: Any) -> bool:
    """Reports whether a type is text, or lists and structs of it, such as the messages of a chat."""
    if types.is_struct(kind):  # a member that no row has set has the type null
        members = [member.type for member in kind if not types.is_null(member.type)]
        return bool(members) and not _is_picture(kind) and all(map(_holds_only_text, members))
    if _is_list(kind) or types.is_dictionary(kind):
        return _holds_only_text(kind.value_type)
    return str(kind) in _TEXT


def _as_json(items: list[Any], lengths: list[Array]) -> list[str]:
    """Puts the items back into their lists, and returns each row as JSON."""
    for counts in reversed(lengths):
        rest = iter(items)
        items = [list(itertools.islice(rest, count)) for count in counts.tolist()]
    return [json.dumps(row, ensure_ascii=False) for row in items]


def _is_picture(kind: Any) -> bool:
    """Reports whether this is how Hugging Face's `datasets` stores an image."""
    return types.is_struct(kind) and sorted(member.name for member in kind) == ["bytes", "path"]


def to_column(value: Array | Ragged, is_text: bool = False) -> Any:
    """Returns rows as nested lists, which unlike Arrow's tensors open in pandas and `datasets`."""
    array = value.values if isinstance(value, Ragged) else value
    if is_text and isinstance(value, Ragged):
        return pa.array([row.tobytes().decode() for row in value], pa.string())
    column = pa.array(array.reshape(-1))
    for length in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return pa.ListArray.from_arrays(value.offsets, column) if isinstance(value, Ragged) else column
