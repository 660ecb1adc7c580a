"""Imports torch, JAX and CuPy for a step. Without a GPU, what only a GPU has gets a stand-in."""

import os
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import sharing
from setting import Setting
from step import Skip


def require(name: str) -> Any:
    if find_spec(name) is None:
        raise Skip(f"{name} is not installed.")
    return import_module(name)


class _IdleStream(nullcontext[None]):
    """Stands in for a stream and its events, which claim not to have passed, as after a delay."""

    def record_event(self) -> "_IdleStream":
        return self

    def query(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass


def load_torch(setting: Setting) -> Any:
    import torch

    sharing.DEVICE = setting.array_device
    if not setting.is_real:
        torch.set_num_threads(1)
        stand_ins = {
            "Stream": _IdleStream,
            "current_stream": lambda device=None: _IdleStream(),
            "stream": lambda stream: stream,
            "synchronize": lambda: None,
            "_sleep": lambda cycles: None,
        }
        for name, stand_in in stand_ins.items():
            getattr(torch.cuda, name)  # fails if torch has dropped it
            setattr(torch.cuda, name, stand_in)
    return torch


def load_jax(setting: Setting) -> Any:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes 75% of the card
    if not setting.is_real:
        os.environ["JAX_PLATFORMS"] = "cpu"
    jax = require("jax")
    if setting.is_real and jax.default_backend() == "cpu":
        if find_spec("jax_plugins") is None:
            raise Skip("This JAX has no GPU plugin.")
        raise RuntimeError("JAX has a plugin, but has fallen back to the CPU")
    return jax


def load_cupy(setting: Setting) -> Any:
    if setting.is_real:
        return require("cupy")
    print("NumPy stood in for CuPy.\n")
    cuda = SimpleNamespace(Stream=lambda non_blocking: _IdleStream(), get_current_stream=_IdleStream)
    return SimpleNamespace(**vars(np) | {"asnumpy": np.asarray, "cuda": cuda, "random": np.random})
