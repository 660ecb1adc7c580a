"""Reads the safetensors file of an export, from which the other formats are written."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from .._data.arrays import Array
from .._data.layout import widen
from .._data.safetensors import Bits, decode_bits
from .._fields import STRING, parse_fields
from .._ragged import LENGTH, Ragged
from .rows import DEFINITION, ragged_axes


class Exported:
    """`names` are its fields, and then the other columns but for the lengths of axes."""

    def __init__(self, path: str) -> None:
        self._path = path
        tensors, metadata = decode_bits(np.memmap(path, mode="r"))
        self.definition: dict[str, Any] = json.loads(metadata[DEFINITION])
        self.fields = parse_fields(self.definition["fields"])
        self.rows = len(tensors["_id"][1])
        self.names = [*self.fields, *(n for n in tensors if n[0] == "_" and not n.startswith(LENGTH))]
        self._axes = ragged_axes(self.fields)
        self._offsets = {
            axis: np.concatenate([[0], tensors[LENGTH + axis][1].cumsum()]) for axis in {*self._axes.values()}
        }

    def _map(self) -> Bits:
        """Maps the file anew for each read, so that its pages do not pile up in this process."""
        return decode_bits(np.memmap(self._path, mode="r"))[0]

    def is_text(self, name: str) -> bool:
        return name in self.fields and self.fields[name].dtype == STRING

    def take(self, names: Collection[str], rows: Array) -> dict[str, Any]:
        """Returns copies of some rows, with bfloat16 as float32. A string comes as a Ragged of bytes."""
        tensors, taken = self._map(), dict[str, Any]()
        for name in names:
            dtype, array = tensors[name]
            if name in self._axes:
                offsets = self._offsets[self._axes[name]]
                starts, lengths = offsets[rows], offsets[rows + 1] - offsets[rows]
                steps = np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
                taken[name] = Ragged(widen(array[steps], dtype), lengths)
            else:
                taken[name] = widen(array[rows], dtype)
        return taken

    def split(self, rows: Array, most_values: int) -> Iterator[Array]:
        """Divides rows into runs of about that many values."""
        sizes = np.zeros(len(rows), np.int64)
        for name, field in self.fields.items():
            offsets = self._offsets.get(self._axes.get(name, ""))
            steps = 1 if offsets is None else offsets[rows + 1] - offsets[rows]
            sizes += steps * int(np.prod(field.shape)) + 1
        return iter(np.split(rows, np.flatnonzero(np.diff(sizes.cumsum() // most_values)) + 1))
