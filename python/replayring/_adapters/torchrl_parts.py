"""Reads the settings out of TorchRL's storages and samplers. Only their settings are used."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torchrl.data import PrioritizedSampler, RandomSampler

from .._errors import InvalidError

_REDUCTIONS: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "max": lambda values: values.amax(1),
    "min": lambda values: values.amin(1),
    "mean": lambda values: values.mean(1),
    "median": lambda values: values.median(1).values,
    "sum": lambda values: values.sum(1),
}


def read_storage(storage: Any) -> tuple[int, Any]:
    """Returns the capacity, and the device of samples."""
    storage = storage() if callable(storage) else storage
    if not hasattr(storage, "max_size"):
        return operator.index(storage), None
    if storage.ndim != 1:
        raise InvalidError(f"the storage has ndim={storage.ndim}, want 1: add data.reshape(-1) instead")
    if len(storage):
        raise InvalidError(f"the storage holds {len(storage)} rows, want none: extend the buffer with them")
    device = getattr(storage, "device", None)
    return int(storage.max_size), None if device == "auto" else device


def read_sampler(sampler: Any) -> dict[str, Any] | None:
    """Returns a prioritized table's `sampler`, or None for a uniform one."""
    if type(sampler) is RandomSampler:
        return None
    if type(sampler) is not PrioritizedSampler:
        raise InvalidError(
            f"the sampler is a {type(sampler).__name__}, want a RandomSampler or a PrioritizedSampler"
        )
    if sampler.reduction not in _REDUCTIONS:
        raise InvalidError(f"reduction is {sampler.reduction!r}, want {', '.join(_REDUCTIONS)}")
    if sampler._max_priority_within_buffer:
        raise InvalidError(
            "max_priority_within_buffer is True, but new rows get the largest priority ever set"
        )
    return {"kind": "prioritized", "alpha": float(sampler.alpha), "epsilon": float(sampler._eps)}


def reduce_rows(values: torch.Tensor, reduction: str) -> torch.Tensor:
    """Returns one number for each item of the first axis."""
    return _REDUCTIONS[reduction](values.detach().unsqueeze(-1).flatten(1).float())
