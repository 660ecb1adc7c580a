"""Helpers for torch tensors. Torch is optional, so each function imports it when called."""

import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from .._errors import InvalidError


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def find_device(device: Any) -> Any:
    """Returns a torch.device, with its index filled in for a GPU."""
    try:
        import torch
    except ModuleNotFoundError as error:
        advice = "batches with a device are torch tensors: install torch, as replayring's extra [torch] does"
        raise ModuleNotFoundError(f"{error}; {advice}", name=error.name) from error
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:  # AssertionError: torch lacks CUDA
        raise InvalidError(f"torch cannot use the device {device!r}: {error}") from error


def to_torch(place: Any, fields: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Returns a function from a reply's arrays to tensors. On the CPU they share their memory."""
    import torch

    widened = [name for name, field in fields.items() if field.dtype == "bfloat16"]
    widened += [f"_future.{name}" for name in widened]
    moves, is_cuda = place.type != "cpu", place.type == "cuda"

    def convert(arrays: Mapping[str, Any]) -> dict[str, Any]:
        tensors: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
        for name in widened:
            if name in tensors:
                tensors[name] = tensors[name].bfloat16()
        if is_cuda:
            on_host = tensors.values()
            moved = make_aside(place.index, lambda: [x.to(place, non_blocking=True) for x in on_host])
            return dict(zip(tensors, moved, strict=True))
        return {name: tensor.to(place) for name, tensor in tensors.items()} if moves else tensors

    return convert


def make_aside(ordinal: int, make: Callable[[], list[Any]]) -> list[Any]:
    """Returns the new tensors of `make` when they are complete, without waiting for the trainer's work.

    They are made on another stream, so torch must be told which streams to wait for before it reuses them.
    """
    import torch

    aside = _side_stream(ordinal)
    users = {torch.cuda.current_stream(ordinal), torch.cuda.default_stream(ordinal)}
    # Select the GPU first. Otherwise leaving the stream would create a context on the previous GPU.
    with torch.cuda.device(ordinal), torch.cuda.stream(aside):
        try:
            tensors = make()
        finally:
            aside.record_event(torch.cuda.Event(blocking=True)).synchronize()  # type: ignore[no-untyped-call, unused-ignore]
    for tensor in tensors:
        for stream in users:
            tensor.record_stream(stream)
    return tensors


@cache
def _side_stream(ordinal: int) -> Any:
    import torch

    return torch.cuda.Stream(ordinal)  # type: ignore[no-untyped-call, unused-ignore]


def compact_copy(tensor: Any, dtype: str | None = None) -> Any:
    """Queues a copy on the current stream."""
    import torch

    wanted = getattr(torch, dtype) if dtype else tensor.dtype
    return tensor.detach().to(dtype=wanted, copy=True, memory_format=torch.contiguous_format)


def to_capsule(tensor: Any, stream: int) -> Any:
    """Exports a CUDA tensor, and makes the stream wait for the current one."""
    import torch

    with torch.cuda.device(tensor.device.index):  # torch exports only from its current GPU
        return tensor.detach().resolve_neg().__dlpack__(stream=stream)
