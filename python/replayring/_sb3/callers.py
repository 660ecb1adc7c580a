"""Reads from the call stack what the library does not tell its buffer."""

import inspect
from types import FrameType
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def calling_model(*methods: str) -> Any:
    """Returns the model one of whose methods has led to this call, if any."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name in methods and isinstance(
            model := frame.f_locals.get("self"), OffPolicyAlgorithm
        ):
            return model
        frame = frame.f_back
    return None


def is_cutting(frame: FrameType) -> bool:
    """Reports whether this is the library, marking the newest step as done to keep the next one apart."""
    is_librarys = frame.f_globals.get("__name__", "").startswith("stable_baselines3.")
    return bool(is_librarys and frame.f_code.co_name in ("_setup_learn", "truncate_last_trajectory"))
