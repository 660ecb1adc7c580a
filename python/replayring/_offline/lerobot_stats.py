"""The statistics by which LeRobot's policies normalise a feature."""

import math
from typing import Any

import numpy as np

from .._data.arrays import Array

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_KEPT_VALUES = 1 << 20  # quantiles come from a random sample of about so many
_PICTURE_SIDE = 150  # as in LeRobot, a larger picture is measured at every few pixels


class Stats:
    """Gathers the figures of `rows` rows, for each place on their last axis."""

    def __init__(self, rows: int, is_picture: bool) -> None:
        self._rows, self._is_picture = rows, is_picture
        self._count = 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0  # of the distances from the mean
        self._least: Any = np.inf
        self._most: Any = -np.inf
        self._kept: list[Array] = []
        self._random = np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        if self._is_picture:
            stride = max(1, max(rows.shape[1:3]) // _PICTURE_SIDE)
            rows = rows[:, ::stride, ::stride] / 255
        values = rows.reshape(-1, rows.shape[-1] if rows.ndim > 1 else 1).astype(np.float64, copy=False)
        count, total = len(values), self._count + len(values)
        with np.errstate(all="ignore"):  # an infinite value gives NaN
            shift = values.mean(axis=0) - self._mean
            self._squares = self._squares + count * (values.var(axis=0) + shift**2 * self._count / total)
            self._mean, self._count = self._mean + shift * count / total, total
        self._least = np.minimum(self._least, values.min(axis=0))
        self._most = np.maximum(self._most, values.max(axis=0))
        if (share := _KEPT_VALUES / (self._rows * rows[0].size)) < 1:
            values = values[self._random.choice(count, math.ceil(count * share), replace=False)]
        self._kept.append(values)

    def result(self) -> dict[str, list[Any]]:
        with np.errstate(all="ignore"):
            quantiles = np.quantile(np.concatenate(self._kept), list(_QUANTILES.values()), axis=0)
            deviation = np.sqrt(self._squares / self._count)
        figures = {"min": self._least, "max": self._most, "mean": self._mean, "std": deviation}
        figures |= zip(_QUANTILES, quantiles, strict=True)
        shape = (-1, 1, 1) if self._is_picture else (-1,)
        return {**{name: x.reshape(shape).tolist() for name, x in figures.items()}, "count": [self._rows]}
