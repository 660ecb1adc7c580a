"""Opens a buffer that version 0.1.0 pickled, as `torch.save` does in a checkpoint. It held no rows."""

import re
import sys
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torchrl.data import LazyTensorStorage, PrioritizedSampler

_GONE_CLASSES = {"_home": "Home", "_resource": "Resource", "_server": "Server", "_shards": "Shards"}
_TEMPORARY_NAME = re.compile(r"buffer-[0-9a-f]{12}")


class _Record:
    """Takes the place of a class that is gone, and keeps what the pickle gives it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def register_gone_classes() -> None:
    """Such a pickle imports replayring.torchrl before it asks for any of them."""
    for module, name in _GONE_CLASSES.items():
        path = f"replayring.{module}"
        setattr(sys.modules.setdefault(path, ModuleType(path)), name, _Record)


def keywords_of(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that make the pickled buffer again."""
    sampler = state["sampler"]
    if kind := state["_prioritized"]:
        beta, reduction = sampler
        sampler = PrioritizedSampler(1, kind["alpha"], beta, kind["epsilon"], reduction=reduction)
    keywords = {
        "storage": LazyTensorStorage(state["_capacity"], device=state["_device"] or "auto"),
        "sampler": sampler,
        "batch_size": state["batch_size"],
        "priority_key": state["priority_key"],
        **{name: state[f"_{name}"] for name in ("prefetch", "generator", "pin_memory", "transform")},
    }
    home = state["_home"].state
    if _TEMPORARY_NAME.fullmatch(home["name"]):
        warnings.warn(
            "this buffer is empty: replayring 0.1.0 pickled no rows, and its table ended with the original",
            stacklevel=2,
        )
        return keywords
    urls, _, _, ca_files, _ = zip(*(server.arguments for server in home["client"]._servers), strict=True)
    url = list(urls) if len(urls) > 1 else urls[0]
    return keywords | {"url": url, "table": home["name"], "ca_file": ca_files[0]}
